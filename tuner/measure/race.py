"""The final's timing: contenders run interleaved at several points until more rounds would change nothing.

A GPU's clock moves by far more than contenders differ, but in steps. So a time is only ever compared with
those of the same round and point, which ran just before and after it.
"""

import math
import time
from collections.abc import Callable, Sequence
from itertools import combinations
from statistics import median
from typing import NamedTuple

Samples = list[list[float]]
"""A contender's microseconds: one list for each point, with one entry for each round."""
RunRounds = Callable[[Sequence[int], int], dict[int, Samples]]
"""Runs these contenders for so many shuffled rounds at each point."""

_BATCH_ROUNDS, _MAX_ROUNDS = 6, 48
# Rounds that take longer than this come in smaller batches, with this many samples for each contender.
_SLOW_ROUND_S, _FEWEST_SAMPLES = 0.02, 9
# The screening has one round, or three if a round is quicker than this.
_QUICK_ROUND_S = 0.1
# A contender that is this many times slower than the best leaves after the screening.
_CHALLENGER_CUTOFF, _INCUMBENT_CUTOFF = 1.3, 2.0
# While a rival may well be ahead of the winner by this many margins, the race may last so many times as long.
_LARGE_LEAD, _EXTENSION = 4, 3


class _Lead(NamedTuple):
    """The share by which one contender is ahead of another, and three standard errors of that share."""

    share: float
    error: float


def race(
    run_rounds: RunRounds,
    count: int,
    incumbents: Sequence[int],
    margin: float,
    warm_s: float,
    longest_s: float,
) -> tuple[int, dict[int, Samples]]:
    """The winner among `count` contenders, and everyone's samples.

    To beat another, a contender must be ahead by `margin` and by three standard errors. The first of the
    `incumbents` that the leader does not beat wins, so a tie changes nothing. Contenders that are far behind
    leave after a screening, so that they neither cost time nor let the GPU cool.
    """
    start = time.monotonic()
    samples = run_rounds(range(count), 1)
    round_s, batch = time.monotonic() - start, _BATCH_ROUNDS
    if round_s > _SLOW_ROUND_S:
        batch = min(batch, math.ceil(_FEWEST_SAMPLES / len(samples[0])))
    if round_s < _QUICK_ROUND_S:
        _extend(samples, run_rounds(range(count), 2))
    alive = _screen(samples, incumbents)
    while time.monotonic() - start < warm_s:
        run_rounds(alive, 1)
    start = time.monotonic()
    samples.update(run_rounds(alive, batch))
    while True:
        leads = _leads({one: samples[one] for one in alive})
        leader = max(alive, key=lambda one: sum(leads[one, other].share for other in alive))
        tied = [one for one in alive if leads[leader, one].share <= max(margin, leads[leader, one].error)]
        winner = next((one for one in incumbents if one in tied), leader)
        rivals = [leads[one, winner] for one in tied]
        # It is decided once no rival can be ahead by the margin, even allowing for the error.
        decided = all(lead.share + lead.error < margin for lead in rivals)
        uncertain = max(lead.share + lead.error / 2 for lead in rivals) > _LARGE_LEAD * margin
        stretch, rounds = _EXTENSION if uncertain else 1, len(samples[winner][0])
        late = time.monotonic() - start > stretch * longest_s or rounds >= stretch * _MAX_ROUNDS
        # One batch can confirm the first incumbent, but says too little of the noise to displace it.
        confirmed = decided and winner in incumbents[:1] and rounds >= _BATCH_ROUNDS
        if confirmed or (rounds > _BATCH_ROUNDS and (decided or late)):
            return winner, samples
        alive = [one for one in alive if one in tied or one in incumbents]
        _extend(samples, run_rounds(alive, batch))


def score(samples: Samples, winner: Samples) -> float:
    """The mean of the winner's medians, scaled by this contender's distance in their shared rounds."""
    return math.exp(_mean([math.log(median(times)) for times in winner]) + _lead(winner, samples).share)


def _screen(samples: dict[int, Samples], incumbents: Sequence[int]) -> list[int]:
    """The contenders whose quickest runs are near enough to the best."""
    quickest = {one: _mean([math.log(min(times)) for times in samples[one]]) for one in samples}
    cutoffs = {one: _INCUMBENT_CUTOFF if one in incumbents else _CHALLENGER_CUTOFF for one in samples}
    return [one for one in samples if math.exp(quickest[one] - min(quickest.values())) <= cutoffs[one]]


def _weights(points: int) -> list[float]:
    """The first point, the one that was asked for, weighs as much as the rest together."""
    return [0.5, *[0.5 / (points - 1)] * (points - 1)] if points > 1 else [1.0]


def _mean(values: Sequence[float]) -> float:
    return sum(weight * value for weight, value in zip(_weights(len(values)), values, strict=True))


def _leads(samples: dict[int, Samples]) -> dict[tuple[int, int], _Lead]:
    leads = {(one, one): _Lead(0.0, 0.0) for one in samples}
    for one, other in combinations(samples, 2):
        lead = leads[one, other] = _lead(samples[one], samples[other])
        leads[other, one] = _Lead(-lead.share, lead.error)
    return leads


def _lead(ours: Samples, theirs: Samples) -> _Lead:
    """Our lead over them, from its median over the shared rounds at each point."""
    medians, deviations = [], []
    for times in zip(ours, theirs, strict=True):
        leads = [math.log(their / our) for our, their in zip(*times, strict=False)]
        medians.append(middle := median(leads))
        # Of an odd count, one is the median itself, and says nothing of the noise.
        deviations += sorted(abs(lead - middle) for lead in leads)[len(leads) % 2 :]
    # 1.86 times the median absolute deviation, over √n, estimates the standard error of a median.
    error = 1.86 * median(deviations or [0.0]) / math.sqrt(len(leads))
    return _Lead(_mean(medians), 3 * error * math.hypot(*_weights(len(medians))))


def _extend(samples: dict[int, Samples], more: dict[int, Samples]) -> None:
    for one, points in more.items():
        for times, new in zip(samples[one], points, strict=True):
            times.extend(new)
