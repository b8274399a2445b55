"""The epilogue of swapped formats: it transposes the accumulators into rows through shared memory.

A warp holds 8 columns of each subtile. A lane has column lane / 4 of them, and of every 8 rows the two from
2 · (lane % 4).
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby, product
from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, cute, range_constexpr

from tuner.kernels.common.vectors import choose, loop, when
from tuner.kernels.grouped.hopper import dglu, epilogue, ptx, ring
from tuner.kernels.grouped.hopper.activation import preact_vectors
from tuner.kernels.grouped.hopper.arguments import Arguments, Tile
from tuner.kernels.grouped.hopper.epilogue import Inputs, Vector, address, read, rows_left, thread
from tuner.kernels.grouped.hopper.loaders import widening
from tuner.kernels.grouped.hopper.smem import ROW_SCALES
from tuner.kernels.grouped.hopper.traits import Traits


class Piece(NamedTuple):
    """What one instruction writes to the buffer: up to 32 rows of a subtile of an output."""

    start: int
    subtile: int
    output: int
    matrices: Sequence[Int32]


def warp_column(t: Traits, subtile: int) -> Int32:
    """Where this warp's 8 columns of a subtile start, among those of its warpgroup."""
    if t.paired and not t.split_gates:
        return 32 * subtile + 8 * (thread() >> 5)
    return 64 * (subtile // 2) + 16 * (thread() >> 5) + 8 * (subtile % 2)


def _lane_column(t: Traits, part: Tile, subtile: int) -> Int32:
    return part.first_column + warp_column(t, subtile) + (cute.arch.lane_idx() >> 2)


def _prob_address(t: Traits, wg: Int32, row: Int32) -> Int32:
    return ring.shared(ROW_SCALES + 4 * (t.tile.m * wg + row))


def _element(t: Traits, wg: Int32, row: Int32, column: Int32, output: int = 0) -> Int32:
    """A shared address in the buffer, whose outputs are the result, and maybe the gates and the ups."""
    return (
        epilogue.buffer(t, wg, row * t.smem.buffer_pitch, 2 * column)
        + output * t.smem.buffer_rows * t.smem.buffer_pitch
    )


def _vector_place(t: Traits) -> tuple[Int32, Int32, int]:
    """The row and the column of this thread's 16 bytes in a pass over the buffer, and the rows of a pass."""
    vectors = t.part_columns // 8
    return thread() >> (vectors.bit_length() - 1), 8 * (thread() & (vectors - 1)), 128 // vectors


def load_inputs(t: Traits, a: Arguments, part: Tile) -> Inputs:
    subtiles = range(t.subtiles if t.epilogue.bias else 0)
    columns = (cutlass.min(_lane_column(t, part, subtile), a.columns - 1) for subtile in subtiles)
    rows = (part.first_row + row + thread() for row in range(0, t.tile.m if t.epilogue.prob else 0, 128))
    alpha = read(t, a.alpha, part.expert) if t.epilogue.alpha else None
    if t.format.weights:
        alpha = widening.gain(t.format) * (1.0 if alpha is None else alpha)
    bias = [epilogue.read_bias(t, a, part, column) for column in columns]
    return Inputs(alpha, bias, [read(t, a.prob, cutlass.min(row, a.rows - 1)) for row in rows])


def _sums(t: Traits, accumulators: cute.Tensor, subtile: int, first: int, row: int) -> list[Float32]:
    """This lane's product for its `row` of the eight from `first`: if paired, the gate's and the up's."""
    place = first // 2 + row
    if not t.paired:
        return [accumulators[place + 2 * (subtile % 2), subtile // 2]]
    if t.split_gates:
        return [accumulators[place + 2 * (subtile % 2), subtile // 2 * 2 + half] for half in (0, 1)]
    low, high = accumulators[place, subtile], accumulators[place + 2, subtile]
    if t.w_major == "k":
        return [low, high]
    # Gates and ups alternate down the 16 weight rows of a warp. Lanes below 16 need the two rows that `low`
    # holds in a pair of lanes, and the others need `high`; each lane offers one of them to each shuffle.
    lane = cute.arch.lane_idx()
    is_gate, upper = (lane & 4) == 0, lane >= 16
    source = ((lane & 12) << 1) + (lane & 3) + 4 * Int32(upper)
    one = cute.arch.shuffle_sync(choose(is_gate, low, high), source)
    other = cute.arch.shuffle_sync(choose(is_gate, high, low), source ^ 4)
    return [choose(upper, other, one), choose(upper, one, other)]


def finish(
    t: Traits, a: Arguments, accumulators: cute.Tensor, inputs: Inputs, wg: Int32, rows: range
) -> Iterator[Piece]:
    """The results of these rows of the tile."""
    for start in rows[::32]:
        probs = dict.fromkeys(range(start, min(start + 32, rows.stop), 8), (None, None))
        if t.epilogue.prob and t.kind != "dglu":
            place = _prob_address(t, wg, 2 * (cute.arch.lane_idx() & 3))
            probs = {first: ptx.load("shared", place + 4 * first, 2, Float32) for first in probs}
        for subtile in range(t.subtiles):
            bias, words = inputs.bias[subtile] if t.epilogue.bias else None, []  # words: (8 rows, output)
            for first, prob in probs.items():
                sums = [_sums(t, accumulators, subtile, first, row) for row in (0, 1)]
                pair = [epilogue.finish(t, a, sums[row], inputs.alpha, bias, prob[row]) for row in (0, 1)]
                words.append([ptx.pack(t.epilogue.half, *values) for values in zip(*pair, strict=True)])
            for output, matrices in enumerate(zip(*words, strict=True)):
                yield Piece(start, subtile, output, matrices)


def _fill(t: Traits, wg: Int32, pieces: Iterable[Piece]) -> None:
    for start, subtile, output, matrices in pieces:
        row = (cute.arch.lane_idx() & (8 * len(matrices) - 1)) + start % t.smem.buffer_rows
        ptx.store_transposed(_element(t, wg, row, warp_column(t, subtile), output), matrices)


def _drain(t: Traits, a: Arguments, part: Tile, wg: Int32, rows: range) -> None:
    """Copy the buffer to global memory, leaving out what is beyond the group or the last column."""
    row, offset, step = _vector_place(t)
    column = part.first_column + offset
    left, targets = rows_left(a, part, row, column), [(a.out, column)]
    if t.epilogue.preact:
        targets += [(a.preact, place) for place in preact_vectors(t, a, column)]
    inside = row & (t.tile.m - 1) if step > t.tile.m else row
    sources = [_element(t, wg, inside, offset, output) for output in range(len(targets))]
    skips = range(0, len(rows) * t.smem.buffer_pitch, step * t.smem.buffer_pitch)
    loaded = [[ptx.load("shared", source + skip, 4) for source in sources] for skip in skips]
    for start, vectors in zip(rows[::step], loaded, strict=True):
        if t.epilogue.preact and t.layout == "interleaved":
            pairs = zip(vectors[1], vectors[2], strict=True)
            mixed = [Int32(cute.arch.prmt(*pair, pick)) for pair in pairs for pick in (0x5410, 0x7632)]
            vectors[1:] = mixed[:4], mixed[4:]
        for (matrix, place), vector in zip(targets, vectors, strict=True):
            target = address(matrix, part.first_row + row, place) + 2 * start * matrix.stride[0]
            ptx.store("global", target, vector, left - start)


def _passes(t: Traits) -> range:
    return range(0, t.smem.buffer_rows, _vector_place(t)[2])


def _fetch_preact(t: Traits, a: Arguments, part: Tile, first: Any) -> list[list[Int32]]:
    """For each pass over a buffer whose rows start at `first`."""
    row, offset, _ = _vector_place(t)
    return [
        dglu.load_preact(t, a, part, first + skip + row, part.first_column + offset) for skip in _passes(t)
    ]


def _drain_gradient(t: Traits, a: Arguments, part: Tile, wg: Int32, first: Int32, preact: Any) -> Any:
    """The way out of the buffer for dGLU. It returns the `preact` of the buffer's next rows.

    Shared memory answers slowly while WGMMAs run, so all passes read it together, and later shuffle together.
    """
    own, offset, step = _vector_place(t)
    column, rows = part.first_column + offset, [own + skip for skip in _passes(t)]
    words = [ptx.load("shared", _element(t, wg, row, offset), 4) for row in rows]
    probs = [
        ptx.load("shared", _prob_address(t, wg, first + row), 1, Float32) if t.epilogue.prob else None
        for row in rows
    ]
    following, shares = _fetch_preact(t, a, part, first + t.smem.buffer_rows), []
    epilogue.sync_buffer(wg)  # The buffer and `prob` are free again.
    for row, rounded, prob, saved in zip(rows, words, probs, preact, strict=True):
        left, values = rows_left(a, part, first + row, column), ptx.unpack(t.epilogue.half, rounded)
        sums = Vector(part.first_row + first + row, column, left, values)
        vectors, share = dglu.differentiate(t, a, sums, prob, saved)
        for vector in vectors:
            epilogue.store_vector(t, a.out, vector)
        shares.append((sums, share))
    for sums, share in shares if t.epilogue.dprob else ():
        dglu.store_dprob(t, a, part, sums, share, 128 // step)
    return following


def _share_prob(t: Traits, inputs: Inputs, wg: Int32) -> None:
    for i, prob in enumerate(inputs.prob):
        row = 128 * i + thread()
        ptx.store("shared", _prob_address(t, wg, row), [prob], t.tile.m - row)


def _store_gradient(t: Traits, a: Arguments, sums: Any, part: Tile, inputs: Inputs, wg: Int32) -> None:
    """Rounding the whole tile first frees the registers in which a buffer's `preact` is loaded ahead."""
    pieces = list(finish(t, a, sums, inputs, wg, range(t.tile.m)))
    _share_prob(t, inputs, wg)
    cute.arch.sync_warp()  # It keeps the compiler from starting these loads before their registers are free.
    preact = _fetch_preact(t, a, part, 0)

    def pass_through(turn: Int32, preact: Any) -> Any:
        for number, own in groupby(pieces, lambda piece: piece.start // t.smem.buffer_rows):
            when(turn == number, partial(_fill, t, wg, list(own)))
        epilogue.sync_buffer(wg)
        return _drain_gradient(t, a, part, wg, turn * t.smem.buffer_rows, preact)

    loop((part.rows + t.smem.buffer_rows - 1) >> (t.smem.buffer_rows.bit_length() - 1), pass_through, preact)
    for i in range(cute.size(sums)):  # Or the compiler would keep their values for the next tile's WGMMAs.
        sums[i] = ptx.undefined()


@cute.jit
def _store_result(
    t: Constexpr[Traits], a: Arguments, sums: Any, part: Tile, inputs: Inputs, wg: Int32
) -> None:
    _share_prob(t, inputs, wg)
    # Rows past the tile's end are skipped in runs this long: shorter ones would leave the pipelines idle.
    run = max(32, 64 // t.subtiles)
    for first in range_constexpr(0, t.tile.m, t.smem.buffer_rows):
        end = min(first + t.smem.buffer_rows, t.tile.m)
        if first < part.rows:
            epilogue.sync_buffer(wg)  # `prob` is in place, and every warp has finished reading the buffer.
            for start in range_constexpr(first, end, run):
                if start < part.rows:
                    _fill(t, wg, finish(t, a, sums, inputs, wg, range(start, min(start + run, end))))
            epilogue.sync_buffer(wg)
            _drain(t, a, part, wg, range(first, end))


def store(t: Traits, a: Arguments, sums: Any, part: Tile, inputs: Inputs, wg: Int32) -> None:
    (_store_gradient if t.kind == "dglu" else _store_result)(t, a, sums, part, inputs, wg)


def store_partial(t: Traits, a: Arguments, accumulators: cute.Tensor, part: Tile) -> None:
    """Where K is split, write float32 sums as they lie: eight lanes fill a 32-byte sector."""
    lane_row = 2 * (cute.arch.lane_idx() & 3)
    for subtile in range(t.subtiles):
        column = _lane_column(t, part, subtile)
        left, start = rows_left(a, part, lane_row, column), address(a.out, part.first_row + lane_row, column)
        for first, row in product(range(0, t.tile.m, 8), (0, 1)):
            target = start + 4 * (first + row) * a.out.stride[0]
            ptx.store("global", target, _sums(t, accumulators, subtile, first, row), left - first - row)
