"""The CuTe DSL kernels with no reduction: `elementwise` and `rope`. Both see their output as a flat list."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int64, Uint32, Uint64, cute
from cutlass.cute import TensorSSA

from tuner.kernels.common import vectors
from tuner.kernels.common.vectors import TYPES, choose, items, load, pack, vector
from tuner.kernels.rows import expression
from tuner.kernels.rows.gpu import access
from tuner.kernels.rows.gpu.access import DIVISOR_NUMBERS, Reader, divide
from tuner.kernels.rows.gpu.program import ceil_div

Numbers = Sequence[Int64]
Task = Callable[[Int64, Numbers, Numbers], Callable[[], None]]
"""Given an index, the addresses and the geometry, it starts its loads, and returns what is left to do."""


def _program(
    task: Task, tasks: Callable[[Int64], Int64], thr_n: int, val_n: int, addresses: int, numbers: int
) -> tuple[Any, tuple[Any, ...]]:
    """A kernel that runs `val_n` tasks in each thread. `tasks` counts them from the first size."""

    def work(addresses: Numbers, geometry: Numbers) -> None:
        block, thread = Uint32(cute.arch.block_idx()[0]), Uint32(cute.arch.thread_idx()[0])
        first = Int64(block) * (thr_n * val_n) + Int64(thread)
        for finish in [task(first + turn * thr_n, addresses, geometry) for turn in range(val_n)]:
            finish()

    @cute.kernel
    def pointwise(addresses: Any, geometry: Any) -> None:
        work(addresses, geometry)

    @cute.jit
    def launch(anchor: cute.Tensor, addresses: cute.Shape, geometry: cute.Shape, stream: CUstream) -> None:
        blocks = cutlass.Int32(ceil_div(tasks(geometry[0]), thr_n * val_n))
        pointwise(addresses, geometry).launch(grid=[blocks, 1, 1], block=[thr_n, 1, 1], stream=stream)

    return launch, access.fake_arguments(access.fake_numbers(addresses), access.fake_numbers(numbers))


def _as_number(compare: Callable[..., Any], a: TensorSSA, b: TensorSSA) -> TensorSSA:
    return cute.where(compare(a, b), cute.full_like(a, 1.0), cute.full_like(a, 0.0))


_FUNCTIONS: dict[str, Callable[..., TensorSSA]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    **{name: partial(_as_number, getattr(operator, name)) for name in expression.COMPARISONS},
    **{name: getattr(cute.math, name) for name in (*expression.MATH, "pow")},
    "div": operator.truediv,
    "positive": lambda a: a,
    "maximum": partial(cute.math.max, propagate_nan=True),
    "minimum": partial(cute.math.min, propagate_nan=True),
    "where": lambda test, a, b: cute.where(test > 0.0, a, b),
}


def build_elementwise(
    fn: str, dtype: str, inputs: str, dims: int, thr_n: int, val_n: int, vec: int
) -> tuple[Any, tuple[Any, ...]]:
    """The geometry is: elements, a divisor for each dimension but the first, each input's strides."""
    operands, size = expression.operands(inputs), TYPES[dtype].width // 8

    def task(index: Int64, addresses: Numbers, geometry: Numbers) -> Callable[[], None]:
        (out, *bases), numbers = addresses, iter(geometry)
        elements = next(numbers)
        divisors = [list(islice(numbers, DIVISOR_NUMBERS)) for _ in range(dims - 1)]
        start = cutlass.min(index * vec, elements - 1 & -vec)

        def place(element: Int64) -> list[Int64]:
            coordinates: list[Int64] = []
            for divisor in reversed(divisors):
                element, coordinate = divide(element, divisor)
                coordinates.insert(0, coordinate)
            return [element, *coordinates]

        def fetch(base: Int64, kind: Any, how: str) -> Callable[[], TensorSSA]:
            strides = list(islice(numbers, dims))

            def address(element: Int64) -> Int64:
                return sum(map(operator.mul, place(element), strides), base)

            if how in ("dense", "offset"):
                reader = Reader(base, kind, elements, start, vec, "aligned" if how == "dense" else "skewed")
                return partial(reader.values, reader.fetch(0, edge=True))
            if how == "sliced":
                values = load(address(start), kind, vec)
                return lambda: values
            if how == "strided":
                # The vector lies in two runs of the last dimension at most: walk in from both its ends.
                reach = cutlass.min(elements - start, vec) - 1
                left = divisors[-1][0] - place(start)[-1] if divisors else elements
                head, tail = address(start), address(start + reach) - reach * strides[-1]
                steps = [cutlass.min(reach, value) for value in range(vec)]
                spots = [choose(step < left, head, tail) + step * strides[-1] for step in steps]
            else:
                spots = [address(cutlass.min(start + value, elements - 1)) for value in range(vec)]
            return partial(vector, [load(spot, kind, 1)[0] for spot in spots])

        fetched = [fetch(base, TYPES[kind], how) for base, (kind, how) in zip(bases, operands, strict=True)]

        def finish() -> None:
            result = expression.evaluate(
                fn, [read() for read in fetched], _FUNCTIONS, lambda value: cute.full(vec, value, Float32)
            )
            words, col = pack(result, TYPES[dtype]), index * vec
            access.store_inside(out + col * size, words, size, vec, col, elements)

        return finish

    count = 1 + DIVISOR_NUMBERS * (dims - 1) + dims * len(operands)
    return _program(
        task, partial(ceil_div, step=vec), thr_n, val_n, addresses=1 + len(operands), numbers=count
    )


def build_rope(
    cols: int, rotated: int, interleaved: bool, dtype: str, table_dtype: str, thr_n: int, val_n: int, vec: int
) -> tuple[Any, tuple[Any, ...]]:
    """A task is two vectors of one row. The geometry is that of `geometry.rope_geometry`."""
    kind, table, half = TYPES[dtype], TYPES[table_dtype], rotated // 2
    size, per_row = kind.width // 8, ceil_div(cols, 2 * vec)
    # Otherwise each value's partner has the same place in the task's other vector.
    pairs_within = interleaved and vec > 1

    def task(index: Int64, addresses: Numbers, geometry: Numbers) -> Callable[[], None]:
        out, x, *tables = addresses
        rows, *heads, token_stride, head_stride, cos_stride, sin_stride = geometry
        safe = Uint64(cutlass.min(index, rows * per_row - 1))
        row, spot = Int64(safe // per_row), cutlass.Int32(safe % per_row) * vec
        token, head = divide(row, heads)
        is_rotated = spot < half
        at = [2 * spot, 2 * spot + vec]
        if pairs_within or not interleaved:
            at = [choose(is_rotated, spot, at[0]), choose(is_rotated, spot + half, at[1])]
        source = x + token * token_stride + head * head_stride
        values = [load(source + cutlass.min(col, cols - vec) * size, kind, vec) for col in at]

        def angles(col: Any, count: int) -> list[TensorSSA]:
            offset = cutlass.min(col, half - count) * (table.width // 8)
            pairs = zip(tables, (cos_stride, sin_stride), strict=True)
            return [load(base + token * stride + offset, table, count) for base, stride in pairs]

        if pairs_within:
            results = [
                _rotate_pairs(part, *angles(col >> 1, vec // 2)) for part, col in zip(values, at, strict=True)
            ]
        else:
            results = _rotate(*values, *angles(spot, vec))

        def finish() -> None:
            for col, plain, result in zip(at, values, results, strict=True):
                if rotated < cols:
                    result = vector(
                        [choose(is_rotated, a, b) for a, b in zip(items(result), items(plain), strict=True)]
                    )
                wanted = (index < rows * per_row) & (col < cols)
                vectors.store(out + (row * cols + col) * size, pack(result, kind), vec * size, wanted)

        return finish

    return _program(task, lambda rows: rows * per_row, thr_n, val_n, addresses=4, numbers=5 + DIVISOR_NUMBERS)


def _rotate(a: Any, b: Any, cos: Any, sin: Any) -> list[Any]:
    return [a * cos - b * sin, a * sin + b * cos]


def _rotate_pairs(values: TensorSSA, cos: TensorSSA, sin: TensorSSA) -> TensorSSA:
    numbers = items(values)
    return vector(
        [n for pair in map(_rotate, numbers[::2], numbers[1::2], items(cos), items(sin)) for n in pair]
    )
