"""Sums each token's rows, weighted, in the order of its slots. A block takes a strip of one token."""

from math import gcd
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, Uint32, cute, range_constexpr
from cutlass.cute.runtime import make_fake_stream

from tuner.kernels.common.pdl import follow_previous_kernel
from tuner.kernels.common.vectors import TYPES, choose, items, load_once, pack, store, vector, when
from tuner.kernels.moe.gpu.arguments import array, fake_offsets


@cute.jit
def _weights(address: Int64, size: Int32, slot: Int64, top_k: Constexpr, dtype: Constexpr) -> cute.Tensor:
    """One token's weights, from values of `size` bytes. Without any, they are ones."""
    weights = cute.make_rmem_tensor(top_k, Float32)
    weights.fill(1.0)
    if size == 4:
        for k in range_constexpr(top_k):
            weights[k] = array(address + 4 * slot, Float32, top_k)[k]
    elif size == 2:
        for k in range_constexpr(top_k):
            weights[k] = array(address + 2 * slot, dtype, top_k)[k].to(Float32)
    return weights


def build(top_k: int, cols: int, dtype: str, threads: int, vectors: int, pdl: bool) -> tuple[Any, list[Any]]:
    element, vec = TYPES[dtype], gcd(cols, 8)
    strip = threads * vectors * vec
    strips = -(-cols // strip)

    def work(offsets: cute.Tensor, addresses: Any, weight_size: Int32, early: Int32) -> None:
        out, y, rows_at, weights_at = addresses
        block = Uint32(cute.arch.block_idx()[0])
        token = Int64(block // strips)
        first = Int32(block % strips) * strip + cute.arch.thread_idx()[0] * vec
        if pdl:  # If `early`, the previous kernel writes only `y`, so the routing is read before the wait.
            when(early == 0, follow_previous_kernel)
        live_rows = Uint32(offsets[offsets.shape[0] - 1])
        rows = [array(rows_at + 4 * top_k * token, Uint32, top_k)[k] for k in range(top_k)]
        weights = _weights(weights_at, weight_size, top_k * token, top_k, element)
        live = [row < live_rows for row in rows]
        # A skipped slot reads row 0, which stays in the cache, so that no branch holds back the loads.
        starts = [y + Int64(choose(ok, row, 0)) * (2 * cols) for ok, row in zip(live, rows, strict=True)]
        places = [first + turn * threads * vec for turn in range(vectors)]
        if pdl:
            when(early != 0, follow_previous_kernel)
        # The rows that the product wrote last are still in L2, and should stay until their turn.
        fetched = [
            [load_once(start + 2 * cutlass.min(col, cols - vec), element, vec) for start in starts]
            for col in places
        ]
        for col, parts in zip(places, fetched, strict=True):
            sums = [Float32(0)] * vec
            for k, part in enumerate(parts):
                pairs = zip(sums, items(part), strict=True)
                sums = [choose(live[k], total + weights[k] * value, total) for total, value in pairs]
            store(out + 2 * (token * cols + col), pack(vector(sums), element), 2 * vec, col < cols)

    @cute.kernel
    def moe_combine(offsets: cute.Tensor, addresses: Any, weight_size: Int32, early: Int32) -> None:
        work(offsets, addresses, weight_size, early)

    @cute.jit
    def launch(
        offsets: cute.Tensor, addresses: Any, weight_size: Int32, early: Int32, tokens: Int32, stream: Any
    ) -> None:
        # Left to aim at full occupancy, the compiler has only two of a thread's loads in flight.
        moe_combine(offsets, addresses, weight_size, early).launch(
            grid=(tokens * strips, 1, 1),
            block=(threads, 1, 1),
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=pdl,
        )

    stream = make_fake_stream(use_tvm_ffi_env_stream=True)
    addresses, weight_size, early, tokens = (Int64(0),) * 4, Int32(0), Int32(0), Int32(0)
    return launch, [fake_offsets(), addresses, weight_size, early, tokens, stream]
