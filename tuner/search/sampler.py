"""Chooses the configs to measure next. The sweep and replay both drive it."""

import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from itertools import islice

import numpy as np
import optuna
from threadpoolctl import ThreadpoolController

from tuner.search import strategies
from tuner.search.space import Space
from tuner.spec.config import Config
from tuner.spec.errors import InputError

SAMPLERS: dict[str, type[strategies.LegalSampler]] = {
    "auto": strategies.ModelSampler,
    "tpe": strategies.TpeSampler,
    "random": strategies.RandomSampler,
    "grid": strategies.GridSampler,
}
Measurement = tuple[Config, float | None]
"""A config, as declared or as JSON data, and its time: None where it failed."""
_MOST_RELATED = 3


class Search:
    """Ask and tell over one bucket's legal configs.

    `costs` are the cost model's estimates, one for each config. `earlier` are this bucket's own results.
    `related` holds the results of other buckets and GPUs, nearest first; only the order within each counts.
    Results for configs that are not legal here are passed over.
    """

    def __init__(
        self,
        configs: Sequence[Config],
        *,
        costs: Sequence[float] | None = None,
        sampler: str = "auto",
        seed: int = 0,
        earlier: Iterable[Measurement] = (),
        related: Iterable[Iterable[Measurement]] = (),
    ) -> None:
        if sampler not in SAMPLERS:
            raise InputError(f"unknown sampler {sampler!r:.60}: choose from {', '.join(SAMPLERS)}")
        if costs is not None and len(costs) != len(configs):
            raise InputError(f"there are {len(costs)} costs for {len(configs)} configs: give one for each")
        self._space = configs if isinstance(configs, Space) else Space(configs)
        usable = (
            times for times in map(self._times, related) if min(times.values(), default=math.inf) < math.inf
        )
        advice = strategies.Advice(
            np.array(costs, dtype=float) if costs is not None and len(set(costs)) > 1 else None,
            list(islice(usable, _MOST_RELATED)),
        )
        self._sampler = SAMPLERS[sampler](self._space, advice, seed)
        self._study = strategies.new_study(self._sampler)
        self._running: dict[int, optuna.Trial] = {}
        for position, time in self._times(earlier).items():
            self._finish(position, time)

    def ask(self, count: int = 1, *, compiled: Iterable[Config] = ()) -> list[Config]:
        """Up to `count` configs that are neither measured nor pending. `compiled` ones are cheaper to try."""
        self._sampler.compiled[:] = False
        self._sampler.compiled[[p for p in map(self._space.find, compiled) if p is not None]] = True
        with _one_thread():
            return [self._space[self._start()] for _ in range(min(count, int(self._sampler.open.sum())))]

    def tell(self, config: Config, time: float | None) -> None:
        """Record a config's time, or None for a failure. It need not have been asked for."""
        for position, value in self._times([(config, time)]).items():
            self._finish(position, value)

    @property
    def done(self) -> bool:
        """Whether no config is left that is worth asking for. Only `auto` gives up before the last one."""
        with _one_thread():
            return not self._sampler.open.any() or self._sampler.converged()

    def _start(self) -> int:
        trial = self._study.ask()
        position = trial.suggest_int(strategies.PARAMETER, 0, len(self._space) - 1)
        self._sampler.started(position)
        self._running[position] = trial
        return position

    def _finish(self, position: int, time: float) -> None:
        if position not in self._running:
            self._study.enqueue_trial({strategies.PARAMETER: position})
            self._start()
        self._study.tell(self._running.pop(position), time)

    def _times(self, results: Iterable[Measurement]) -> dict[int, float]:
        return {
            position: time if time is not None and time > 0 else math.inf
            for config, time in results
            if (position := self._space.find(config)) is not None
        }


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def _one_thread() -> AbstractContextManager[object]:
    """Matrices this small gain nothing from more, and the other cores are compiling or timing."""
    return _thread_pools().limit(limits=1, user_api="blas")
