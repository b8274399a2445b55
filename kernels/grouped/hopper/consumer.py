"""The consumers multiply each tile out of the ring and hand its accumulators to the epilogue."""

from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, const_expr, cute, range_constexpr
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from tuner.kernels.grouped.hopper import direct, epilogue, operands, ptx, ring, scales, tiling
from tuner.kernels.grouped.hopper.arguments import ELEMENTS, Arguments
from tuner.kernels.grouped.hopper.ring import Tile
from tuner.kernels.grouped.hopper.tiling import BLOCK, Tiling


@cute.jit
def consume(t: Constexpr[Tiling], a: Arguments, group: Int32) -> None:
    accumulators = cute.make_rmem_tensor((t.tile_m // 2, t.blocks), Float32)
    accumulators.fill(0.0)
    member = Int32(0) if const_expr(t.team == 1) else group
    stage, phase = Int32(0), Int32(0)
    if const_expr(t.cluster_size > 1):
        cute.arch.cluster_wait()
    if t.pingpong & (group == 1):
        _pass_turn(group, stage, phase)
    rows, unowned = Int32(0), Int32(0)
    while rows >= 0:
        if const_expr(t.pingpong):
            stage, phase = _take_turn(group)
        cute.arch.mbarrier_wait(ring.full(stage), phase)
        tile = ring.read_note(t, stage, Int32(a.x.shape[1]))
        rows, unowned = tile.rows, tile.first_row
        if rows >= 0:
            first_row = tile.first_row + (tile.expert * a.rows if const_expr(t.segmented) else 0)
            part = tile._replace(first_row=first_row, first_column=tile.first_column + 32 * t.strips * member)
            side = (direct if const_expr(t.fp8) else epilogue).load_side(t, a, part)
            stage, phase = _multiply_fitting(
                t, a, accumulators, tile, group, stage, phase, t.row_step, t.tile_m
            )
            (direct if const_expr(t.fp8) else epilogue).store(t, a, accumulators, part, side, group)
    if const_expr(t.pingpong):
        _pass_turn(group, stage, phase)
    if const_expr(not t.segmented):
        epilogue.zero_rows(t, a, unowned)


@cute.jit
def _multiply_fitting(
    t: Constexpr[Tiling],
    a: Arguments,
    accumulators: cute.Tensor,
    tile: Tile,
    group: Int32,
    stage: Int32,
    phase: Int32,
    low: Constexpr[int],
    high: Constexpr[int],
) -> tuple[Int32, Int32]:
    """Branch to the main loop of the narrowest WGMMA, from `low` to `high`, that holds the tile's rows."""
    middle = (low + high) // (2 * t.row_step) * t.row_step
    if const_expr(low == high):
        stage, phase = _multiply(t, a, accumulators, tile.depth, group, stage, phase, low)
    else:
        if tile.rows <= middle:
            stage, phase = _multiply_fitting(t, a, accumulators, tile, group, stage, phase, low, middle)
        else:
            stage, phase = _multiply_fitting(
                t, a, accumulators, tile, group, stage, phase, middle + t.row_step, high
            )
    return stage, phase


def _instruction(t: Tiling, rows: int) -> Any:
    majors = [OperandMajorMode.K if k else OperandMajorMode.MN for k in (t.w_major == "k", t.kind != "wgrad")]
    source, element = warpgroup.OperandSource.SMEM, ELEMENTS[t.dtype]
    if t.fp8:
        return cute.make_tiled_mma(
            warpgroup.MmaF8Op(element, element, Float32, (BLOCK, 128, 32), source, *majors)
        )
    return cute.make_tiled_mma(warpgroup.MmaF16BF16Op(element, Float32, (BLOCK, rows, 16), source, *majors))


@cute.jit
def _clear_excess(t: Constexpr[Tiling], group: Int32, stage: Int32, depth_left: Int32) -> None:
    """Zero what a segment's last stage holds of the next group. In both operands, as it may be NaN."""
    if depth_left < BLOCK:
        threads = 128 * t.team
        thread = cute.arch.thread_idx()[0] - 128 - (128 * group if const_expr(t.team == 1) else 0)
        for offset in cutlass.range(128 * depth_left + 16 * thread, 128 * BLOCK, 16 * threads, unroll=1):
            for box in range_constexpr((t.tile_n + t.tile_m) // BLOCK):
                ptx.store(
                    "shared", operands.slab_address(t, stage) + box * (128 * BLOCK) + offset, [Int32(0)] * 4
                )
        cute.arch.fence_view_async_shared()
        barrier = tiling.TEAM_BARRIERS + (group if const_expr(t.team == 1) else 0)
        cute.arch.barrier(barrier_id=barrier, number_of_threads=threads)


def _fragments(t: Tiling, mma: Any, member: Any, rows: int) -> list[tuple[cute.Tensor, cute.Tensor]]:
    """The A (1, block, step, slab) and the B (1, 1, step, slab) of each product in a stage."""
    view, weights = mma.get_slice(0), operands.shared_weights(t, member)
    if t.fp8:
        pairs = [(operands.shared_rows(t, BLOCK, first), weights) for first in range(0, rows, BLOCK)]
    else:
        pairs = [(weights, operands.shared_rows(t, rows))]
    return [
        (mma.make_fragment_A(view.partition_A(a)), mma.make_fragment_B(view.partition_B(b))) for a, b in pairs
    ]


def _issue(mma: Any, sums: cute.Tensor, pair: Any, slabs: list[Any], add: Any) -> None:
    """One stage's WGMMAs. Unless they `add`, the first overwrites the sums, which saves clearing them."""
    atom = cute.make_mma_atom(mma.op)
    atom.set(warpgroup.Field.ACCUMULATE, add)
    warpgroup.fence()
    for slab in slabs:
        for step in range(4):
            cute.gemm(atom, sums, *(side[None, None, step, slab] for side in pair), sums)
            atom.set(warpgroup.Field.ACCUMULATE, True)
    warpgroup.commit_group()


def _load_scales(t: Tiling, member: Any, stage: Int32, turns: int) -> list[list[Float32]]:
    by_rows = [scales.of_row(t, stage, direct.slot_row(slot)) for slot in range(2 * turns)]
    return [scales.of_weights(t, stage, member), by_rows]


def _add_scaled(
    t: Tiling,
    mma: Any,
    accumulators: cute.Tensor,
    fragments: list[Any],
    member: Any,
    stage: Int32,
    held: Any,
    following: tuple[Int32, Int32],
) -> list[list[Float32]]:
    """An FP8 stage: multiply 64 rows at a time apart from the accumulators, and add that with its scales.

    While one warpgroup adds, the other has the tensor cores. `held` are this stage's scales. The last
    product hides the wait for the `following` stage, which always comes. Its scales are returned.
    """
    product, (by_weights, by_rows) = cute.make_rmem_tensor(((2, 2, 16), 1, 1), Float32), held
    for turn, pair in enumerate(fragments):
        _issue(mma, product, pair, [stage], False)
        factors = [[row * weight for row in by_rows[2 * turn :]] for weight in by_weights]
        if pair is fragments[-1]:
            cute.arch.mbarrier_wait(ring.full(following[0]), following[1])
            held = _load_scales(t, member, following[0], len(fragments))
        warpgroup.wait_group(0)
        if pair is fragments[-1]:
            ring.release(t, stage, True)
        for i in range(64):  # Runs of 16 come from one box of the weights.
            accumulators[64 * turn + i] += factors[i // 16 % len(factors)][i // 2 % 2] * product[i]
    return held


@cute.jit
def _multiply(
    t: Constexpr[Tiling],
    a: Arguments,
    accumulators: cute.Tensor,
    depth: Int32,
    group: Int32,
    stage: Int32,
    phase: Int32,
    rows: Constexpr[int],
) -> tuple[Int32, Int32]:
    member = 0 if const_expr(t.team == 1) else group
    mma = _instruction(t, rows)
    fragments = _fragments(t, mma, member, rows)
    if const_expr(t.fp8):
        accumulators.fill(0.0)
    used = cute.make_layout(((2, 2, rows // 8), t.blocks, 1), stride=((1, 2, 4), t.tile_m // 2, 0))
    sums = cute.make_tensor(accumulators.iterator, used)
    previous = stage
    held = _load_scales(t, member, stage, len(fragments)) if const_expr(t.fp8) else None
    for k in cutlass.range(0, max(depth, 1), t.tile_k, unroll=1):
        if const_expr(not t.fp8):
            cute.arch.mbarrier_wait(ring.full(stage), phase)
        if const_expr(t.kind == "wgrad"):
            _clear_excess(t, group, stage, depth - k)
        if const_expr(t.gather):
            # cp.async wrote through the generic proxy, and WGMMA reads through the asynchronous one.
            cute.arch.fence_view_async_shared()
        slabs = [stage * t.slabs + slab for slab in range(t.slabs)]
        if const_expr(t.fp8):
            following = ring.advance(stage, phase, a.stages)
            held = _add_scaled(t, mma, accumulators, fragments, member, stage, held, following)
        elif const_expr(t.team > 1):
            _issue(mma, sums, fragments[0], slabs, k > 0)
            # The rest of the team keeps the tensor cores busy, so free the stage at the first moment.
            warpgroup.wait_group(0)
            ring.release(t, stage, True)
        else:
            _issue(mma, sums, fragments[0], slabs, k > 0)
            warpgroup.wait_group(1)
            ring.release(t, previous, k > 0)
        previous = stage
        stage, phase = ring.advance(stage, phase, a.stages)
    if const_expr(t.pingpong):
        _pass_turn(group, stage, phase)
    if const_expr(t.team == 1 and not t.fp8):
        warpgroup.wait_group(0)
        ring.release(t, previous, True)
    return stage, phase


@cute.jit
def _pass_turn(group: Int32, stage: Int32, phase: Int32) -> None:
    """Give the tensor cores to the other warpgroup, with its place in the ring."""
    if (cute.arch.thread_idx()[0] & 127) == 0:
        ptx.store("shared", ring.shared(tiling.HANDOFFS + 8 * (1 - group)), [stage, phase])
    cute.arch.barrier_arrive(barrier_id=tiling.TURN_BARRIERS + 1 - group, number_of_threads=256)


def _take_turn(group: Int32) -> tuple[Int32, Int32]:
    cute.arch.barrier(barrier_id=tiling.TURN_BARRIERS + group, number_of_threads=256)
    stage, phase = ptx.load("shared", ring.shared(tiling.HANDOFFS + 8 * group), 2)
    return cute.arch.make_warp_uniform(stage), cute.arch.make_warp_uniform(phase)
