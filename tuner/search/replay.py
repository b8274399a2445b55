"""Runs the real samplers over a recorded space, to judge a search without a GPU."""

from collections.abc import Iterable, Sequence

import numpy as np

from tuner.search.recording import Recording
from tuner.search.sampler import Measurement, Search
from tuner.spec.errors import InputError

BATCH = 4
WARM_TRIALS = 100


def run(
    recording: Recording,
    trials: int,
    *,
    sampler: str = "auto",
    seed: int = 0,
    related: Iterable[Sequence[Measurement]] = (),
) -> list[Measurement]:
    """One search's trials in order, asked for in batches as a sweep does."""
    space = recording.space
    search = Search(space, costs=recording.costs, sampler=sampler, seed=seed, related=related)
    results: list[Measurement] = []
    while batch := search.ask(min(BATCH, trials - len(results))):
        for config in batch:
            results.append((config, recording.time(config)))
            search.tell(*results[-1])
    return results


def slowdown(
    recording: Recording,
    trials: int,
    seeds: Iterable[int],
    *,
    sampler: str = "auto",
    warm_start: Recording | None = None,
) -> list[float]:
    """The best time found over the optimum after each trial, as a geometric mean over the seeds.

    Until a config has worked, the best time counts as the slowest in the space.
    """
    if warm_start and all(recording.space.find(config) is None for config in warm_start.space):
        raise InputError(
            "the warm start shares no config with the space: give a recording of the same kernel, "
            f"with the knobs {', '.join(recording.space[0]):.200}"
        )
    working = list(filter(None, recording.times))
    optimum, slowest = min(working), max(working)
    logs = []
    for seed in seeds:
        related = [run(warm_start, WARM_TRIALS, sampler=sampler, seed=seed)] if warm_start else []
        results = run(recording, trials, sampler=sampler, seed=seed, related=related)
        logs.append(np.log(np.minimum.accumulate([time or slowest for _, time in results]) / optimum))
    curve = np.exp(np.mean(logs, axis=0)).tolist()
    return curve + curve[-1:] * (trials - len(curve))


def trials_to_reach(curve: Sequence[float], limit: float) -> int | None:
    return next((trial for trial, ratio in enumerate(curve, 1) if ratio <= limit), None)
