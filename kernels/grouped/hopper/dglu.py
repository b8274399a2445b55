"""dGLU's epilogue: the product G meets the saved pre-activation, a row at a time."""

from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, cute, select_

from tuner.kernels.grouped.hopper import buffer, ptx
from tuner.kernels.grouped.hopper.activation import gates_and_ups, gradients, preact_vectors
from tuner.kernels.grouped.hopper.arguments import Arguments
from tuner.kernels.grouped.hopper.buffer import Vector
from tuner.kernels.grouped.hopper.ring import Tile
from tuner.kernels.grouped.hopper.tiling import Tiling


def load_preact(t: Tiling, a: Arguments, part: Tile, row: Int32, column: Int32) -> list[Int32]:
    """Eight words from a valid address, even for a thread beyond the tile, or a tile with no rows."""
    row = cutlass.min(part.first_row + cutlass.min(row, part.rows - 1), a.rows - 1)
    places = preact_vectors(t, a, cutlass.min(column, a.columns - 8))
    return [word for place in places for word in ptx.load("global", buffer.address(a.preact, row, place), 4)]


def _unpack(t: Tiling, words: Any) -> list[Float32]:
    return [value for word in words for value in ptx.unpack(t.half, word)]


def differentiate(
    t: Tiling, a: Arguments, product: Vector, prob: Any, words: Any, with_act: bool = True
) -> tuple[list[Vector], Float32]:
    """The two vectors of the gradient, and their share of `prob`'s. `words` are from `load_preact`."""
    prob, preact, (gates, ups) = 1.0 if prob is None else prob, _unpack(t, words), gates_and_ups(t)
    pairs = zip(preact[gates], preact[ups], strict=True)
    values, by_gates, by_ups = zip(*[gradients(t, a.constants, *pair) for pair in pairs], strict=True)
    results: list[Any] = [None] * 16
    for places, slopes in ((gates, by_gates), (ups, by_ups)):
        results[places] = [g * prob * slope for g, slope in zip(product.values, slopes, strict=True)]
    if t.act and with_act:
        buffer.store_vector(t, a.act, product._replace(values=[value * prob for value in values]))
    total = sum((g * value for g, value in zip(product.values, values, strict=True)), Float32(0))
    halves = zip(preact_vectors(t, a, product.column), (results[:8], results[8:]), strict=True)
    vectors = [product._replace(column=column, values=half) for column, half in halves]
    return vectors, Float32(select_(product.room > 0, total, Float32(0)))


def store_dprob(t: Tiling, a: Arguments, part: Tile, vector: Vector, share: Float32, lanes: int) -> None:
    """Each warpgroup of each tile has a row of partial sums to itself, so their total is deterministic."""
    total = cute.arch.warp_reduction_sum(share, threads_in_group=lanes)
    partial = part.first_column >> ((32 * t.strips).bit_length() - 1)
    room = Int32(select_((cute.arch.lane_idx() & (lanes - 1)) == 0, vector.room, 0))
    ptx.store("global", buffer.address(a.dprob, partial, vector.row), [total], room)


def _write_vector(
    t: Tiling, a: Arguments, part: Tile, group: Int32, first: int, row: Int32, words: Any
) -> None:
    offset = buffer.vector_place(t)[1]
    column = part.first_column + offset
    room = Int32(select_(column < a.columns, part.rows - row, 0))
    values = _unpack(t, ptx.load("shared", buffer.element(t, group, row - first, offset), 4))
    prob = ptx.load("shared", buffer.row_scale(t, group, row), 1, Float32) if t.prob else None
    product = Vector(part.first_row + row, column, room, values)
    vectors, share = differentiate(t, a, product, prob, words)
    for vector in vectors:
        buffer.store_vector(t, a.out, vector)
    if t.dprob:
        store_dprob(t, a, part, product, share, 4 * t.strips)


def fetch(t: Tiling, a: Arguments, part: Tile, first: Any) -> list[Int32]:
    """This thread's pre-activation for the pass over the buffer that starts at a row of the tile.

    Loading it one pass ahead is enough: a prefetch into L2, early or late, only slows the kernel.
    """
    row, offset = buffer.vector_place(t)
    return load_preact(t, a, part, first + row, part.first_column + offset)


@cute.jit
def write_rows(
    t: Constexpr[Tiling],
    a: Arguments,
    part: Tile,
    group: Int32,
    first: Constexpr[int],
    end: Constexpr[int],
    fetched: Any,
) -> Any:
    """`fetched` is the `fetch` from `first`. Returns that from `end`."""
    for start in cutlass.range(first, min(end, part.rows), t.pass_rows, unroll=1):
        following = fetch(t, a, part, start + t.pass_rows)
        _write_vector(t, a, part, group, first, start + buffer.vector_place(t)[0], fetched)
        fetched = following
    return fetched
