"""Chooses the configs to measure next. The sweep and replay both drive it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
from threadpoolctl import ThreadpoolController

from tuner.search import strategies
from tuner.search.jobs import MOST_RELATED
from tuner.search.space import Space
from tuner.spec.config import Config
from tuner.spec.errors import InputError

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler

SAMPLERS = ("auto", "tpe", "random", "grid")
_WITHOUT_OPTUNA: dict[str, Callable[[Space, strategies.Priors, int], strategies.Strategy]] = {
    "auto": strategies.ModelStrategy,
    "random": strategies.RandomStrategy,
    "grid": strategies.GridStrategy,
}
Measurement = tuple[Config, float | None]
"""A config, as declared or as JSON data, and its time: None where it failed."""


class Search:
    """Ask and tell over one bucket's legal configs.

    `sampler` is one of `SAMPLERS`, or an Optuna sampler that no other search uses.
    `costs` are the cost model's estimates, one for each config. `earlier` are this bucket's own results.
    `related` holds the results of other buckets and GPUs, nearest first; only the order within each counts.
    Results for configs that are not legal here are passed over.
    """

    def __init__(
        self,
        configs: Sequence[Config],
        *,
        costs: Sequence[float] | None = None,
        sampler: str | BaseSampler = "auto",
        seed: int = 0,
        earlier: Iterable[Measurement] = (),
        related: Iterable[Iterable[Measurement]] = (),
    ) -> None:
        check_sampler(sampler)
        if costs is not None and len(costs) != len(configs):
            raise InputError(f"there are {len(costs)} costs for {len(configs)} configs: give one for each")
        self._space = configs if isinstance(configs, Space) else Space(configs)
        usable = (
            times for times in map(self._times, related) if min(times.values(), default=math.inf) < math.inf
        )
        priors = strategies.Priors(
            costs=np.array(costs, dtype=float) if costs is not None and len(set(costs)) > 1 else None,
            related=list(islice(usable, MOST_RELATED)),
        )
        self._strategy = _strategy(sampler, self._space, priors, seed)
        for position, time in self._times(earlier).items():
            self._strategy.finished(position, time)

    def ask(self, count: int = 1, *, compiled: Iterable[Config] = ()) -> list[Config]:
        """Up to `count` configs that are neither measured nor pending. `compiled` ones are cheaper to try."""
        strategy, configs = self._strategy, list[Config]()
        strategy.compiled[:] = False
        strategy.compiled[[at for at in map(self._space.find, compiled) if at is not None]] = True
        with _one_thread():
            while len(configs) < count and strategy.open.any():
                if (position := strategy.choose()) is None:
                    break
                strategy.started(position)
                configs.append(self._space[position])
        return configs

    def tell(self, config: Config, time: float | None) -> None:
        """Record a config's time, or None for a failure. It need not have been asked for."""
        for position, value in self._times([(config, time)]).items():
            self._strategy.finished(position, value)

    @property
    def done(self) -> bool:
        """Whether no config is left that is worth asking for. Only `auto` and an Optuna grid end early."""
        with _one_thread():
            return not self._strategy.open.any() or self._strategy.converged()

    def _times(self, results: Iterable[Measurement]) -> dict[int, float]:
        """The times by position in the space. A failure's is infinite."""
        return {
            position: time if time is not None and time > 0 else math.inf
            for config, time in results
            if (position := self._space.find(config)) is not None
        }


def check_sampler(sampler: object) -> None:
    if isinstance(sampler, str) and sampler in SAMPLERS:
        return
    from optuna.samplers import BaseSampler

    if not isinstance(sampler, BaseSampler):
        raise InputError(
            f"unknown sampler {sampler!r:.60}: choose from {', '.join(SAMPLERS)}, "
            "or from Python give an instance of an Optuna sampler"
        )


def _strategy(
    sampler: str | BaseSampler, space: Space, priors: strategies.Priors, seed: int
) -> strategies.Strategy:
    if isinstance(sampler, str) and sampler in _WITHOUT_OPTUNA:
        return _WITHOUT_OPTUNA[sampler](space, priors, seed)
    from optuna.samplers import GridSampler

    from tuner.search.optuna_strategy import OptunaGridStrategy, OptunaStrategy, TpeStrategy

    if isinstance(sampler, str):
        return TpeStrategy(space, priors, seed)
    if isinstance(sampler, GridSampler):
        return OptunaGridStrategy(space, priors, seed, sampler)
    return OptunaStrategy(space, priors, seed, sampler)


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def _one_thread() -> AbstractContextManager[object]:
    """Matrices this small gain nothing from more, and the other cores are compiling or timing."""
    return _thread_pools().limit(limits=1, user_api="blas")
