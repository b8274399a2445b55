"""A plain fused grouped GEMM + SwiGLU in Triton, as serving engines write it: a peer for the benchmarks."""

import torch
import triton
import triton.language as tl

# (rows, output columns, K, warps, stages)
CONFIGS = [
    (16, 16, 256, 4, 4),
    (16, 32, 128, 4, 5),
    (16, 32, 256, 4, 3),
    (16, 64, 128, 4, 4),
    (32, 64, 128, 4, 4),
    (64, 32, 128, 4, 4),
    (64, 64, 64, 4, 4),
    (64, 64, 128, 4, 4),
    (64, 128, 64, 4, 4),
    (128, 64, 64, 8, 3),
    (128, 64, 64, 4, 3),
    (128, 128, 64, 8, 4),
]


@triton.jit(do_not_specialize=["row_tiles"])
def _kernel(x, w, out, table, row_tiles, n, k, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    # Eight row tiles at a time, so that neighbouring programs share operands in L2.
    span = 8 * tl.cdiv(n, N)
    first = tl.program_id(0) // span * 8
    height = tl.minimum(row_tiles - first, 8)
    tile = table + 3 * (first + tl.program_id(0) % span % height)
    rows = tl.load(tile + 1) + tl.arange(0, M)
    live = rows < tl.load(tile + 2)
    columns = tl.program_id(0) % span // height * N + tl.arange(0, N)
    depth = tl.arange(0, K)
    x_at = x + rows[:, None] * k + depth[None, :]
    gate_at = w + (tl.load(tile) * 2 * n + (columns % n)[None, :]) * k + depth[:, None]
    gate, up = tl.zeros((M, N), tl.float32), tl.zeros((M, N), tl.float32)
    for left in range(k, 0, -K):
        a = tl.load(x_at, live[:, None] & (depth[None, :] < left), 0.0)
        gate = tl.dot(a, tl.load(gate_at, depth[:, None] < left, 0.0), gate)
        up = tl.dot(a, tl.load(gate_at + n * k, depth[:, None] < left, 0.0), up)
        x_at += K
        gate_at += K
    result = (gate * tl.sigmoid(gate) * up).to(out.dtype.element_ty)
    tl.store(out + rows[:, None] * n + columns[None, :], result, live[:, None] & (columns[None, :] < n))


def bind(x, w, offsets, config):
    """A call without arguments. Its table of tiles is built here, on the host, and not charged to it."""
    tile_m, tile_n, tile_k, warps, stages = config
    ends = offsets.tolist()
    groups = enumerate(zip([0, *ends], ends, strict=False))
    tiles = [(expert, row, end) for expert, (start, end) in groups for row in range(start, end, tile_m)]
    table = torch.tensor(tiles, device=x.device)
    n, k = w.shape[1] // 2, w.shape[2]
    grid = (len(tiles) * triton.cdiv(n, tile_n),)

    def call():
        out = x.new_empty(len(x), n)
        _kernel[grid](
            x, w, out, table, len(tiles), n, k, tile_m, tile_n, tile_k, num_warps=warps, num_stages=stages
        )
        return out

    return call
