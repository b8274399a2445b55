"""The GLU epilogue: scale, bias and activate the accumulators, then transpose them into rows of the output.

For each of its blocks a warp holds a strip of 8 columns. A lane has column lane / 4 of the strip, and of
every 8 rows the two from 2 · (lane % 4).
"""

from itertools import product
from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute, range_constexpr, select_

from tuner.kernels.grouped.hopper import ptx, tiling
from tuner.kernels.grouped.hopper.arguments import ELEMENTS, Arguments, Side
from tuner.kernels.grouped.hopper.ring import Tile, shared
from tuner.kernels.grouped.hopper.tiling import Tiling

_BUFFER_BARRIERS = 1


class TileSide(NamedTuple):
    """A tile's small inputs, loaded before its main loop so that nothing waits for them."""

    alpha: Any
    bias: Any  # for each strip, of the gate and of the up
    prob: Any  # this thread's share of the rows


def _thread() -> Int32:
    return cute.arch.thread_idx()[0] & 127


def _scales(t: Tiling, group: Int32) -> Int32:
    return shared(tiling.ROW_SCALES + 4 * t.tile_m * group)


def _buffer(t: Tiling, group: Int32, row: Int32, column: Int32) -> Int32:
    return shared(t.buffers_start + group * t.buffer_bytes + row * t.plane_pitch + 2 * column)


def _address(matrix: cute.Tensor, row: Int32, column: Int32) -> Int64:
    return Int64(matrix.iterator.toint()) + 2 * (Int64(row) * matrix.stride[0] + Int64(column))


def _strip_column(t: Tiling, strip: int) -> Int32:
    """Where this warp's strip starts, among its warpgroup's columns."""
    warp = _thread() >> 5
    return 64 * (strip // 2) + 16 * warp + 8 * (strip % 2) if t.split_gates else 32 * strip + 8 * warp


def _preact_column(t: Tiling, a: Arguments, column: Int32, half: int) -> Int32:
    if t.layout == "halves":
        return column + half * a.out.shape[1]
    return 2 * column + half if t.layout == "interleaved" else column + (column & -32) + 32 * half


@cute.jit
def _read(t: Constexpr[Tiling], side: Side, row: Int32, column: Any) -> Float32:
    address = side.address + Int64(row) * side.row_bytes + Int64(column) * side.column_bytes
    value = Float32(0.0)
    if side.element_bytes == 4:
        value = cute.make_tensor(cute.make_ptr(Float32, address, cute.AddressSpace.gmem), 1)[0]
    else:
        value = Float32(
            cute.make_tensor(cute.make_ptr(ELEMENTS[t.dtype], address, cute.AddressSpace.gmem), 1)[0]
        )
    return value


def load_side(t: Tiling, a: Arguments, tile: Tile, member: Int32) -> TileSide:
    alpha = _read(t, a.alpha, tile.expert, 0) if t.alpha else None
    bias, prob = [], []
    for strip in range(t.blocks if t.bias else 0):
        column = (
            tile.first_column + 32 * t.blocks * member + _strip_column(t, strip) + (cute.arch.lane_idx() >> 2)
        )
        column = cutlass.min(column, a.out.shape[1] - 1)
        bias.append([_read(t, a.bias, tile.expert, _preact_column(t, a, column, half)) for half in (0, 1)])
    for row in range(0, t.tile_m if t.prob else 0, 128):
        prob.append(_read(t, a.prob, cutlass.min(tile.first_row + row + _thread(), a.out.shape[0] - 1), 0))
    return TileSide(alpha, bias, prob)


def _gate_and_up(t: Tiling, accumulators: cute.Tensor, strip: int, octet: int, row: int) -> list[Float32]:
    place = 4 * octet + row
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


def _activate(t: Tiling, constants: Any, gate: Float32, up: Float32) -> Float32:
    """Each activation is u·g·σ(2z) = u·(g/2)·(1 + tanh z), which takes one special-function instruction."""
    if t.activation == "swiglu_clamped":
        glu_alpha, linear_offset, low, high = constants
        gate = cute.arch.fmin(gate, high, nan=True)
        up = cute.arch.fmin(cute.arch.fmax(up, low, nan=True), high, nan=True) + linear_offset
        z = 0.5 * gate * glu_alpha
    elif t.activation == "gelu_tanh_glu":
        z = gate * (0.7978845608 + 0.7978845608 * 0.044715 * gate * gate)
    else:
        z = 0.5 * gate
    return up * (0.5 * gate * cute.math.tanh(z, approx=True) + 0.5 * gate)


def _stage_rows(
    t: Tiling, a: Arguments, accumulators: cute.Tensor, side: TileSide, group: Int32, first: int, end: int
) -> None:
    """Finish these rows of the tile and write them to the buffer's planes, 32 to an instruction."""
    lane = cute.arch.lane_idx()
    for start, strip in product(range(first, end, 32), range(t.blocks)):
        count = min(32, end - start)
        words = []  # (octet, plane)
        for octet in range(start // 8, (start + count) // 8):
            scales = _scales(t, group) + 32 * octet + 8 * (lane & 3)
            prob = ptx.load("shared", scales, 2, Float32) if t.prob else ()
            rows = []
            for row in (0, 1):
                pair = _gate_and_up(t, accumulators, strip, octet, row)
                if t.alpha:
                    pair = [value * side.alpha for value in pair]
                if t.bias:
                    pair = [value + bias for value, bias in zip(pair, side.bias[strip], strict=True)]
                result = _activate(t, a.constants, *pair)
                rows.append([result * prob[row] if t.prob else result, *(pair if t.preact else ())])
            words.append([ptx.pack(t.dtype, *values) for values in zip(*rows, strict=True)])
        address = _buffer(t, group, lane & (count - 1), _strip_column(t, strip))
        for plane, matrices in enumerate(zip(*words, strict=True)):
            ptx.store_transposed(
                address + (plane * t.buffer_rows + start % t.buffer_rows) * t.plane_pitch, matrices
            )


def _write_rows(
    t: Tiling, a: Arguments, tile: Tile, group: Int32, member: Int32, first: int, end: int
) -> None:
    """Copy the buffer to global memory, 16 bytes to a thread, leaving out what is beyond the group or N."""
    row_vectors = 4 * t.blocks
    row, offset = _thread() >> (row_vectors.bit_length() - 1), 8 * (_thread() & (row_vectors - 1))
    column = tile.first_column + 32 * t.blocks * member + offset
    rows_left = Int32(select_(column < a.out.shape[1], tile.rows - row, 0))
    targets = [(a.out, column)]
    if t.preact:
        gates, ups = (_preact_column(t, a, column, half) for half in (0, 1))
        targets += [(a.preact, gates), (a.preact, gates + 8 if t.layout == "interleaved" else ups)]
    source = _buffer(t, group, row & (t.buffer_rows - 1) if t.tile_m == 16 else row, offset)
    starts = range(first, end, 128 // row_vectors)
    loaded = [
        [
            ptx.load("shared", source + (plane * t.buffer_rows + start - first) * t.plane_pitch, 4)
            for plane in range(t.planes)
        ]
        for start in starts
    ]
    for start, vectors in zip(starts, loaded, strict=True):
        if t.preact and t.layout == "interleaved":
            pairs = zip(vectors[1], vectors[2], strict=True)
            mixed = [Int32(cute.arch.prmt(*pair, pick)) for pair in pairs for pick in (0x5410, 0x7632)]
            vectors[1:] = mixed[:4], mixed[4:]
        for (matrix, place), vector in zip(targets, vectors, strict=True):
            address = _address(matrix, tile.first_row + row, place) + 2 * start * matrix.stride[0]
            ptx.store("global", address, vector, rows_left - start)


@cute.jit
def store_tile(
    t: Constexpr[Tiling],
    a: Arguments,
    accumulators: cute.Tensor,
    tile: Tile,
    side: TileSide,
    group: Int32,
    member: Int32,
) -> None:
    for turn in range_constexpr(len(side.prob)):
        row = 128 * turn + _thread()
        ptx.store("shared", _scales(t, group) + 4 * row, [side.prob[turn]], t.tile_m - row)
    # Rows past the tile's end are skipped in runs this long: shorter ones would leave the pipelines idle.
    run = 64 // t.blocks
    for first in range_constexpr(0, t.tile_m, t.buffer_rows):
        end = min(first + t.buffer_rows, t.tile_m)
        if first < tile.rows:
            # The scales are in place, and every warp has finished reading the buffer.
            cute.arch.barrier(barrier_id=_BUFFER_BARRIERS + group, number_of_threads=128)
            for start in range_constexpr(first, end, run):
                if start < tile.rows:
                    _stage_rows(t, a, accumulators, side, group, start, min(start + run, end))
            cute.arch.barrier(barrier_id=_BUFFER_BARRIERS + group, number_of_threads=128)
            _write_rows(t, a, tile, group, member, first, end)


@cute.jit
def zero_rows(t: Constexpr[Tiling], a: Arguments, first_row: Int32) -> None:
    """Clear the rows of no group, a row to a consumer warp of the grid."""
    warps = 4 * t.warpgroups
    row = first_row + cute.arch.block_idx()[0] * warps + (cute.arch.thread_idx()[0] >> 5) - 4
    matrices = (a.out, a.preact) if const_expr(t.preact) else (a.out,)
    while row < a.out.shape[0]:
        for which in range_constexpr(len(matrices)):
            for column in cutlass.range(8 * cute.arch.lane_idx(), matrices[which].shape[1], 8 * 32, unroll=1):
                ptx.store("global", _address(matrices[which], row, column), [Int32(0)] * 4)
        row += cute.arch.grid_dim()[0] * warps
