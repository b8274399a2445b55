"""The final's timing: contenders run interleaved at several points until more rounds would change nothing.

A GPU's clock drifts by far more than contenders differ, so they are only ever compared round for round.
"""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from statistics import median

Samples = list[list[float]]
"""A contender's microseconds: one list for each point, with one entry for each round."""
Play = Callable[[Sequence[int], int], dict[int, Samples]]
"""Runs these contenders for so many shuffled rounds."""

_BATCH_ROUNDS, _MAX_ROUNDS = 6, 48
_FIRST_LOOK_S = 0.1
_HOPELESS, _HOPELESS_DEFENDER = 1.3, 2.0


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
    if time.monotonic() - start < _FIRST_LOOK_S:
        _extend(samples, play(range(count), 2))
    quickest = {one: _log_mean(map(min, times)) for one, times in samples.items()}
    limits = {one: _HOPELESS_DEFENDER if one in defenders else _HOPELESS for one in samples}
    alive = [one for one in samples if math.exp(quickest[one] - min(quickest.values())) <= limits[one]]
    while time.monotonic() - start < warm_s:
        play(alive, 1)
    end = time.monotonic() + longest_s
    samples.update(play(alive, _BATCH_ROUNDS))
    while True:
        rounds = {one: _rounds(samples[one]) for one in alive}
        leads = {(one, other): _lead(rounds[one], rounds[other]) for one in alive for other in alive}
        leader = max(alive, key=lambda one: sum(leads[one, other][0] for other in alive))
        close = [one for one in alive if leads[leader, one][0] <= max(margin, leads[leader, one][1])]
        winner = next((one for one in defenders if one in close), leader)
        unbeatable = all(sum(leads[one, winner]) < margin for one in close)
        late = time.monotonic() > end or len(rounds[winner]) >= _MAX_ROUNDS
        # One batch says too little of the noise to unseat anyone on it.
        seasoned = len(rounds[winner]) > _BATCH_ROUNDS
        if (unbeatable and winner in defenders[:1]) or (seasoned and (unbeatable or late)):
            return winner, samples
        alive = [one for one in alive if one in close or one in defenders]
        _extend(samples, play(alive, _BATCH_ROUNDS))


def score(samples: Samples, winner: Samples) -> float:
    """The mean of the winner's medians, scaled by this contender's distance in their shared rounds."""
    return math.exp(_log_mean(map(median, winner)) + _lead(_rounds(winner), _rounds(samples))[0])


def _rounds(samples: Samples) -> list[float]:
    return [_log_mean(times) for times in zip(*samples, strict=True)]


def _log_mean(times: Iterable[float]) -> float:
    """Over the points. The first, the one that was asked for, weighs as much as the rest together."""
    first, *rest = map(math.log, times)
    return (first + sum(rest) / len(rest)) / 2 if rest else first


def _lead(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, float]:
    """The median share by which we are ahead, and three standard errors of it."""
    leads = [their - our for our, their in zip(ours, theirs, strict=False)]
    lead = median(leads)
    # 1.86 times the median absolute deviation, over √n, estimates the standard error of a median.
    return lead, 3 * 1.86 * median(abs(each - lead) for each in leads) / math.sqrt(len(leads))


def _extend(samples: dict[int, Samples], more: dict[int, Samples]) -> None:
    for one, points in more.items():
        for times, new in zip(samples[one], points, strict=True):
            times.extend(new)
