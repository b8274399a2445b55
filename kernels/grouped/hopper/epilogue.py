"""The epilogue: scale, bias and activate the accumulators, then transpose them into rows of the output.

A warp holds strips of 8 columns. A lane has column lane / 4 of a strip, and of every 8 rows the two from
2 · (lane % 4). `part` is the share of a tile that this warpgroup has.
"""

from itertools import product
from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute, range_constexpr, select_

from tuner.kernels.grouped.hopper import buffer, dglu, ptx
from tuner.kernels.grouped.hopper.activation import activate, preact_column
from tuner.kernels.grouped.hopper.arguments import ELEMENTS, Arguments, Side
from tuner.kernels.grouped.hopper.ring import Tile
from tuner.kernels.grouped.hopper.tiling import BUFFER_BARRIERS, Tiling


class TileSide(NamedTuple):
    """A tile's small inputs, loaded before its main loop so that nothing waits for them."""

    alpha: Any
    bias: Any  # for each strip: one, or the gate's and the up's
    prob: Any  # this thread's share of the rows


def _strip_column(t: Tiling, strip: int) -> Int32:
    """Where this warp's strip starts, among its warpgroup's columns."""
    warp = buffer.thread() >> 5
    if t.kind == "glu" and not t.split_gates:
        return 32 * strip + 8 * warp
    return 64 * (strip // 2) + 16 * warp + 8 * (strip % 2)


def _lane_column(t: Tiling, part: Tile, strip: int) -> Int32:
    return part.first_column + _strip_column(t, strip) + (cute.arch.lane_idx() >> 2)


@cute.jit
def read(t: Constexpr[Tiling], side: Side, row: Int32, column: Any) -> Float32:
    address = side.address + Int64(row) * side.row_bytes + Int64(column) * side.column_bytes
    value = Float32(0.0)
    if side.element_bytes == 4:
        value = ptx.load("global", address, 1, Float32)
    else:
        narrow = cute.make_tensor(cute.make_ptr(ELEMENTS[t.half], address, cute.AddressSpace.gmem), 1)
        value = Float32(narrow[0])
    return value


def load_side(t: Tiling, a: Arguments, part: Tile) -> TileSide:
    alpha = read(t, a.alpha, part.expert, 0) if t.alpha else None
    bias, prob = [], []
    for strip in range(t.strips if t.bias else 0):
        column = cutlass.min(_lane_column(t, part, strip), a.columns - 1)
        places = [preact_column(t, a, column, half) for half in (0, 1)] if t.kind == "glu" else [column]
        bias.append([read(t, a.bias, part.expert, place) for place in places])
    for row in range(0, t.tile_m if t.prob else 0, 128):
        prob.append(read(t, a.prob, cutlass.min(part.first_row + row + buffer.thread(), a.rows - 1), 0))
    return TileSide(alpha, bias, prob)


def _sums(t: Tiling, accumulators: cute.Tensor, strip: int, octet: int, row: int) -> list[Float32]:
    """This lane's product for a row and a strip: for GLU, the gate's and the up's."""
    place = 4 * octet + row
    if t.kind != "glu":
        return [accumulators[place + 2 * (strip % 2), strip // 2]]
    if t.split_gates:
        return [accumulators[place + 2 * (strip % 2), strip // 2 * 2 + half] for half in (0, 1)]
    low, high = accumulators[place, strip], accumulators[place + 2, strip]
    if t.w_major == "k":
        return [low, high]
    # Gates and ups alternate down the 16 weight rows of a warp. Lanes below 16 need the two rows that `low`
    # holds in a pair of lanes, and the others need `high`; each lane offers one of them to each shuffle.
    lane = cute.arch.lane_idx()
    is_gate, upper = (lane & 4) == 0, lane >= 16
    source = ((lane & 12) << 1) + (lane & 3) + 4 * Int32(upper)
    first = cute.arch.shuffle_sync(Float32(select_(is_gate, low, high)), source)
    second = cute.arch.shuffle_sync(Float32(select_(is_gate, high, low)), source ^ 4)
    return [Float32(select_(upper, second, first)), Float32(select_(upper, first, second))]


def finish(t: Tiling, a: Arguments, sums: Any, alpha: Any, bias: Any, prob: Any) -> list[Float32]:
    """An element of each of the buffer's planes."""
    if t.alpha:
        sums = [value * alpha for value in sums]
    if t.bias:
        sums = [value + shift for value, shift in zip(sums, bias, strict=True)]
    result = activate(t, a.constants, *sums) if t.kind == "glu" else sums[0]
    return [result if prob is None else result * prob, *(sums if t.preact else ())]


def _stage_rows(
    t: Tiling, a: Arguments, accumulators: cute.Tensor, side: TileSide, group: Int32, first: int, end: int
) -> None:
    """Finish these rows of the tile and write them to the buffer's planes, 32 to an instruction."""
    lane = cute.arch.lane_idx()
    for start in range(first, end, 32):
        count = min(32, end - start)
        octets = range(start // 8, (start + count) // 8)
        probs = dict.fromkeys(octets, (None, None))
        if t.prob and t.kind != "dglu":
            scales = buffer.row_scale(t, group, 2 * (lane & 3))
            probs = {octet: ptx.load("shared", scales + 32 * octet, 2, Float32) for octet in octets}
        for strip in range(t.strips):
            bias = side.bias[strip] if t.bias else None
            words = []  # (octet, plane)
            for octet in octets:
                sums = [_sums(t, accumulators, strip, octet, row) for row in (0, 1)]
                rows = [finish(t, a, sums[row], side.alpha, bias, probs[octet][row]) for row in (0, 1)]
                words.append([ptx.pack(t.half, *values) for values in zip(*rows, strict=True)])
            target = buffer.element(
                t, group, (lane & (count - 1)) + start % t.buffer_rows, _strip_column(t, strip)
            )
            for plane, matrices in enumerate(zip(*words, strict=True)):
                ptx.store_transposed(target + plane * t.buffer_rows * t.plane_pitch, matrices)


@cute.jit
def _store_through_buffer(
    t: Constexpr[Tiling], a: Arguments, accumulators: cute.Tensor, part: Tile, side: TileSide, group: Int32
) -> None:
    fetched = dglu.fetch(t, a, part, 0) if const_expr(t.kind == "dglu") else None
    if const_expr(t.prob and t.kind == "dglu"):
        # Here the scales are read on the way out, so a slow warp may still need the previous tile's.
        cute.arch.barrier(barrier_id=BUFFER_BARRIERS + group, number_of_threads=128)
    for turn in range_constexpr(len(side.prob)):
        row = 128 * turn + buffer.thread()
        ptx.store("shared", buffer.row_scale(t, group, row), [side.prob[turn]], t.tile_m - row)
    # Rows past the tile's end are skipped in runs this long: shorter ones would leave the pipelines idle.
    run = max(32, 64 // t.strips)
    for first in range_constexpr(0, t.tile_m, t.buffer_rows):
        end = min(first + t.buffer_rows, t.tile_m)
        if first < part.rows:
            # The scales are in place, and every warp has finished reading the buffer.
            cute.arch.barrier(barrier_id=BUFFER_BARRIERS + group, number_of_threads=128)
            for start in range_constexpr(first, end, run):
                if start < part.rows:
                    _stage_rows(t, a, accumulators, side, group, start, min(start + run, end))
            cute.arch.barrier(barrier_id=BUFFER_BARRIERS + group, number_of_threads=128)
            if const_expr(t.kind == "dglu"):
                fetched = dglu.write_rows(t, a, part, group, first, end, fetched)
            else:
                buffer.write_rows(t, a, part, group, first, end)


def _store_partial(t: Tiling, a: Arguments, accumulators: cute.Tensor, part: Tile) -> None:
    """Write float32 sums as they lie: eight lanes fill a 32-byte sector."""
    lane_row = 2 * (cute.arch.lane_idx() & 3)
    for strip in range(t.strips):
        column = _lane_column(t, part, strip)
        rows_left = Int32(select_(column < a.columns, part.rows - lane_row, 0))
        start = buffer.address(a.out, part.first_row + lane_row, column)
        for octet, row in product(range(t.tile_m // 8), (0, 1)):
            target = start + 4 * (8 * octet + row) * a.out.stride[0]
            ptx.store(
                "global", target, _sums(t, accumulators, strip, octet, row), rows_left - 8 * octet - row
            )


def store(
    t: Tiling, a: Arguments, accumulators: cute.Tensor, part: Tile, side: TileSide, group: Int32
) -> None:
    if t.partial:
        _store_partial(t, a, accumulators, part)
    else:
        _store_through_buffer(t, a, accumulators, part, side, group)


@cute.jit
def zero_rows(t: Constexpr[Tiling], a: Arguments, first_row: Int32) -> None:
    """Clear the rows of no group, a row to a consumer warp of the grid."""
    warps = 4 * t.warpgroups
    row = first_row + cute.arch.block_idx()[0] * warps + (cute.arch.thread_idx()[0] >> 5) - 4
    matrices = [a.out] + [a.preact] * t.preact + [a.act] * t.act
    matrices += [a.scaled.columnwise] if const_expr(t.columnwise) else []
    while row < a.rows:
        for which in range_constexpr(len(matrices)):
            for column in cutlass.range(8 * cute.arch.lane_idx(), matrices[which].shape[1], 8 * 32, unroll=1):
                zeros = [Int32(0)] * (matrices[which].element_type.width // 4)
                ptx.store("global", buffer.address(matrices[which], row, column), zeros)
        if const_expr(t.quantised):
            for block in cutlass.range(cute.arch.lane_idx(), a.scaled.out_scale.shape[1], 32, unroll=1):
                ptx.store("global", buffer.address(a.scaled.out_scale, row, block), [Float32(1)])
        row += cute.arch.grid_dim()[0] * warps
