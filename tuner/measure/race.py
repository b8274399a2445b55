"""The final's timing: contenders run interleaved at several points until one is ahead beyond the noise."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from statistics import median

Samples = list[list[float]]
"""A contender's microseconds: one list for each point, with one entry for each round."""
Play = Callable[[Sequence[int], int], dict[int, Samples]]
"""Runs these contenders for so many shuffled rounds."""

_MIN_ROUNDS, _MAX_ROUNDS = 6, 42
_LONGEST_S = 0.3
_HOPELESS, _HOPELESS_DEFENDER = 1.3, 2.0


def score(samples: Samples) -> float:
    return _blend(median(times) for times in samples)


def beats(one: Samples, other: Samples, margin: float) -> bool:
    """Whether `one` is faster by more than `margin` and by three standard errors, round for round."""
    rounds = zip(zip(*one, strict=True), zip(*other, strict=True), strict=False)
    gains = [math.log(_blend(theirs) / _blend(ours)) for ours, theirs in rounds]
    gain = median(gains)
    # The standard error of a median, from the median absolute deviation.
    error = 1.86 * median(abs(each - gain) for each in gains) / math.sqrt(len(gains))
    return gain > max(margin, 3 * error)


def race(
    play: Play, count: int, defenders: Sequence[int], margin: float, warm_s: float
) -> tuple[int, dict[int, Samples]]:
    """The winner among `count` contenders, and everyone's samples.

    The first of the `defenders` that is not clearly beaten wins, so a tie changes nothing. The hopeless
    leave after a first look, so that they neither cost time nor let the GPU cool.
    """
    start = time.monotonic()
    samples = play(range(count), 1)
    if time.monotonic() - start < _LONGEST_S / 3:
        _extend(samples, play(range(count), 2))
    quickest = {one: _blend(map(min, times)) for one, times in samples.items()}
    limits = {one: _HOPELESS_DEFENDER if one in defenders else _HOPELESS for one in samples}
    alive = [one for one in samples if quickest[one] <= limits[one] * min(quickest.values())]
    start = time.monotonic()
    while time.monotonic() - start < warm_s:
        play(alive, 2)
    start = time.monotonic()
    samples.update(play(alive, _MIN_ROUNDS))
    while True:
        leader = min(alive, key=lambda one: score(samples[one]))
        close = [one for one in alive if not beats(samples[leader], samples[one], margin)]
        if len(close) == 1 or len(samples[leader][0]) >= _MAX_ROUNDS or time.monotonic() - start > _LONGEST_S:
            return next((one for one in defenders if one in close), leader), samples
        alive = [one for one in alive if one in close or one in defenders]
        _extend(samples, play(alive, _MIN_ROUNDS))


def _blend(times: Iterable[float]) -> float:
    """A geometric mean over the points, in which the first, the one asked for, weighs as much as the rest."""
    first, *rest = map(math.log, times)
    return math.exp((first + sum(rest) / len(rest)) / 2 if rest else first)


def _extend(samples: dict[int, Samples], more: dict[int, Samples]) -> None:
    for one, points in more.items():
        for times, new in zip(samples[one], points, strict=True):
            times.extend(new)
