"""Quantises an FP8 product's output. Four lanes share a row, and eight of each warp a column."""

from collections.abc import Sequence
from functools import partial, reduce

import cutlass
from cutlass import Float32, Int32, Int64, cute, select_

from tuner.kernels.common import fp8
from tuner.kernels.common.vectors import when
from tuner.kernels.grouped.hopper import epilogue, ptx, ring, smem
from tuner.kernels.grouped.hopper.arguments import Arguments, Tile
from tuner.kernels.grouped.hopper.epilogue import Vector, address, buffer, if_inside
from tuner.kernels.grouped.hopper.parts import FEW_ROWS
from tuner.kernels.grouped.hopper.traits import Traits


def largest(vectors: Sequence[Vector]) -> Float32:
    return reduce(fp8.larger, [if_inside(vector, fp8.largest(vector.values)) for vector in vectors])


def _largest_in_cluster(t: Traits, magnitude: Float32, turn: Int32, wg: Int32, row: Int32) -> Float32:
    """Each warpgroup sends each row's magnitude to every block, a lane of the row's four to each.

    Tiles take two slots in turn. A block can send to a slot again only after it has heard from every warp of
    the cluster about the tile in between, and so after all have read that slot.
    """
    blocks, block, slot = t.tile.cluster_size, cute.arch.lane_idx() & 3, turn & 1
    senders, rank = blocks * t.tile.parts, cute.arch.block_idx()[0] & (blocks - 1)
    words, barrier = buffer(t, 0, 16 * (FEW_ROWS * slot + row)), ring.maxima(slot)
    expect = partial(cute.arch.mbarrier_arrive_and_expect_tx, barrier, 4 * senders * FEW_ROWS)
    when((wg | epilogue.thread()) == 0, expect)
    places = (words + 4 * (rank * t.tile.parts + wg), Int32(barrier.toint()))
    target, counter = (ptx.in_block(place, block & (blocks - 1)) for place in places)
    ptx.send(target, magnitude.bitcast(Int32), counter, blocks - block)
    cute.arch.mbarrier_wait(barrier, (turn >> 1) & 1)
    return reduce(fp8.larger, ptx.load("shared", words, senders, Float32))


def store_along_row(
    t: Traits, a: Arguments, part: Tile, block: Sequence[Vector], magnitude: Float32, wg: Int32, row: Int32
) -> None:
    """`block` is this thread's part of 128 columns of a `row` of the tile, and `magnitude` its `largest`."""
    magnitude = cute.arch.warp_reduction(magnitude, fp8.larger, threads_in_group=4)
    if t.shares_maxima:
        magnitude = _largest_in_cluster(t, magnitude, part.turn, wg, row)
    elif t.paired:
        # The other warpgroup has the other 64 columns. Its next row's barrier comes before a word is reused.
        ptx.store("shared", buffer(t, wg, 4 * row), [magnitude])
        cute.arch.barrier(barrier_id=smem.TILE_BARRIERS, number_of_threads=256)
        magnitude = fp8.larger(magnitude, ptx.load("shared", buffer(t, 1 - wg, 4 * row), 1, Float32))
    scale, first = fp8.scale_of(magnitude), block[0]
    target = address(a.scaled.out_scale, first.row, first.column >> 7)
    ptx.store("global", target, [scale], Int32(select_((cute.arch.lane_idx() & 3) == 0, first.rows_left, 0)))
    for vector in block:
        words = fp8.quantised(vector.values, [scale] * 8)
        ptx.store("global", address(a.out, vector.row, vector.column), words, vector.rows_left)


def store_down_columns(
    t: Traits, a: Arguments, part: Tile, rows: Sequence[Vector], wg: Int32, index: int
) -> None:
    """`rows` is this thread's part of 8 columns of the tile. Each `index` has its own words of the buffer."""
    lane, maxima = cute.arch.lane_idx(), []
    for column in range(8):
        magnitude = fp8.largest(if_inside(vector, vector.values[column]) for vector in rows)
        for distance in (4, 8, 16):
            magnitude = fp8.larger(magnitude, cute.arch.shuffle_sync_bfly(magnitude, distance))
        maxima.append(magnitude)
    words = buffer(t, wg, 4 * (t.tile.m + 128 * index + 8 * (lane & 3)))
    own = words + 128 * (epilogue.thread() >> 5)
    for first in (0, 4):
        ptx.store("shared", own + 4 * first, maxima[first : first + 4], 4 - lane)
    epilogue.sync_buffer(wg)
    # Offsets that fall make more row tiles than there are rows of scales.
    number = cutlass.min(part.number, a.scaled.column_scale.shape[0] - 1)
    leader, scales = Int32(select_(epilogue.thread() < 4, rows[0].rows_left, 0)), []
    for first in (0, 4):
        warps = [ptx.load("shared", words + 128 * warp + 4 * first, 4, Float32) for warp in range(4)]
        scales += [fp8.scale_of(reduce(fp8.larger, column)) for column in zip(*warps, strict=True)]
        target = address(a.scaled.column_scale, number, rows[0].column + first)
        ptx.store("global", target, scales[first:], leader)
    for vector in rows:
        target = address(a.scaled.columnwise, vector.row, vector.column)
        ptx.store("global", target, fp8.quantised(vector.values, scales), vector.rows_left)


def raise_amax(a: Arguments, part: Tile, maxima: Sequence[Float32]) -> None:
    magnitude = cute.arch.warp_reduction(reduce(fp8.larger, maxima), fp8.larger)
    target = Int64(a.scaled.amax.iterator.toint()) + 4 * Int64(part.expert)
    ptx.atomic_max(target, magnitude, 1 - cute.arch.lane_idx())
