"""The way out of the buffer for dGLU: the product G meets the saved pre-activation, a row at a time."""

from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, cute, range_constexpr, select_

from tuner.kernels.grouped.hopper import buffer, ptx
from tuner.kernels.grouped.hopper.activation import gradients, preact_vectors
from tuner.kernels.grouped.hopper.arguments import Arguments
from tuner.kernels.grouped.hopper.ring import Tile
from tuner.kernels.grouped.hopper.tiling import Tiling


@cute.jit
def prefetch(t: Constexpr[Tiling], a: Arguments, part: Tile) -> None:
    """Bring the tile's pre-activation into L2 during the main loop: no register is free to hold it."""
    for row in cutlass.range(buffer.thread(), part.rows, 128, unroll=1):
        for offset in range_constexpr(0, 8 * 4 * t.strips, 32):
            column = min(part.first_column + offset, a.columns - 8)
            for half in range_constexpr(2):
                place = preact_vectors(t, a, column)[half]
                ptx.prefetch(buffer.address(a.preact, part.first_row + row, place))


def _load_preact(t: Tiling, a: Arguments, part: Tile, row: Int32, column: Int32) -> list[Int32]:
    """Eight words from a valid address, even for a thread beyond the tile."""
    row = part.first_row + cutlass.min(row, part.rows - 1)
    places = preact_vectors(t, a, cutlass.min(column, a.columns - 8))
    return [word for place in places for word in ptx.load("global", buffer.address(a.preact, row, place), 4)]


def _unpack(t: Tiling, words: Any) -> list[Float32]:
    return [value for word in words for value in ptx.unpack(t.dtype, word)]


def _store(t: Tiling, matrix: cute.Tensor, row: Int32, column: Int32, values: Any, room: Int32) -> None:
    words = [ptx.pack(t.dtype, values[i], values[i + 1]) for i in range(0, 8, 2)]
    ptx.store("global", buffer.address(matrix, row, column), words, room)


def _write_vector(
    t: Tiling, a: Arguments, part: Tile, group: Int32, first: int, row: Int32, words: Any
) -> None:
    offset = buffer.vector_place(t)[1]
    column, out_row = part.first_column + offset, part.first_row + row
    room = Int32(select_(column < a.columns, part.rows - row, 0))
    products = _unpack(t, ptx.load("shared", buffer.element(t, group, row - first, offset), 4))
    prob = ptx.load("shared", buffer.row_scale(t, group, row), 1, Float32) if t.prob else 1.0
    preact = _unpack(t, words)
    gates, ups = (slice(0, 16, 2), slice(1, 16, 2)) if t.layout == "interleaved" else (slice(8), slice(8, 16))
    pairs = zip(preact[gates], preact[ups], strict=True)
    values, by_gates, by_ups = zip(*[gradients(t, a.constants, *pair) for pair in pairs], strict=True)
    results: list[Any] = [None] * 16
    for places, slopes in ((gates, by_gates), (ups, by_ups)):
        results[places] = [product * prob * slope for product, slope in zip(products, slopes, strict=True)]
    for half, place in enumerate(preact_vectors(t, a, column)):
        _store(t, a.out, out_row, place, results[8 * half :], room)
    if t.act:
        _store(t, a.act, out_row, column, [value * prob for value in values], room)
    if t.dprob:
        # Each warpgroup of each tile has a row of partial sums to itself, so their total is deterministic.
        total = sum((product * value for product, value in zip(products, values, strict=True)), Float32(0))
        total = cute.arch.warp_reduction_sum(
            Float32(select_(room > 0, total, Float32(0))), threads_in_group=4 * t.strips
        )
        partial = part.first_column >> ((32 * t.strips).bit_length() - 1)
        ptx.store(
            "global", buffer.address(a.dprob, partial, out_row), [total], Int32(select_(offset == 0, room, 0))
        )


@cute.jit
def write_rows(
    t: Constexpr[Tiling], a: Arguments, part: Tile, group: Int32, first: Constexpr[int], end: Constexpr[int]
) -> None:
    row, offset = buffer.vector_place(t)
    column = part.first_column + offset
    words = _load_preact(t, a, part, first + row, column)
    for start in cutlass.range(first, min(end, part.rows), t.pass_rows, unroll=1):
        following = _load_preact(t, a, part, start + t.pass_rows + row, column)
        _write_vector(t, a, part, group, first, start + row, words)
        words = following
