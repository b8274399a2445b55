"""The consumers multiply each tile out of the ring and hand its accumulators to the epilogue."""

from functools import partial
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, const_expr, cute, range_constexpr

from tuner.kernels.grouped.hopper import (
    buffered,
    buffered_boxes,
    direct,
    epilogue,
    loaders,
    operands,
    ptx,
    ring,
    smem,
)
from tuner.kernels.grouped.hopper.arguments import Arguments, Tile
from tuner.kernels.grouped.hopper.parts import BOX
from tuner.kernels.grouped.hopper.ring import State
from tuner.kernels.grouped.hopper.traits import Traits


@cute.jit
def consume(t: Constexpr[Traits], a: Arguments, wg: Int32) -> None:
    """`wg` is this warpgroup's number among the consumers."""
    accumulators = cute.make_rmem_tensor((t.tile.m // 2, t.tile.boxes), Float32)
    accumulators.fill(0.0)
    state = State(Int32(0), Int32(0))
    if t.tile.pingpong & (wg == 1):
        _pass_turn(wg, state)
    rows, unowned, turn = Int32(0), Int32(0), Int32(0)
    while rows >= 0:
        if const_expr(t.tile.pingpong):
            state = _take_turn(wg)
        cute.arch.mbarrier_wait(ring.full(state.stage), state.phase)
        tile = ring.read_tile(t, a, state.stage)
        rows, unowned = tile.rows, tile.first_row
        if rows >= 0:
            first_row = tile.first_row + (tile.expert * a.rows if const_expr(t.segmented) else 0)
            first_column = tile.first_column + t.part_columns * _part(t, wg)
            part = tile._replace(first_row=first_row, first_column=first_column, turn=turn)
            inputs = _epilogue(t).load_inputs(t, a, part)
            main_loop = partial(_main_loop, t, a, accumulators, tile, wg)
            state = _narrowest(main_loop, t.widths, rows, state)
            if const_expr(t.epilogue.partial):
                buffered.store_partial(t, a, accumulators, part)
            else:
                _epilogue(t).store(t, a, accumulators, part, inputs, wg)
        turn += 1
    if const_expr(t.tile.pingpong):
        _pass_turn(wg, state)
    if const_expr(not t.segmented):
        epilogue.zero_rows(t, a, unowned)
    if const_expr(t.stores_boxes):
        cute.arch.cp_async_bulk_wait_group(0, read=True)  # The block's memory must outlive its stores.


def _epilogue(t: Traits) -> Any:
    return direct if t.format.scaled else buffered_boxes if t.stores_boxes else buffered


def _part(t: Traits, wg: Int32) -> Any:
    """Which part of a tile this warpgroup takes."""
    return wg if t.tile.parts > 1 else 0


@cute.jit
def _narrowest(main_loop: Constexpr[Any], widths: Constexpr[range], rows: Int32, state: State) -> State:
    """Branch to the main loop of the narrowest WGMMA that holds the tile's rows."""
    middle = (len(widths) + 1) // 2
    if const_expr(len(widths) == 1):
        state = main_loop(state, widths[0])
    else:
        if rows <= widths[middle - 1]:
            state = _narrowest(main_loop, widths[:middle], rows, state)
        else:
            state = _narrowest(main_loop, widths[middle:], rows, state)
    return state


@cute.jit
def _main_loop(
    t: Constexpr[Traits], a: Arguments, sums: Any, tile: Tile, wg: Int32, state: State, rows: Constexpr[int]
) -> State:
    product, carried = loaders.of(t).begin(t, a, tile, sums, _part(t, wg), rows, state.stage)
    for k in cutlass.range(0, max(tile.depth, 1), t.tile.k, unroll=t.unroll):
        cute.arch.mbarrier_wait(ring.full(state.stage), state.phase)
        if const_expr(t.kind == "wgrad"):
            _clear_excess(t, wg, state.stage, tile.depth - k)
        if const_expr(t.gathers):
            # cp.async wrote through the generic proxy, and WGMMA reads through the asynchronous one.
            cute.arch.fence_view_async_shared()
        carried = loaders.of(t).multiply(t, a, product, state, k, carried)
        state = ring.advance(a, state)
    if const_expr(t.tile.pingpong):
        _pass_turn(wg, state)
    loaders.of(t).end(t, carried)
    return state


@cute.jit
def _clear_excess(t: Constexpr[Traits], wg: Int32, stage: Int32, depth_left: Int32) -> None:
    """Zero what a segment's last stage holds of the next group. In both operands, as it may be NaN."""
    if depth_left < BOX:
        threads, first_wg = 128 * t.tile.parts, wg if const_expr(t.tile.parts == 1) else 0
        thread = cute.arch.thread_idx()[0] - 128 - 128 * first_wg
        for offset in cutlass.range(128 * depth_left + 16 * thread, 128 * BOX, 16 * threads, unroll=1):
            for box in range_constexpr((t.tile.n + t.tile.m) // BOX):
                ptx.store("shared", operands.address(t, stage) + box * (128 * BOX) + offset, [Int32(0)] * 4)
        cute.arch.fence_view_async_shared()
        cute.arch.barrier(barrier_id=smem.TILE_BARRIERS + first_wg, number_of_threads=threads)


@cute.jit
def _pass_turn(wg: Int32, state: State) -> None:
    """Give the tensor cores to the other warpgroup, with its place in the ring."""
    if epilogue.thread() == 0:
        ptx.store("shared", ring.shared(smem.HANDOFFS + 8 * (1 - wg)), state)
    cute.arch.barrier_arrive(barrier_id=smem.PINGPONG_BARRIERS + 1 - wg, number_of_threads=256)


def _take_turn(wg: Int32) -> State:
    cute.arch.barrier(barrier_id=smem.PINGPONG_BARRIERS + wg, number_of_threads=256)
    words = ptx.load("shared", ring.shared(smem.HANDOFFS + 8 * wg), 2)
    return State(*map(cute.arch.make_warp_uniform, words))
