"""The one CuTe DSL kernel behind the norms and softmax: read a row into registers, summarise it, write it."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint32, cute
from cutlass.cute import TensorSSA

from tuner.kernels.common import vectors
from tuner.kernels.common.fp8 import to_fp8
from tuner.kernels.common.pdl import follow_previous_kernel
from tuner.kernels.common.vectors import TYPES, Words, choose, loop, when
from tuner.kernels.rows.gpu import access
from tuner.kernels.rows.gpu.access import DIVISOR_NUMBERS, Reader
from tuner.kernels.rows.gpu.exchange import Exchange, across
from tuner.kernels.rows.gpu.program import Program
from tuner.kernels.rows.gpu.statistics import STATISTICS, Operation, Scaler, Summary

Held = Callable[[int], list[TensorSSA]]
"""From one of a thread's rows to its vectors, as float32."""


class Thread:
    """One thread's work. Its rows share their columns, so they share the weights too."""

    def __init__(
        self, program: Program, capability: int, addresses: Sequence[Int64], geometry: Sequence[Int64]
    ) -> None:
        self.program, self.capability, self.statistic = program, capability, STATISTICS[program.statistic]
        thread, block = Uint32(cute.arch.thread_idx()[0]), Uint32(cute.arch.block_idx()[0])
        rank = Int32(block % program.cluster)
        self.exchange = Exchange(program, self.statistic, Int32(thread), rank)
        out, x, residual, weight, bias = addresses
        row_count, *numbers, cols = geometry
        rows, heads, strides = Uint32(row_count), numbers[:DIVISOR_NUMBERS], numbers[DIVISOR_NUMBERS:]
        self.cols = program.max_cols if program.min_cols == program.max_cols else Int32(cols)

        slot = Int32(block // program.cluster * program.thr_m + thread // program.thr_n)
        first = (slot & -program.period) * program.val_m + (slot & program.period - 1)
        wanted = [Uint32(first + index * program.period) for index in range(program.val_m)]
        self.live = [row < rows for row in wanted]
        # A row past the end reads a real one and stores nothing, so loads need no predicate.
        spare = choose(self.live[0], wanted[0], rows - 1)
        real = [spare, *(choose(row < rows, row, spare) for row in wanted[1:])]
        places = [(0, row) if program.alignment == "peeled" else access.divide(row, heads) for row in real]
        self.outs, xs, self.residuals = (
            [base + Int64(outer) * outer_stride + Int64(inner) * inner_stride for outer, inner in places]
            for base, outer_stride, inner_stride in zip(
                (out, x, residual), strides[::2], strides[1::2], strict=True
            )
        )
        # How many values the output's row starts past the boundary to which vectors are peeled.
        phase = Int32(self.outs[0] >> (TYPES[program.out_dtype].width // 16) & program.peel - 1)
        self.col = (rank * program.thr_n + Int32(thread % program.thr_n)) * program.vec - phase

        def reader(row: Int64, dtype: str, alignment: str) -> Reader:
            return Reader(row, TYPES[dtype], self.cols, self.col, program.vec, alignment)

        inputs = [
            (reader(starts[0], program.dtype, program.alignment), starts)
            for starts in ((xs, self.residuals) if program.add else (xs,))
        ]
        self.sources = [
            [source.beside(starts[row]) for source, starts in inputs] for row in range(program.val_m)
        ]
        self.affine = [
            reader(start, program.weight_dtype, "aligned" if program.alignment == "aligned" else "skewed")
            for start in (weight, bias)[: program.weights]
        ]
        # These are zeros that the compiler cannot see through: one for `hold`, and one for each pass.
        self.zeros = [Int32(row_count >> bit) for bit in range(32, 37)]

    def run(self, eps: Float32, scale_at: Int64, scale: Float32) -> None:
        program, statistic = self.program, self.statistic
        width, quant = program.val_n * program.stride, program.quant

        def scalers(summaries: Any, gain: Any) -> list[Scaler]:
            pairs = zip(summaries, self.exchange.merge(summaries), strict=True)
            return [statistic.scaler(own, whole, self.cols, eps, gain) for own, whole in pairs]

        def read_gain() -> Float32:
            return _gain(scale_at, scale) if quant else Float32(1)

        if program.chunks == 1:
            fetched, weights, gain = self.fetch(0), self.first_weights(0), read_gain()
            # The assembler would put off these loads until the input has landed, and so wait twice.
            early = [words[at] for parts in weights for words in parts for at in range(0, len(words), 4)]
            held = self.hold(0, fetched, after=[*early, gain.bitcast(Int32)] if quant else early)
            self.write_sums(0, held)  # These stores run while the threads exchange their summaries.
            self.write(0, held, scalers(self.summarise(0, held), gain), weights)
            return

        def gather(chunk: Int32, summaries: list[Summary]) -> list[Summary]:
            start = chunk * width
            fresh = self.summarise(start, self.hold(start, self.fetch(start)))
            return [statistic.merge(pair, partial(across, 1)) for pair in zip(summaries, fresh, strict=True)]

        def emit(turn: Int32, nothing: Int32) -> Int32:
            # It goes backwards, as the last chunks are the likeliest to be in L2 still.
            start = (program.chunks - 1 - turn) * width
            fetched, weights = self.fetch(start), self.first_weights(start)
            held = self.hold(start, fetched)
            self.write_sums(start, held)
            self.write(start, held, finishers, weights)
            return nothing

        empty = [tuple(map(Float32, statistic.empty)) for _ in range(program.val_m)]
        finishers = scalers(loop(program.chunks, gather, empty), read_gain())
        loop(program.chunks, emit, Int32(0))

    def fetch(self, start: Any) -> list[Any]:
        """Start every load of a chunk: words by row, vector and source."""
        return [
            [[self._fetch(source, start, index) for source in sources] for index in range(self.program.val_n)]
            for sources in self.sources
        ]

    def first_weights(self, start: Any) -> list[list[Words]]:
        return [
            self.weights(start, index) for index in range(min(self.program.weights_ahead, self.program.val_n))
        ]

    def weights(self, start: Any, index: int) -> list[Words]:
        return [self._fetch(reader, start, index) for reader in self.affine]

    def _fetch(self, reader: Reader, start: Any, index: int) -> Words:
        return reader.fetch(start + index * self.program.stride, self.program.at_edge(index))

    def _mask(self, start: Any, index: int) -> Words:
        """Which values of a vector lie in the row."""
        program = self.program
        col, step = self.col + start + index * program.stride, program.alignment != "aligned"
        cols = self.cols if isinstance(self.cols, int) else Uint32(self.cols)
        return self.sources[0][0].mask([Uint32(col + step * at) < cols for at in range(program.vec)])

    def hold(self, start: Any, fetched: list[Any], after: Sequence[Int32] = ()) -> Held:
        """The fetched rows, padded at their edges. To the compiler, they seem to depend on `after`."""
        padding = self.sources[0][0].filled(self.statistic.padding)
        edges = {
            index: self._mask(start, index)
            for index in range(self.program.val_n)
            if self.program.at_edge(index)
        }

        def clean(source: Reader, words: Words, index: int) -> Words:
            words = source.align(words)
            if index not in edges:
                return words
            return [word & keep | padding & ~keep for word, keep in zip(words, edges[index], strict=True)]

        packed = [
            [
                [clean(source, words, index) for source, words in zip(sources, parts, strict=True)]
                for index, parts in enumerate(row)
            ]
            for sources, row in zip(self.sources, fetched, strict=True)
        ]
        widen = self.sources[0][0].widen
        gate = reduce(Int32.__and__, after, self.zeros[0]) if after else 0
        if not self.program.stays_packed:
            wide = [
                [reduce(TensorSSA.__add__, (widen(words, gate) for words in parts)) for parts in row]
                for row in packed
            ]
            return wide.__getitem__

        passes = [iter(self.zeros[1:]) for _ in packed]

        def widen_anew(row: int) -> list[TensorSSA]:
            # Left alone, the compiler widens once and keeps twice the registers. A zero that it cannot see
            # through makes each pass start from the packed words, so more rows are in flight on an SM.
            zero = next(passes[row]) | gate
            return [widen(words, zero) for (words,) in packed[row]]

        return widen_anew

    def summarise(self, start: Any, held: Held) -> list[Summary]:
        """This thread's part of the statistic of each of its rows."""
        program, source = self.program, self.sources[0][0]
        insides = [
            source.widen([source.filled(1.0) & keep for keep in self._mask(start, index)])
            if program.at_edge(index)
            else cute.full(program.vec, 1.0, Float32)
            for index in range(program.val_n)
        ]

        def fold(row: int, operation: Operation, term: Callable[..., TensorSSA]) -> Float32:
            numbers = [number for terms in map(term, held(row), insides) for number in vectors.items(terms)]
            return reduce(operation.pair, numbers, Float32(operation.neutral))

        return [self.statistic.of(partial(fold, row)) for row in range(program.val_m)]

    def write_sums(self, start: Any, held: Held) -> None:
        """The new residual. No other thread uses these values of the old one, so this need not wait."""
        for row in range(self.program.val_m if self.program.add else 0):
            for index, values in enumerate(held(row)):
                words = vectors.pack(values, TYPES[self.program.dtype])
                self._store(self.residuals[row], row, start, index, words)

    def write(self, start: Any, held: Held, scalers: list[Scaler], weights: list[list[Words]]) -> None:
        program = self.program
        rows = [held(row) for row in range(program.val_m)]
        for index in range(program.val_n):
            if index + program.weights_ahead < program.val_n:
                weights.append(self.weights(start, index + program.weights_ahead))
            affine = [reader.values(words) for reader, words in zip(self.affine, weights[index], strict=True)]
            if program.gemma:
                affine[0] += 1.0
            for row, scaler in enumerate(scalers):
                result = scaler(rows[row][index])
                if affine:
                    result = result * affine[0] + affine[1] if affine[1:] else result * affine[0]
                if program.quant:
                    words = to_fp8(result, program.out_dtype, self.capability >= 89)
                else:
                    words = vectors.pack(result, TYPES[program.dtype])
                self._store(self.outs[row], row, start, index, words)

    def _store(self, base: Int64, row: int, start: Any, index: int, words: Words) -> None:
        program, size = self.program, 4 * len(words) // self.program.vec
        step = start + index * program.stride
        address, live = base + self.col * size + step * size, self.live[row]
        if not program.at_edge(index):
            vectors.store(address, words, 4 * len(words), live)
        elif program.alignment == "aligned":
            vectors.store(address, words, 4 * len(words), live & (self.col + step < self.cols))
        else:
            # Where every warp meets a row's end, a branch skips nothing and stops rows from sharing work.
            branch = program.thr_n > 32 or program.val_m < 4
            col, narrow = self.col + step, program.min_cols < program.vec
            access.store_inside(
                address, words, size, program.vec, col, self.cols, live=live, narrow=narrow, branch=branch
            )


def _gain(scale_at: Int64, scale: Float32) -> Float32:
    """One over the FP8 scale, which is in memory unless its address is zero."""
    cell = cute.make_rmem_tensor(1, Float32)
    cell.fill(scale)
    when(scale_at != 0, lambda: cell.store(vectors.load(scale_at, Float32, 1)))
    return cute.arch.rcp_approx(cell[0])


def build(capability: int, **params: Any) -> tuple[Any, tuple[Any, ...]]:
    """The geometry is that of `geometry.reduction_geometry`."""
    program, has_pdl = Program(**params), capability >= 90

    def work(addresses: Any, scale_at: Int64, scale: Float32, eps: Float32, pdl: Any, geometry: Any) -> None:
        thread = Thread(program, capability, addresses, geometry)
        if has_pdl:
            follow_previous_kernel(pdl)
        thread.run(eps, scale_at, scale)

    @cute.kernel
    def row_reduction(
        addresses: Any, scale_at: Int64, scale: Float32, eps: Float32, pdl: cutlass.Boolean, geometry: Any
    ) -> None:
        work(addresses, scale_at, scale, eps, pdl, geometry)

    @cute.jit
    def launch(
        anchor: cute.Tensor,
        out: Int64,
        x: Int64,
        residual: Int64,
        weight: Int64,
        bias: Int64,
        scale_at: Int64,
        scale: Float32,
        eps: Float32,
        pdl: cutlass.Boolean,
        geometry: cute.Shape,
        stream: CUstream,
    ) -> None:
        row_reduction((out, x, residual, weight, bias), scale_at, scale, eps, pdl, geometry).launch(
            grid=[Int32(program.blocks(geometry[0])), 1, 1],
            block=[program.threads, 1, 1],
            cluster=[program.cluster, 1, 1] if cutlass.const_expr(program.cluster > 1) else None,
            stream=stream,
            use_pdl=pdl if cutlass.const_expr(has_pdl) else False,
        )

    addresses, scale, eps, pdl = access.fake_numbers(6), Float32(0), Float32(0), cutlass.Boolean(False)
    return launch, access.fake_arguments(
        *addresses, scale, eps, pdl, access.fake_numbers(8 + DIVISOR_NUMBERS)
    )
