"""The second phase of a bucket's tuning: who meets in the final, and the evidence that it leaves."""

import math
from collections.abc import Sequence
from statistics import median

from tuner.measure import race
from tuner.measure.protocol import Timings
from tuner.search.candidates import Candidate, TrialLog
from tuner.spec.config import to_json
from tuner.spec.records import Final, Finalist

# A trial can be off by this factor from the time at steady power, so all configs this close reach the final.
_CLOSE = 1.15
_FEWEST_FINALISTS, _MOST_FINALISTS = 3, 10
# Even one of the best three stays out of the final if it is this many times slower than the best.
_TOO_SLOW = 3
# A fallback must be this far ahead of the other implementations. A call that is timed alone does not show
# what it loses in a layer, where it overlaps with no neighbour and its compile stalls the first call.
_FALLBACK_LEAD_US = 3.0
# A stale winner's renewal times at most this many of its finalists: those within this factor of the best.
_MOST_LEADERS, _CLOSE_LEADER = 3, 1.1


def challengers(log: TrialLog) -> list[Candidate]:
    """The candidates whose trials earn them a place in the final, the fastest first."""
    times = {one: time for one, time in log.times.items() if time}
    to_beat = min((times[one] for one in times if not one.is_fallback), default=math.inf) - _FALLBACK_LEAD_US
    ranked = [
        one for one in sorted(times, key=times.__getitem__) if not one.is_fallback or times[one] < to_beat
    ]
    return [
        one
        for rank, one in enumerate(ranked[:_MOST_FINALISTS])
        if times[one] < times[ranked[0]] * (_TOO_SLOW if rank < _FEWEST_FINALISTS else _CLOSE)
    ]


def leaders(log: TrialLog, final: Final) -> list[Candidate]:
    """The configs that led an earlier final, and are still legal."""
    ranked = sorted(final.finalists, key=lambda finalist: finalist.score_us)[:_MOST_LEADERS]
    close = [one for one in ranked if one.score_us < _CLOSE_LEADER * ranked[0].score_us]
    return [candidate for one in close if (candidate := log.find(one.config))]


def evidence(finalists: Sequence[Candidate], timings: Timings) -> dict[Candidate, Finalist]:
    """The record that is stored for each finalist."""
    return {
        one: Finalist(
            config=to_json(one.config),
            time_us=round(median(samples[0]), 3),
            score_us=round(race.score(samples, timings.samples[timings.winner]), 3),
            samples_us=[[round(time, 3) for time in times] for times in samples],
        )
        for one, samples in zip(finalists, timings.samples, strict=True)
    }
