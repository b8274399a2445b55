"""The producer walks this block's tiles and fills the ring: one warp with TMA, or four that also copy."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, const_expr, cute, range_constexpr, select_

from tuner.kernels.grouped.hopper import operands, ptx, ring, scales, scheduler, tickets
from tuner.kernels.grouped.hopper.arguments import Arguments
from tuner.kernels.grouped.hopper.ring import Tile
from tuner.kernels.grouped.hopper.tiling import BLOCK, Tiling


class _Job(NamedTuple):
    """What all stages of a tile share."""

    tile: Tile
    first_k: Int32
    w_policy: Int64
    sources: Any  # with `gather`, this thread's rows of x
    origins: Any  # with FP8, where this thread's scales start


@cute.jit
def produce(t: Constexpr[Tiling], a: Arguments, w_map: Any, x_map: Any, warp: Int32) -> None:
    s = scheduler.plan(t, a)
    if const_expr(t.cluster_size > 1):
        cute.arch.cluster_wait()
    stage, phase = Int32(0), Int32(1)
    index, turn = s.first, Int32(0)
    while index < s.row_tiles * s.column_tiles:
        tile, group = scheduler.locate(t, a, s, index)
        # Weights that no other tile reads should not push x out of L2.
        policy = Int64(select_(group.row_tiles == 1, Int64(ptx.EVICT_FIRST), Int64(ptx.EVICT_NORMAL)))
        job = _Job(
            tile,
            group.first_k,
            policy,
            _source_rows(t, a, tile) if const_expr(t.gather) else None,
            scales.origins(t, a, tile) if const_expr(t.fp8) else None,
        )
        # The draw is between two loops: inside one, the next turn would wait for its result.
        moment = tickets.moment(t, a, tile)
        stage, phase = _fill(t, a, w_map, x_map, warp, job, Int32(0), moment, stage, phase)
        drawn = tickets.draw(t, a)
        # An empty segment takes one stage too, for its note.
        stage, phase = _fill(t, a, w_map, x_map, warp, job, moment, max(tile.depth, 1), stage, phase)
        index, turn = tickets.following(t, a, index, s.step, turn, drawn), turn + 1
    _finish(t, a, stage, phase)


@cute.jit
def _fill(
    t: Constexpr[Tiling],
    a: Arguments,
    w_map: Any,
    x_map: Any,
    warp: Int32,
    job: _Job,
    start: Int32,
    end: Int32,
    stage: Int32,
    phase: Int32,
) -> tuple[Int32, Int32]:
    """Load the stages of a tile for this range of k."""
    for k in cutlass.range(start, end, t.tile_k, unroll=1):
        cute.arch.mbarrier_wait(ring.empty(stage), phase)
        if warp == 0:
            with cute.arch.elect_one():
                if k == 0:
                    ring.write_note(t, stage, job.tile)
                _load_boxes(t, a, w_map, x_map, job.tile, stage, job.first_k + k, job.w_policy)
        if const_expr(t.gather):
            _gather_rows(t, a, job.sources, job.tile.rows, stage, k)
        if const_expr(t.fp8):
            scales.copy(t, a, job.origins, job.tile.rows, stage, k)
        if const_expr(t.copies):
            cute.arch.cp_async_mbarrier_arrive_noinc(ring.full(stage))
        stage, phase = ring.advance(stage, phase, a.stages)
    return stage, phase


@cute.jit
def _load_boxes(
    t: Constexpr[Tiling],
    a: Arguments,
    w_map: Any,
    x_map: Any,
    tile: Tile,
    stage: Int32,
    k: Int32,
    w_policy: Int64,
) -> None:
    """Of an operand that the cluster shares, each block loads every other box and sends it to both."""
    w_sharers, x_sharers = t.cluster
    rank = cute.arch.block_idx()[0]
    # The last box may run past the group: rows are independent, and the epilogue masks them.
    rows = Int32(0) if const_expr(t.gather) else (tile.rows + a.box_rows - 1) & -a.box_rows
    cute.arch.mbarrier_arrive_and_expect_tx(ring.full(stage), (t.tile_n + rows) * t.slabs * 128)
    barrier = Int32(ring.full(stage).toint())
    box = operands.box_weights(t)
    for turn in range_constexpr(t.tile_n // box // w_sharers):
        block = turn * w_sharers + (rank & (w_sharers - 1))
        for slab in range_constexpr(t.slabs):
            target = operands.slab_address(t, stage * t.slabs + slab) + block * (box * 128)
            at = operands.box_coordinates(t, a, tile, block, k + slab * BLOCK)
            ptx.tma_load(target, w_map, at, barrier, w_policy, w_sharers > 1)
    if const_expr(not t.gather):
        row = (rank & (x_sharers - 1)) * a.box_rows
        while row < rows:
            for slab in range_constexpr(t.slabs):
                target = operands.slab_address(t, stage * t.slabs + slab) + (t.tile_n + row) * 128
                order = -1 if const_expr(t.kind == "wgrad") else 1
                at_row = [k + slab * BLOCK, tile.first_row + row][::order]
                ptx.tma_load(target, x_map, at_row, barrier, Int64(ptx.EVICT_NORMAL), x_sharers > 1)
            row += x_sharers * a.box_rows


@cute.jit
def _source_rows(t: Constexpr[Tiling], a: Arguments, tile: Tile) -> list[Int32]:
    """The rows of x that this thread copies from: eight threads share a row, so a pass covers 16."""
    row = tile.first_row + (cute.arch.thread_idx()[0] >> 3)
    return [operands.source_row(t, a, row + 16 * turn) for turn in range(t.tile_m // 16)]


@cute.jit
def _gather_rows(
    t: Constexpr[Tiling], a: Arguments, sources: Any, rows: Int32, stage: Int32, k: Int32
) -> None:
    thread = cute.arch.thread_idx()[0]
    row, vector, size = thread >> 3, thread & 7, 128 // t.slab_depth
    for slab in range_constexpr(t.slabs):
        # The same swizzle as TMA's: a row's 16-byte vectors are permuted by its number.
        target = operands.slab_address(t, stage * t.slabs + slab) + (t.tile_n + row) * 128
        target += (vector ^ (row & 7)) * 16
        column = k + slab * BLOCK + 16 // size * vector
        inside = column < a.x.shape[1]
        start = Int64(a.x.iterator.toint()) + Int64(select_(inside, size * column, 0))
        for turn in range_constexpr(t.tile_m // 16):
            if 16 * turn < rows:
                source = ptx.row_address(start, sources[turn], size * a.x.stride[0])
                ptx.copy_async(target + turn * (16 * 128), source, 16 * Int32(inside))


@cute.jit
def _finish(t: Constexpr[Tiling], a: Arguments, stage: Int32, phase: Int32) -> None:
    """Tell the consumers that the tiles have run out."""
    unowned = a.rows if const_expr(t.segmented) else scheduler.first_unowned_row(a)
    end = Tile(Int32(0), unowned, Int32(-1), Int32(0), Int32(0), Int32(0))
    cute.arch.mbarrier_wait(ring.empty(stage), phase)
    if cute.arch.thread_idx()[0] == 0:
        ring.write_note(t, stage, end)
        cute.arch.mbarrier_arrive(ring.full(stage))
    if const_expr(t.copies):
        cute.arch.mbarrier_arrive(ring.full(stage))
    if const_expr(t.copies or t.cluster_size > 1):
        # Stay until the ring has drained: our copies, and the other block's releases, need us alive.
        for _ in cutlass.range(a.stages - 1, unroll=1):
            stage, phase = ring.advance(stage, phase, a.stages)
            cute.arch.mbarrier_wait(ring.empty(stage), phase)
