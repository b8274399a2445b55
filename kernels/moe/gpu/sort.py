"""A stable counting sort of the routing, in one launch.

Each warp places one span of slots. Every block counts all the slots for itself, which costs less than a
second launch and needs no workspace. A slot that names no expert counts in a last, extra bin.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, Uint32, Uint64, cute, range_constexpr
from cutlass.cute.runtime import make_fake_stream

from tuner.kernels.common.pdl import follow_previous_kernel
from tuner.kernels.common.vectors import choose
from tuner.kernels.common.warp import running_sum
from tuner.kernels.moe.gpu.arguments import array, fake_offsets

_LOADS_IN_FLIGHT = 8


class Sort(NamedTuple):
    """What a binary is compiled for."""

    experts: int
    top_k: int
    index_dtype: str
    warps: int


def _fetch(index: cute.Tensor, slot: Int32) -> Any:
    """Slots past the end repeat the last one."""
    return index[cutlass.min(slot, index.shape - 1)]


def _bin(sort: Sort, expert: Any) -> Int32:
    unsigned = Uint64 if sort.index_dtype == "int64" else Uint32
    return choose(unsigned(expert) < unsigned(sort.experts), Int32(expert), sort.experts)


@cute.jit
def _count(
    sort: Constexpr[Sort], index: cute.Tensor, table: cute.Tensor, first: Int32, span_bits: Int32
) -> None:
    """Column 0 counts the slots of earlier blocks, the next ones each warp's, and the last the rest."""
    thread, threads = cute.arch.thread_idx()[0], 32 * sort.warps
    # The first load runs while the table is cleared.
    ahead = index.iterator + min(thread, index.shape - 1)
    cute.arch.inline_ptx("prefetch.global.L1 [{$r0}];", read_only_args=[ahead.toint()])
    # Together the blocks bring all slots into L2 at once, and not a round of loads at a time.
    own = index.iterator + min(first + (thread << span_bits - 5), index.shape - 1)
    cute.arch.inline_ptx("prefetch.global.L2 [{$r0}];", read_only_args=[own.toint()])
    for cell in cutlass.range(thread, cute.size(table), threads):
        table[cell] = 0
    cute.arch.sync_threads()
    for start in cutlass.range(thread, index.shape, threads * _LOADS_IN_FLIGHT):
        experts = [_fetch(index, start + turn * threads) for turn in range(_LOADS_IN_FLIGHT)]
        for turn in range_constexpr(_LOADS_IN_FLIGHT):
            slot = start + turn * threads
            column = max(min(((slot - first) >> span_bits) + 1, sort.warps + 1), 0)
            cell = table.iterator + table.layout((_bin(sort, experts[turn]), column))
            if slot < index.shape:
                cute.arch.atomic_add(cell, Int32(1), sem="relaxed", scope="cta")
    cute.arch.sync_threads()


@cute.jit
def _scan(sort: Constexpr[Sort], table: cute.Tensor, offsets: cute.Tensor) -> None:
    """Turn each warp's counts into the first row that it gives to each bin."""
    thread, lane, threads = cute.arch.thread_idx()[0], cute.arch.lane_idx(), 32 * sort.warps
    warp = thread >> 5
    turns = sort.experts // threads + 1
    sums = cute.make_tensor(cute.arch.alloc_smem(Int32, turns * sort.warps), (sort.warps, turns))
    earlier = Int32(0)
    for turn in range_constexpr(turns):
        bin_ = turn * threads + thread
        counts = cute.make_rmem_tensor(sort.warps + 2, Int32)
        counts.fill(0)
        if bin_ <= sort.experts:
            for column in range_constexpr(sort.warps + 2):
                counts[column] = table[bin_, column]
        total = sum([counts[column] for column in range(sort.warps + 2)])
        end = running_sum(total)
        if lane == 31:
            sums[warp, turn] = end
        cute.arch.sync_threads()
        theirs = sums[min(lane, sort.warps - 1), turn]
        end += earlier + cute.arch.warp_redux_sync(choose(lane < warp, theirs, 0), "add")
        earlier += cute.arch.warp_redux_sync(choose(lane < sort.warps, theirs, 0), "add")
        if bin_ <= sort.experts:
            row = end - total
            for column in range_constexpr(sort.warps):
                row += counts[column]
                table[bin_, column + 1] = row
        if (bin_ < sort.experts) & (cute.arch.block_idx()[0] == 0):
            offsets[bin_] = end
    cute.arch.sync_threads()


@cute.jit
def _place(
    sort: Constexpr[Sort],
    index: cute.Tensor,
    table: cute.Tensor,
    tokens: cute.Tensor,
    rows: cute.Tensor,
    first: Int32,
    span_bits: Int32,
) -> None:
    """Lanes with one bin take its next rows in lane order, which keeps the sort stable."""
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    begin = first + (warp << span_bits)
    for start in cutlass.range(begin, min(begin + (Int32(1) << span_bits), index.shape), 32):
        slot = start + cute.arch.lane_idx()
        bin_ = _bin(sort, _fetch(index, slot))
        peers = cute.arch.match_sync(-1, bin_)
        rank = Int32(cute.arch.popc(peers & cute.arch.lanemask_lt()))
        row = table[bin_, warp + 1] + rank
        cute.arch.sync_warp()
        if rank == 0:
            table[bin_, warp + 1] = row + Int32(cute.arch.popc(peers))
        cute.arch.sync_warp()
        if slot < index.shape:
            rows[slot] = row
            tokens[row] = Int32(Uint32(slot) // sort.top_k)


def build(pdl: bool, **params: Any) -> tuple[Any, list[Any]]:
    sort = Sort(**params)

    @cute.kernel
    def moe_sort(offsets: cute.Tensor, addresses: Any, slots: Int32, span_bits: Int32) -> None:
        if cutlass.const_expr(pdl):
            follow_previous_kernel()
        index_at, tokens_at, rows_at = addresses
        index = array(index_at, Int64 if sort.index_dtype == "int64" else Int32, slots)
        tokens, rows = array(tokens_at, Int32, slots), array(rows_at, Int32, slots)
        layout = cute.make_layout((sort.experts + 1, sort.warps + 2))
        table = cute.make_tensor(cute.arch.alloc_smem(Int32, cute.size(layout)), layout)
        first = cute.arch.block_idx()[0] * sort.warps << span_bits
        _count(sort, index, table, first, span_bits)
        _scan(sort, table, offsets)
        _place(sort, index, table, tokens, rows, first, span_bits)

    @cute.jit
    def launch(offsets: cute.Tensor, addresses: Any, slots: Int32, span_bits: Int32, stream: Any) -> None:
        blocks = ((slots - 1) >> span_bits) // sort.warps + 1
        moe_sort(offsets, addresses, slots, span_bits).launch(
            grid=(blocks, 1, 1), block=(32 * sort.warps, 1, 1), stream=stream, use_pdl=pdl
        )

    stream = make_fake_stream(use_tvm_ffi_env_stream=True)
    addresses, slots, span_bits = (Int64(0),) * 3, Int32(0), Int32(0)
    return launch, [fake_offsets(), addresses, slots, span_bits, stream]
