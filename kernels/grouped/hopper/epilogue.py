"""The GLU epilogue: scale, bias and activate the accumulators, then transpose them into rows of the output.

For each of its blocks a warp holds a strip of 8 columns. A lane has column lane / 4 of the strip, and of every
8 rows the two from 2 · (lane % 4).
"""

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


def _stage_chunk(
    t: Tiling,
    a: Arguments,
    accumulators: cute.Tensor,
    side: TileSide,
    scales: Int32,
    buffer: Int32,
    chunk: int,
) -> None:
    """Finish one chunk of rows and write it to the buffer's planes, a row of the output to a row."""
    lane, octets = cute.arch.lane_idx(), t.chunk_rows // 8
    for strip in range(t.blocks):
        words = []  # (octet, plane)
        for octet in range(chunk * octets, (chunk + 1) * octets):
            prob = ptx.load("shared", scales + 32 * octet + 8 * (lane & 3), 2, Float32) if t.prob else ()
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
        for plane, matrices in enumerate(zip(*words, strict=True)):
            row_address = buffer + (plane * t.chunk_rows + (lane & (t.chunk_rows - 1))) * t.plane_pitch
            ptx.store_transposed(row_address + 2 * _strip_column(t, strip), matrices)


def _address(matrix: cute.Tensor, row: Int32, column: Int32) -> Int64:
    return Int64(matrix.iterator.toint()) + 2 * (Int64(row) * matrix.stride[0] + Int64(column))


def _store_vector(t: Tiling, a: Arguments, source: Int32, row: Int32, column: Int32) -> None:
    ptx.store("global", _address(a.out, row, column), ptx.load("shared", source, 4))
    if not t.preact:
        return
    vectors = [ptx.load("shared", source + plane * t.chunk_rows * t.plane_pitch, 4) for plane in (1, 2)]
    columns = [_preact_column(t, a, column, half) for half in (0, 1)]
    if t.layout == "interleaved":
        mixed = [
            Int32(cute.arch.prmt(*pair, pick))
            for pair in zip(*vectors, strict=True)
            for pick in (0x5410, 0x7632)
        ]
        vectors, columns = [mixed[:4], mixed[4:]], [columns[0], columns[0] + 8]
    for vector, place in zip(vectors, columns, strict=True):
        ptx.store("global", _address(a.preact, row, place), vector)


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
    scales = shared(tiling.ROW_SCALES + 4 * t.tile_m * group)
    for turn in range_constexpr(len(side.prob)):
        if 128 * turn + _thread() < t.tile_m:
            ptx.store("shared", scales + 4 * (128 * turn + _thread()), [side.prob[turn]])
    # The scales are in place, and every warp has finished reading the previous tile's buffers.
    cute.arch.barrier(barrier_id=_BUFFER_BARRIERS + group, number_of_threads=128)
    row_vectors = 4 * t.blocks
    row, vector = _thread() >> (row_vectors.bit_length() - 1), _thread() & (row_vectors - 1)
    column = tile.first_column + 32 * t.blocks * member + 8 * vector
    rows = Int32(select_(column < a.out.shape[1], tile.rows, 0))
    for chunk in range_constexpr(t.tile_m // t.chunk_rows):
        if chunk * t.chunk_rows < tile.rows:
            # With two buffers, one barrier a chunk is enough.
            buffer = shared(t.buffers_start + (2 * group + chunk % 2) * t.buffer_bytes)
            _stage_chunk(t, a, accumulators, side, scales, buffer, chunk)
            cute.arch.barrier(barrier_id=_BUFFER_BARRIERS + group, number_of_threads=128)
            for first in range_constexpr(0, t.chunk_rows, 128 // row_vectors):
                place = chunk * t.chunk_rows + first + row
                if place < rows:
                    source = buffer + (first + row) * t.plane_pitch + 16 * vector
                    _store_vector(t, a, source, tile.first_row + place, column)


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
