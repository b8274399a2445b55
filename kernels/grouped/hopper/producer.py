"""The producer walks this block's tiles and fills the ring: one warp with TMA, or four that also copy."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, const_expr, cute, range_constexpr, select_

from tuner.kernels.grouped.hopper import gathered, loaders, operands, ptx, ring, scheduler, tile_counter
from tuner.kernels.grouped.hopper.arguments import Arguments, Tile
from tuner.kernels.grouped.hopper.ring import State
from tuner.kernels.grouped.hopper.scheduler import Group
from tuner.kernels.grouped.hopper.traits import Traits


class _Job(NamedTuple):
    """What all stages of a tile share."""

    warp: Int32
    w_map: Any
    x_map: Any
    tile: Tile
    group: Group
    preloaded: Any  # with `joins`, the k up to which the weights are on their way already
    held: Any  # if an operand is gathered, this thread's `gathered.Held`
    scales: Any  # in a format that has them, where this thread's scales start


def prepare(t: Traits, w_map: Any, x_map: Any) -> None:
    """For one warp to run, before the roles part."""
    tile_counter.clear_slots(t)
    with cute.arch.elect_one():
        ptx.prefetch_tensor_map(w_map)
        ptx.prefetch_tensor_map(x_map)
        ring.initialise(t)


@cute.jit
def produce(t: Constexpr[Traits], a: Arguments, w_map: Any, x_map: Any, warp: Int32, expert: Int32) -> None:
    s = scheduler.plan(t, a, expert)
    if const_expr(t.tile.cluster_size > 1):
        cute.arch.cluster_wait()
    state, index, done = State(Int32(0), Int32(1)), s.first, Int32(0)
    while index < s.row_tiles * s.column_tiles:
        tile, group = scheduler.locate(t, a, s, index)
        held = gathered.begin(t, a, tile) if const_expr(t.gathers) else None
        scales = loaders.of(t).scale_sources(t, a, tile) if const_expr(t.has_scales) else None
        job = _Job(warp, w_map, x_map, tile, group, _preloaded(t, a, tile, done), held, scales)
        if const_expr(t.joins):
            cute.arch.griddepcontrol_wait()
            if (a.followed != 0) & (index + s.step >= s.row_tiles * s.column_tiles):
                cute.arch.griddepcontrol_launch_dependents()  # Its blocks take over as ours end.
        if warp == 0:
            cute.arch.mbarrier_wait(ring.empty(state.stage), state.phase)
            with cute.arch.elect_one():
                ring.write_tile(t, state.stage, tile)
        # The claim is between two loops: inside one, the next iteration would wait for its result.
        claim_k = tile_counter.claim_k(t, a, tile)
        state = _fill(t, a, job, Int32(0), claim_k, state)
        claimed = tile_counter.claim(t, a)
        # An empty segment takes one stage too, which tells the consumers of it.
        state = _fill(t, a, job, claim_k, max(tile.depth, 1), state)
        index, done = tile_counter.following(t, a, index, s.step, done, claimed), done + 1
    if const_expr(t.joins):
        # Even without a tile: the next kernel takes the signal to mean that the previous one has ended.
        cute.arch.griddepcontrol_wait()
    # Only the ring's contents are left to multiply, which is long enough to hide the next kernel's launch.
    cute.arch.griddepcontrol_launch_dependents()
    _finish(t, a, state, a.rows if const_expr(t.segmented) else scheduler.first_unowned_row(t, a, s))


@cute.jit
def preload(t: Constexpr[Traits], a: Arguments, w_map: Any, expert: Int32) -> None:
    """Fill the ring's first lap with weights while the previous kernel ends, so that the memory never rests.

    An idle consumer warp runs this. The bytes count on their barrier before the producer expects them.
    """
    s = scheduler.plan(t, a, expert)
    index, stage = s.first, Int32(0)
    while (index < s.row_tiles * s.column_tiles) & (stage < a.stages):
        tile, group = scheduler.locate(t, a, s, index)
        for k in cutlass.range(0, min(tile.depth, (a.stages - stage) * t.tile.k), t.tile.k, unroll=1):
            with cute.arch.elect_one():
                _load_weights(t, a, w_map, tile, group, stage, k)
            stage += 1
        index += s.step


def _preloaded(t: Traits, a: Arguments, tile: Tile, done: Int32) -> Any:
    """Of a tile that follows `done` others of its depth, the k up to which `preload` brings the weights."""
    if not t.joins:
        return None
    whole_stages = (tile.depth + t.tile.k - 1) & -t.tile.k
    return a.early * a.stages * t.tile.k - cutlass.min(done, a.stages) * whole_stages


@cute.jit
def _fill(t: Constexpr[Traits], a: Arguments, job: _Job, start: Int32, end: Int32, state: State) -> State:
    """Load the stages of a tile for this range of k."""
    for k in cutlass.range(start, end, t.tile.k, unroll=1):
        if const_expr(bool(t.gathered)):
            gathered.find_rows(t, a, job.tile, job.group.first_k, k, job.held)
        cute.arch.mbarrier_wait(ring.empty(state.stage), state.phase)
        if job.warp < _issuers(t) if const_expr(_issuers(t) > 1) else job.warp == 0:
            with cute.arch.elect_one():
                _load_boxes(t, a, job, state.stage, job.group.first_k + k)
        if const_expr(t.gathers):
            gathered.copy(t, a, job.tile, state.stage, k, job.held)
        if const_expr(t.has_scales):
            loaders.of(t).copy_scales(t, a, job.scales, job.tile.rows, state.stage, k)
        if const_expr(t.copies):
            cute.arch.cp_async_mbarrier_arrive_noinc(ring.full(state.stage))
        state = ring.advance(a, state)
    return state


def _issuers(t: Traits) -> int:
    """The warps that start a stage's TMA loads. One would fall behind, if it has copies to make too."""
    if not t.copies or t.format.weights:
        return 1
    return min(4, t.tile.n // loaders.of(t).box_rows(t) // t.multicast[0]) if t.by_tma[0] else 4


def _load_weights(
    t: Traits, a: Arguments, w_map: Any, tile: Tile, group: Group, stage: Int32, k: Int32, warp: Any = None
) -> None:
    """All of a stage's weights, or the share of one `warp` among the issuers."""
    # Weights that no other tile reads should not push x out of L2.
    is_last_read = group.row_tiles == 1
    if t.format.weights:  # A stage may end inside a line, whose rest the next one needs.
        is_last_read &= (t.smem.weight_pitch == 128) & (a.x.shape[1] & 255 == 0)
    policy = Int64(select_(is_last_read, Int64(ptx.EVICT_FIRST), Int64(ptx.EVICT_NORMAL)))
    barrier, box_rows, sharers = Int32(ring.full(stage).toint()), loaders.of(t).box_rows(t), t.multicast[0]
    issuers, own = (1, 0) if warp is None else (_issuers(t), warp * sharers)
    for first in range(0, t.tile.n // box_rows, sharers * issuers):
        box = first + own + (cute.arch.block_idx()[0] & (sharers - 1))
        for k_block in range(1 if t.format.weights else t.k_blocks):
            target = operands.weights_address(t, a, stage, k_block) + box * (box_rows * t.smem.weight_pitch)
            at = loaders.of(t).box_coordinates(t, a, tile, box, k + k_block * t.format.k_block)
            ptx.tma_load(target, w_map, at, barrier, policy, sharers > 1)


@cute.jit
def _load_boxes(t: Constexpr[Traits], a: Arguments, job: _Job, stage: Int32, k: Int32) -> None:
    """Of an operand that the cluster shares, each block loads every other box and sends it to both."""
    x_sharers, rank, barrier = t.multicast[1], cute.arch.block_idx()[0], Int32(ring.full(stage).toint())
    # The last box may run past the group: rows are independent, and the epilogue masks them.
    rows = (job.tile.rows + a.box_rows - 1) & -a.box_rows if const_expr(t.by_tma[1]) else Int32(0)
    lines = t.tile.n // 4 if const_expr(bool(t.format.weights)) else t.tile.n * t.by_tma[0]
    warp = job.warp if const_expr(_issuers(t) > 1) else 0
    if warp == 0:
        cute.arch.mbarrier_arrive_and_expect_tx(ring.full(stage), (lines + rows) * t.k_blocks * 128)
    if k >= job.preloaded if const_expr(t.joins) else t.by_tma[0]:
        _load_weights(t, a, job.w_map, job.tile, job.group, stage, k, warp)
    if const_expr(t.by_tma[1]):
        row = (warp * x_sharers + (rank & (x_sharers - 1))) * a.box_rows
        order = -1 if const_expr(t.kind == "wgrad") else 1
        while row < rows:
            for k_block in range_constexpr(t.k_blocks):
                target = operands.address(t, stage, k_block) + (t.smem.x_line + row) * 128
                at_row = [k + k_block * t.format.k_block, job.tile.first_row + row][::order]
                ptx.tma_load(target, job.x_map, at_row, barrier, Int64(ptx.EVICT_NORMAL), x_sharers > 1)
            row += _issuers(t) * x_sharers * a.box_rows


@cute.jit
def _finish(t: Constexpr[Traits], a: Arguments, state: State, unowned: Int32) -> None:
    """Tell the consumers that the tiles have run out."""
    cute.arch.mbarrier_wait(ring.empty(state.stage), state.phase)
    if cute.arch.thread_idx()[0] == 0:
        ring.write_tile(t, state.stage, Tile(Int32(0), unowned, Int32(-1), Int32(0), Int32(0), Int32(0)))
        cute.arch.mbarrier_arrive(ring.full(state.stage))
    if const_expr(t.copies):
        cute.arch.mbarrier_arrive(ring.full(state.stage))
    if const_expr(t.copies or t.tile.cluster_size > 1):
        # Stay until the ring has drained: our copies, and the other block's releases, need us alive.
        for _ in cutlass.range(a.stages - 1, unroll=1):
            state = ring.advance(a, state)
            cute.arch.mbarrier_wait(ring.empty(state.stage), state.phase)
