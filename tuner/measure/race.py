"""The final's timing: contenders run interleaved at several points until more rounds would change nothing.

A GPU's clock moves by far more than contenders differ, but in steps. So a time is only ever compared with
those of the same round and point, which ran just before and after it.
"""

import math
import time
from collections.abc import Callable, Sequence
from itertools import combinations
from statistics import median

Samples = list[list[float]]
"""A contender's microseconds: one list for each point, with one entry for each round."""
Play = Callable[[Sequence[int], int], dict[int, Samples]]
"""Runs these contenders for so many shuffled rounds at each point."""

_BATCH_ROUNDS, _MAX_ROUNDS = 6, 48
# Slow rounds come in smaller batches, of this many times for each contender.
_SLOW_ROUND_S, _FEWEST_TIMES = 0.02, 9
_FIRST_LOOK_S = 0.1
_HOPELESS, _HOPELESS_DEFENDER = 1.3, 2.0
# While a rival may well be ahead of the winner by this many margins, the race lasts so many times as long.
_HIGH_STAKES, _OVERTIME = 4, 3


def race(
    play: Play, count: int, defenders: Sequence[int], margin: float, warm_s: float, longest_s: float
) -> tuple[int, dict[int, Samples]]:
    """The winner among `count` contenders, and everyone's samples.

    To beat another, a contender must be ahead by `margin` and by three standard errors. The first of the
    `defenders` that the leader does not beat wins, so a tie changes nothing. The hopeless leave after a
    first look, so that they neither cost time nor let the GPU cool.
    """
    start = time.monotonic()
    samples = play(range(count), 1)
    round_s, batch = time.monotonic() - start, _BATCH_ROUNDS
    if round_s > _SLOW_ROUND_S:
        batch = min(batch, math.ceil(_FEWEST_TIMES / len(samples[0])))
    if round_s < _FIRST_LOOK_S:
        _extend(samples, play(range(count), 2))
    quickest = {one: _mean([math.log(min(times)) for times in samples[one]]) for one in samples}
    limits = {one: _HOPELESS_DEFENDER if one in defenders else _HOPELESS for one in samples}
    alive = [one for one in samples if math.exp(quickest[one] - min(quickest.values())) <= limits[one]]
    while time.monotonic() - start < warm_s:
        play(alive, 1)
    start = time.monotonic()
    samples.update(play(alive, batch))
    while True:
        leads = _leads({one: samples[one] for one in alive})
        leader = max(alive, key=lambda one: sum(leads[one, other][0] for other in alive))
        close = [one for one in alive if leads[leader, one][0] <= max(margin, leads[leader, one][1])]
        winner = next((one for one in defenders if one in close), leader)
        unbeatable = all(sum(leads[one, winner]) < margin for one in close)
        stakes = max(leads[one, winner][0] + leads[one, winner][1] / 2 for one in close)
        stretch, rounds = _OVERTIME if stakes > _HIGH_STAKES * margin else 1, len(samples[winner][0])
        late = time.monotonic() - start > stretch * longest_s or rounds >= stretch * _MAX_ROUNDS
        holds = unbeatable and winner in defenders[:1] and rounds >= _BATCH_ROUNDS
        # So few rounds say too little of the noise to unseat anyone on them.
        if holds or (rounds > _BATCH_ROUNDS and (unbeatable or late)):
            return winner, samples
        alive = [one for one in alive if one in close or one in defenders]
        _extend(samples, play(alive, batch))


def score(samples: Samples, winner: Samples) -> float:
    """The mean of the winner's medians, scaled by this contender's distance in their shared rounds."""
    return math.exp(_mean([math.log(median(times)) for times in winner]) + _lead(winner, samples)[0])


def _weights(points: int) -> list[float]:
    """The first point, the one that was asked for, weighs as much as the rest together."""
    return [0.5, *[0.5 / (points - 1)] * (points - 1)] if points > 1 else [1.0]


def _mean(values: Sequence[float]) -> float:
    return sum(weight * value for weight, value in zip(_weights(len(values)), values, strict=True))


def _leads(samples: dict[int, Samples]) -> dict[tuple[int, int], tuple[float, float]]:
    leads = {(one, one): (0.0, 0.0) for one in samples}
    for one, other in combinations(samples, 2):
        lead, doubt = _lead(samples[one], samples[other])
        leads[one, other], leads[other, one] = (lead, doubt), (-lead, doubt)
    return leads


def _lead(ours: Samples, theirs: Samples) -> tuple[float, float]:
    """The share by which we are ahead, from its median at each point, and three standard errors of it."""
    medians, deviations = [], []
    for times in zip(ours, theirs, strict=True):
        leads = [math.log(their / our) for our, their in zip(*times, strict=False)]
        medians.append(middle := median(leads))
        # Of an odd count, one is the median itself, and says nothing of the noise.
        deviations += sorted(abs(lead - middle) for lead in leads)[len(leads) % 2 :]
    # 1.86 times the median absolute deviation, over √n, estimates the standard error of a median.
    error = 1.86 * median(deviations or [0.0]) / math.sqrt(len(leads))
    return _mean(medians), 3 * error * math.hypot(*_weights(len(medians)))


def _extend(samples: dict[int, Samples], more: dict[int, Samples]) -> None:
    for one, points in more.items():
        for times, new in zip(samples[one], points, strict=True):
            times.extend(new)
