"""Chooses the configs to measure next. The sweep and replay both drive it."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import optuna

from tuner.search.features import encode
from tuner.spec.config import Config, config_key
from tuner.spec.errors import InputError

SAMPLERS = ("auto", "tpe", "random", "grid")
Measurement = tuple[Config, float | None]
"""A config, as declared or as JSON data, and its time in any one unit: None where it failed."""


class _Sampler(optuna.samplers.BaseSampler):
    choice = 0

    def infer_relative_search_space(self, study, trial):
        return {}

    def sample_relative(self, study, trial, search_space):
        return {}

    def sample_independent(self, study, trial, param_name, param_distribution):
        return self.choice


class Search:
    """Ask and tell over one bucket's legal configs, given best first by the cost model."""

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
        self._configs, self._name = list(configs), sampler
        self._index = {config_key(config): i for i, config in enumerate(configs)}
        self._x = encode(configs)
        self._rng = np.random.default_rng(seed)
        self._open = np.zeros(len(configs), bool)
        self._open[list(self._index.values())] = True
        self._times: dict[int, float] = {}
        self._pending: dict[int, optuna.Trial] = {}
        self._sampler = _Sampler()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._study = optuna.create_study(sampler=self._sampler)
        for config, time in earlier:
            if config_key(config) in self._index:
                self.tell(config, time)

    def ask(self, count: int = 1, *, compiled: Iterable[Config] = ()) -> list[Config]:
        """Up to `count` configs that are neither measured nor pending. `compiled` ones are cheaper to try."""
        asked = []
        for _ in range(min(count, int(self._open.sum()))):
            self._sampler.choice = self._choose()
            trial = self._study.ask()
            index = trial.suggest_int("config", 0, len(self._configs) - 1)
            self._open[index], self._pending[index] = False, trial
            asked.append(self._configs[index])
        return asked

    def tell(self, config: Config, time: float | None) -> None:
        """Record a config's time, or None for a failure. It need not have been asked for."""
        index = self._index[config_key(config)]
        self._open[index], self._times[index] = False, math.inf if time is None else time
        if trial := self._pending.pop(index, None):
            self._study.tell(trial, self._times[index])

    @property
    def done(self) -> bool:
        """Whether more trials no longer pay."""
        times = list(self._times.values())
        if not self._open.any():
            return True
        if self._name != "auto" or len(times) < 16 or min(times) == math.inf:
            return False
        return min(times[-8:]) > 0.99 * min(times[:-8])

    def _choose(self) -> int:
        candidates = np.flatnonzero(self._open)
        good = {i: t for i, t in self._times.items() if t < math.inf}
        if self._name in ("random", "tpe"):
            return int(self._rng.choice(candidates))
        if self._name == "grid" or len(good) < 8:
            return int(candidates[0])
        seen, y = list(good), np.log(list(good.values()))
        k = np.exp(-np.abs(self._x[:, None] - self._x[seen]).sum(-1) / 2)
        mean = k @ np.linalg.solve(k[seen] + 0.01 * np.eye(len(seen)), y - y.mean())
        return int(candidates[mean[candidates].argmin()])
