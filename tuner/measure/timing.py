"""How long a trial and a final are timed for. The calls are captured already, and need no operator."""

from collections.abc import Callable, Sequence
from statistics import median

from tuner.measure import race
from tuner.measure.clock import SETTLED_S, Call, Clock
from tuner.measure.protocol import Timings
from tuner.spec.device import Work

_TRIAL_US, _MOST_TRIAL_RUNS = 8000, 15
# A slow call gets one run if it takes this many times the best time. Only a close one gets all of the runs.
_HOPELESS, _CLOSE = 3, 1.2
# From this many operations for each byte on, a GPU meets its power limit.
_COMPUTE_BOUND_INTENSITY = 150
# At that limit its clock swings, and it takes a longer final to see through that.
_FINAL_S, _COMPUTE_BOUND_FINAL_S = 0.3, 1.2
# A challenger must be ahead of an incumbent by this share to displace it.
_GPU_MARGIN, _CPU_MARGIN = 0.004, 0.03


def meets_power_limit(clock: Clock, work: Work | None) -> bool:
    """Whether a call must be timed at steady power. On a GPU, one of unknown work is taken to need that."""
    on_gpu = clock.device.type != "cpu"
    return on_gpu and (work is None or work.flops > _COMPUTE_BOUND_INTENSITY * work.bytes)


def time_trial(clock: Clock, call: Call, best_us: float | None, before: Call | None = None) -> float:
    """The call's median time in microseconds. The further it is behind `best_us`, the fewer runs it gets."""
    samples = clock.samples([call], before)
    if samples[0] < max(_TRIAL_US / 2, _HOPELESS * (best_us or samples[0])):
        samples += clock.samples([call] * 2, before)
    if best_us is None or min(samples) < _CLOSE * best_us:
        runs = min(_MOST_TRIAL_RUNS, int(_TRIAL_US / min(samples))) - len(samples)
        samples += clock.samples([call] * runs, before)
    return median(samples)


def time_final(
    clock: Clock,
    calls: Sequence[Sequence[Call]],
    restores: Sequence[Call | None],
    incumbents: Sequence[int],
    work: Work | None,
    on_batch: Callable[[int], None] = lambda contenders: None,
) -> Timings:
    """Race the finalists, each of which has one call for each point.

    A point's entry in `restores` runs untimed before each of its calls. `on_batch` is told how many
    contenders the next batch of rounds has.
    """

    def run_rounds(contenders: Sequence[int], rounds: int) -> dict[int, race.Samples]:
        on_batch(len(contenders))
        by_point = [
            clock.rounds({one: calls[one][point] for one in contenders}, rounds, restore)
            for point, restore in enumerate(restores)
        ]
        return {one: [times[one] for times in by_point] for one in contenders}

    margin = _CPU_MARGIN if clock.device.type == "cpu" else _GPU_MARGIN
    steady = meets_power_limit(clock, work)
    warm_s, longest_s = (SETTLED_S, _COMPUTE_BOUND_FINAL_S) if steady else (0.0, _FINAL_S)
    winner, samples = race.race(run_rounds, len(calls), incumbents, margin, warm_s, longest_s)
    return Timings([samples[index] for index in range(len(calls))], work, winner)
