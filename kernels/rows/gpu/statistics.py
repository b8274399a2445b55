"""What each normalisation needs to know of a row, in a form that merges, so that threads meet only once.

`of` summarises one thread's values, through `fold(operation, term)`, which combines their term(x, inside).
Outside the row, x is the statistic's `padding` and inside is 0, not 1. `merge` joins summaries, through
`across(operation, numbers)`. `scaler` makes `gain` times the normalising function, from the thread's summary
and the row's.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Float32, cute
from cutlass.cute import TensorSSA

Summary = tuple[Float32, ...]
Combine = Callable[..., Float32]
Scaler = Callable[[TensorSSA], TensorSSA]


@dataclass(frozen=True)
class Operation:
    pair: Callable[[Float32, Float32], Float32]
    neutral: float


SUM = Operation(operator.add, 0.0)
# Finite, so that a thread that holds only -inf never computes inf - inf.
MAX = Operation(cute.arch.fmax, -3.4028234663852886e38)


def _exp(x: Any) -> Any:
    return cute.math.exp2(x * math.log2(math.e), fastmath=True)


def _share(total: Float32, count: Float32) -> Float32:
    return total * cute.arch.rcp_approx(cute.arch.fmax(count, 1.0))


class MeanSquare:
    empty, padding = (0.0,), 0.0

    def of(self, fold: Combine) -> Summary:
        return (fold(SUM, lambda x, inside: x * x),)

    def merge(self, parts: Sequence[Summary], across: Combine) -> Summary:
        return (across(SUM, [squares for (squares,) in parts]),)

    def scaler(self, own: Summary, whole: Summary, cols: int, eps: Float32, gain: Any) -> Scaler:
        factor = gain * cute.math.rsqrt(whole[0] * (1 / cols) + eps, approx=True)
        return lambda x: x * factor


class Moments:
    """Count, mean and squared deviations: unlike E[x²] − E[x]², these survive a large mean."""

    empty, padding = (0.0, 0.0, 0.0), 0.0

    def of(self, fold: Combine) -> Summary:
        count = fold(SUM, lambda x, inside: inside)
        mean = _share(fold(SUM, lambda x, inside: x), count)
        return count, mean, fold(SUM, lambda x, inside: (x - inside * mean) * (x - inside * mean))

    def merge(self, parts: Sequence[Summary], across: Combine) -> Summary:
        count = across(SUM, [n for n, _, _ in parts])
        mean = _share(across(SUM, [n * m for n, m, _ in parts]), count)
        return count, mean, across(SUM, [squares + n * (m - mean) * (m - mean) for n, m, squares in parts])

    def scaler(self, own: Summary, whole: Summary, cols: int, eps: Float32, gain: Any) -> Scaler:
        factor = gain * cute.math.rsqrt(whole[2] * (1 / cols) + eps, approx=True)
        return lambda x: (x - whole[1]) * factor


class Exponentials:
    """The largest value, and the sum of exp(x − largest)."""

    empty, padding = (MAX.neutral, 0.0), -math.inf

    def of(self, fold: Combine) -> Summary:
        top = fold(MAX, lambda x, inside: x)
        return top, fold(SUM, lambda x, inside: _exp(x - top))

    def merge(self, parts: Sequence[Summary], across: Combine) -> Summary:
        top = across(MAX, [largest for largest, _ in parts])
        return top, across(SUM, [total * _exp(largest - top) for largest, total in parts])

    def scaler(self, own: Summary, whole: Summary, cols: int, eps: Float32, gain: Any) -> Scaler:
        # These are the very powers that `of` took, so a thread that has room keeps them.
        factor = gain * _exp(own[0] - whole[0]) * cute.arch.rcp_approx(whole[1])
        return lambda x: _exp(x - own[0]) * factor


STATISTICS: dict[str, MeanSquare | Moments | Exponentials] = {
    "rms": MeanSquare(),
    "layer": Moments(),
    "softmax": Exponentials(),
}
