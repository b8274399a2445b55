"""What the two epilogues, `buffered` and `direct`, share. `part` is a warpgroup's share of a tile."""

from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute, range_constexpr, select_

from tuner.kernels.common.vectors import TYPES, choose, memory
from tuner.kernels.grouped.hopper import ptx, ring
from tuner.kernels.grouped.hopper.activation import activate, preact_column
from tuner.kernels.grouped.hopper.arguments import Arguments, SmallInput, Tile
from tuner.kernels.grouped.hopper.smem import BUFFER_BARRIERS
from tuner.kernels.grouped.hopper.traits import Traits


class Inputs(NamedTuple):
    """A tile's small inputs, loaded before its main loop so that nothing waits for them."""

    alpha: Any
    bias: Any  # for each subtile: one, or the gate's and the up's
    prob: Any  # this thread's share of the rows


class Vector(NamedTuple):
    """Eight float32 values of a row of an output, which lie inside it if `rows_left` is positive."""

    row: Int32
    column: Int32
    rows_left: Int32
    values: Any


def thread() -> Int32:
    """This thread's number in its warpgroup."""
    return cute.arch.thread_idx()[0] & 127


def buffer(t: Traits, wg: Int32, *offsets: Int32) -> Int32:
    """The shared address of the byte of a warpgroup's buffer that the offsets add up to."""
    return ring.shared(sum(offsets, t.smem.buffers_start + wg * t.smem.buffer_bytes))


def sync_buffer(wg: Int32) -> None:
    cute.arch.barrier(barrier_id=BUFFER_BARRIERS + wg, number_of_threads=128)


def address(matrix: cute.Tensor, row: Int32, column: Int32) -> Int64:
    size = matrix.element_type.width // 8
    return Int64(matrix.iterator.toint()) + size * (Int64(row) * matrix.stride[0] + Int64(column))


def rows_left(a: Arguments, part: Tile, row: Int32, column: Int32) -> Int32:
    """How many rows the tile has from this one on, or none beyond the last column."""
    return Int32(select_(column < a.columns, part.rows - row, 0))


def if_inside(vector: Vector, value: Float32) -> Float32:
    """Outside the tile there may be anything, NaN too."""
    return choose(vector.rows_left > 0, value, 0)


def rounded(t: Traits, vector: Vector) -> list[Int32]:
    return [ptx.pack(t.epilogue.half, *vector.values[i : i + 2]) for i in range(0, 8, 2)]


def store_vector(t: Traits, matrix: cute.Tensor, vector: Vector) -> None:
    words = rounded(t, vector)
    ptx.store("global", address(matrix, vector.row, vector.column), words, vector.rows_left)


@cute.jit
def read(t: Constexpr[Traits], source: SmallInput, row: Int32, column: Any = 0) -> Float32:
    place = source.address + Int64(row) * source.row_bytes + Int64(column) * source.column_bytes
    value = Float32(0.0)
    if source.element_bytes == 4:
        value = ptx.load("global", place, 1, Float32)
    else:
        value = Float32(memory(place, TYPES[t.epilogue.half], 1)[0])
    return value


def read_bias(t: Traits, a: Arguments, part: Tile, column: Int32) -> list[Float32]:
    places = [preact_column(t, a, column, half) for half in (0, 1)] if t.paired else [column]
    return [read(t, a.bias, part.expert, place) for place in places]


def finish(t: Traits, a: Arguments, sums: Any, alpha: Any, bias: Any, prob: Any) -> list[Float32]:
    """Scale, bias and activate one column's sums. The result comes first, then any pre-activation."""
    if alpha is not None:
        sums = [value * alpha for value in sums]
    if t.epilogue.bias:
        sums = [value + shift for value, shift in zip(sums, bias, strict=True)]
    result = activate(t, a.constants, *sums) if t.kind == "glu" else sums[0]
    return [result if prob is None else result * prob, *(sums if t.epilogue.preact else ())]


@cute.jit
def zero_rows(t: Constexpr[Traits], a: Arguments, first_row: Int32) -> None:
    """Clear the rows of no group, a row to a consumer warp of the grid."""
    warps = 4 * t.tile.warpgroups
    row = first_row + cute.arch.block_idx()[0] * warps + (cute.arch.thread_idx()[0] >> 5) - 4
    matrices = [a.out] + [a.preact] * t.epilogue.preact + [a.act] * t.epilogue.act
    matrices += [a.scaled.columnwise] if const_expr(t.epilogue.columnwise) else []
    while row < a.rows:
        for which in range_constexpr(len(matrices)):
            for column in cutlass.range(8 * cute.arch.lane_idx(), matrices[which].shape[1], 8 * 32, unroll=1):
                zeros = [Int32(0)] * (matrices[which].element_type.width // 4)
                ptx.store("global", address(matrices[which], row, column), zeros)
        if const_expr(t.epilogue.quantised):
            for block in cutlass.range(cute.arch.lane_idx(), a.scaled.out_scale.shape[1], 32, unroll=1):
                ptx.store("global", address(a.scaled.out_scale, row, block), [Float32(1)])
        if const_expr(t.epilogue.dprob):
            for partial in cutlass.range(cute.arch.lane_idx(), a.dprob.shape[0], 32, unroll=1):
                ptx.store("global", address(a.dprob, partial, row), [Float32(0)])
        row += cute.arch.grid_dim()[0] * warps
