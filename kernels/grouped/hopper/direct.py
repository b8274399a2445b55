"""The epilogue of FP8, which works on float32 sums that lie along rows.

A thread owns two rows of every 64, which `i` counts. Of each it has 8 columns in every subtile. A swapped
tile is first transposed, which gives a thread one row. All tiles then compute the same bits.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, cute

from tuner.kernels.common.vectors import when
from tuner.kernels.grouped.hopper import dglu, direct_boxes, epilogue, ptx, quantise
from tuner.kernels.grouped.hopper.activation import gates_and_ups, preact_vectors
from tuner.kernels.grouped.hopper.arguments import Arguments, Tile
from tuner.kernels.grouped.hopper.epilogue import Inputs, Vector, read
from tuner.kernels.grouped.hopper.parts import BOX
from tuner.kernels.grouped.hopper.smem import SUMS_PITCH
from tuner.kernels.grouped.hopper.traits import Traits


def _own_rows(t: Traits) -> range:
    return range(1 if t.format.swapped else t.tile.m // 32)


def own_row(t: Traits, i: int) -> Int32:
    if t.format.swapped:
        return epilogue.thread() >> 2
    return BOX * (i // 2) + 8 * (i % 2) + 16 * (epilogue.thread() >> 5) + (cute.arch.lane_idx() >> 2)


def _column(part: Tile, subtile: int) -> Int32:
    return part.first_column + 32 * subtile + 8 * (cute.arch.lane_idx() & 3)


def load_inputs(t: Traits, a: Arguments, part: Tile) -> Inputs:
    """No register is free to hold the bias through the main loop."""
    rows = [cutlass.min(part.first_row + own_row(t, i), a.rows - 1) for i in _own_rows(t)]
    alpha = read(t, a.alpha, part.expert) if t.epilogue.alpha else None
    return Inputs(alpha, None, [read(t, a.prob, row) if t.epilogue.prob else None for row in rows])


class _Results(NamedTuple):
    """Makes the vectors of a tile's output from its sums."""

    t: Traits
    a: Arguments
    sums: list[list[Float32]]  # for each i
    part: Tile
    inputs: Inputs

    def make(self, places: Sequence[tuple[int, int]], extras: bool) -> list[list[Vector]]:
        """For each (i, subtile), one vector or dGLU's two. With `extras`, it stores the further outputs."""
        t, a, part = self.t, self.a, self.part
        if t.kind != "dglu":
            return [self._forward(i, subtile, extras) for i, subtile in places]
        loaded = [
            dglu.load_preact(t, a, part, own_row(t, i), _column(part, subtile)) for i, subtile in places
        ]
        made, total = [], Float32(0)
        for (i, subtile), words in zip(places, loaded, strict=True):
            sums = self._sums(i, subtile)
            sums = [value * self.inputs.alpha for value in sums] if t.epilogue.alpha else sums
            vector = self._vector(i, subtile, sums)
            vectors, share = dglu.differentiate(t, a, vector, self.inputs.prob[i], words, extras)
            made.append(vectors)
            total += share
        if t.epilogue.dprob and extras:
            dglu.store_dprob(t, a, part, made[0][0], total, 4)
        return made

    def _sums(self, i: int, subtile: int) -> list[Float32]:
        count = len(self.sums[i]) // self.t.subtiles
        return self.sums[i][count * subtile : count * (subtile + 1)]

    def _vector(self, i: int, subtile: int, values: Any) -> Vector:
        column, row = _column(self.part, subtile), own_row(self.t, i)
        left = epilogue.rows_left(self.a, self.part, row, column)
        return Vector(self.part.first_row + row, column, left, values)

    def _forward(self, i: int, subtile: int, extras: bool) -> list[Vector]:
        t, a, sums = self.t, self.a, self._sums(i, subtile)
        halves = gates_and_ups(t) if t.kind == "glu" else (slice(8),)
        columns = zip(*(sums[places] for places in halves), strict=True)
        pairs = zip(columns, self.inputs.bias[subtile] if t.epilogue.bias else [None] * 8, strict=True)
        alpha, prob = self.inputs.alpha, self.inputs.prob[i]
        done = [epilogue.finish(t, a, column, alpha, bias, prob) for column, bias in pairs]
        result = self._vector(i, subtile, [outputs[0] for outputs in done])
        if t.epilogue.preact and extras:
            for half, places in enumerate(halves):
                sums[places] = [outputs[1 + half] for outputs in done]
            for half, place in enumerate(preact_vectors(t, a, result.column)):
                epilogue.store_vector(t, a.preact, result._replace(column=place, values=sums[8 * half :][:8]))
        return [result]


def _blocks(t: Traits, made: list[list[Vector]]) -> list[list[Vector]]:
    """A row's vectors, grouped by the 128 columns of the output that they lie in."""
    if t.kind == "dglu" and t.layout == "halves":
        return [list(half) for half in zip(*made, strict=True)]
    vectors = [vector for subtile in made for vector in subtile]
    return [vectors[first : first + 4] for first in range(0, len(vectors), 4)]


def _store_rows(results: _Results, wg: Int32, rows: range) -> None:
    t, a, part, maxima, blocks = results.t, results.a, results.part, [], []
    for i in rows:
        for block in _blocks(t, results.make([(i, subtile) for subtile in range(t.subtiles)], extras=True)):
            maxima.append(quantise.largest(block))
            if t.epilogue.quantised:
                quantise.store_along_row(t, a, part, block, maxima[-1], wg, own_row(t, i))
            elif t.stores_boxes:
                blocks.append(block)
            else:
                for vector in block:
                    epilogue.store_vector(t, a.out, vector)
    if t.stores_boxes:
        direct_boxes.store(t, a, part, blocks, wg, 32 * rows[0])
    if t.epilogue.amax:
        quantise.raise_amax(a, part, maxima)


def _transposed(t: Traits, accumulators: cute.Tensor, wg: Int32) -> list[Float32]:
    """The sums of this thread's row, in the order in which a tile that is not swapped holds them."""
    lane, start = cute.arch.lane_idx(), epilogue.buffer(t, wg, t.smem.maxima_bytes)
    target = start + 2 * (lane & 3) * SUMS_PITCH + 4 * (16 * (epilogue.thread() >> 5) + (lane >> 2))
    epilogue.sync_buffer(wg)  # Every warp has read the previous tile's.
    for place in range(t.tile.m // 2):
        row, weight_row = 8 * (place // 4) + place % 2, 8 * (place // 2 % 2)
        ptx.store("shared", target + row * SUMS_PITCH + 4 * weight_row, [accumulators[place]])
    epilogue.sync_buffer(wg)
    source = start + (own_row(t, 0) & (t.tile.m - 1)) * SUMS_PITCH + 8 * (lane & 3)
    pairs = (ptx.load("shared", source + 32 * pair, 2, Float32) for pair in range(8))
    return [value for pair in pairs for value in pair]


def _row_sums(t: Traits, accumulators: cute.Tensor, wg: Int32) -> list[list[Float32]]:
    if t.format.swapped:
        return [_transposed(t, accumulators, wg)]
    firsts = (64 * (i // 2) + 2 * (i % 2) for i in _own_rows(t))
    return [[accumulators[first + column // 2 * 4 + column % 2] for column in range(32)] for first in firsts]


def store(t: Traits, a: Arguments, accumulators: cute.Tensor, part: Tile, inputs: Inputs, wg: Int32) -> None:
    subtiles = range(t.subtiles if t.epilogue.bias else 0)
    firsts = (cutlass.min(_column(part, subtile), a.columns - 8) for subtile in subtiles)
    bias = [[epilogue.read_bias(t, a, part, first + offset) for offset in range(8)] for first in firsts]
    sums, rows = _row_sums(t, accumulators, wg), _own_rows(t)
    results = _Results(t, a, sums, part, inputs._replace(bias=bias))
    for first in rows[::2]:
        when(32 * first < part.rows, partial(_store_rows, results, wg, rows[first : first + 2]))
    for subtile in range(t.subtiles if t.epilogue.columnwise else 0):
        made = results.make([(i, subtile) for i in rows], extras=False)
        for half, vectors in enumerate(zip(*made, strict=True)):
            quantise.store_down_columns(t, a, part, vectors, wg, len(made[0]) * subtile + half)
