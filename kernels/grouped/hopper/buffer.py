"""A warpgroup's epilogue buffer, where accumulators are transposed into rows, and the way out of it."""

from typing import Any, NamedTuple

from cutlass import Int32, Int64, cute, select_

from tuner.kernels.grouped.hopper import ptx, tiling
from tuner.kernels.grouped.hopper.activation import preact_vectors
from tuner.kernels.grouped.hopper.arguments import Arguments
from tuner.kernels.grouped.hopper.ring import Tile, shared
from tuner.kernels.grouped.hopper.tiling import Tiling


class Vector(NamedTuple):
    """Eight float32 values of a row of an output, which lie inside it if `room` is positive."""

    row: Int32
    column: Int32
    room: Int32
    values: Any


def thread() -> Int32:
    """This thread's number in its warpgroup."""
    return cute.arch.thread_idx()[0] & 127


def row_scale(t: Tiling, group: Int32, row: Int32) -> Int32:
    """The shared address of `prob` for a row of the tile."""
    return shared(tiling.ROW_SCALES + 4 * (t.tile_m * group + row))


def element(t: Tiling, group: Int32, row: Int32, column: Int32) -> Int32:
    """A shared address in the buffer's first plane."""
    return shared(t.buffers_start + group * t.buffer_bytes + row * t.plane_pitch + 2 * column)


def address(matrix: cute.Tensor, row: Int32, column: Int32) -> Int64:
    size = matrix.element_type.width // 8
    return Int64(matrix.iterator.toint()) + size * (Int64(row) * matrix.stride[0] + Int64(column))


def store_vector(t: Tiling, matrix: cute.Tensor, vector: Vector) -> None:
    words = [ptx.pack(t.half, *vector.values[i : i + 2]) for i in range(0, 8, 2)]
    ptx.store("global", address(matrix, vector.row, vector.column), words, vector.room)


def vector_place(t: Tiling) -> tuple[Int32, Int32]:
    """The row and the column of this thread's 16 bytes, in the warpgroup's pass over `t.pass_rows` rows."""
    row_vectors = 128 // t.pass_rows
    return thread() >> (row_vectors.bit_length() - 1), 8 * (thread() & (row_vectors - 1))


def write_rows(t: Tiling, a: Arguments, part: Tile, group: Int32, first: int, end: int) -> None:
    """Copy the buffer to global memory, leaving out what is beyond the group or the last column."""
    row, offset = vector_place(t)
    column = part.first_column + offset
    rows_left = Int32(select_(column < a.columns, part.rows - row, 0))
    targets = [(a.out, column)]
    if t.preact:
        targets += [(a.preact, place) for place in preact_vectors(t, a, column)]
    source = element(t, group, row & (t.tile_m - 1) if t.pass_rows > t.tile_m else row, offset)
    planes = [source + plane * t.buffer_rows * t.plane_pitch for plane in range(t.planes)]
    starts = range(first, end, t.pass_rows)
    loaded = [
        [ptx.load("shared", plane + (start - first) * t.plane_pitch, 4) for plane in planes]
        for start in starts
    ]
    for start, vectors in zip(starts, loaded, strict=True):
        if t.preact and t.layout == "interleaved":
            pairs = zip(vectors[1], vectors[2], strict=True)
            mixed = [Int32(cute.arch.prmt(*pair, pick)) for pair in pairs for pick in (0x5410, 0x7632)]
            vectors[1:] = mixed[:4], mixed[4:]
        for (matrix, place), vector in zip(targets, vectors, strict=True):
            target = address(matrix, part.first_row + row, place) + 2 * start * matrix.stride[0]
            ptx.store("global", target, vector, rows_left - start)
