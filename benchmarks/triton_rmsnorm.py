"""A plain RMSNorm under `triton.autotune`, to time the host's cost of a cache hit."""

import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({}, num_warps=warps) for warps in (4, 8)], key=["cols"])
@triton.jit
def _kernel(x, weight, out, cols, eps, BLOCK: tl.constexpr):
    col = tl.arange(0, BLOCK)
    at = tl.program_id(0) * cols + col
    values = tl.load(x + at, col < cols, 0).to(tl.float32)
    factor = tl.rsqrt(tl.sum(values * values) / cols + eps)
    tl.store(out + at, values * factor * tl.load(weight + col, col < cols), col < cols)


def rmsnorm(x, weight):
    out, (rows, cols) = torch.empty_like(x), x.shape
    _kernel[(rows,)](x, weight, out, cols, 1e-6, BLOCK=1 << (cols - 1).bit_length())
    return out
