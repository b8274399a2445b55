"""The Optuna samplers. A trial has one parameter: the position of its config in the space."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import Any

import numpy as np
import optuna
from optuna.distributions import CategoricalDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from tuner.search.space import Space
from tuner.search.surrogate import Posterior, Surrogate, normal_scores

PARAMETER = "config"
_OPENING = 4
"""Results needed before a model has its say."""
_LEAST_OPTIMISM = 2.5
"""How many deviations better than predicted a config is hoped to be."""
_COMPILED_BONUS = 0.3
"""The head start, as a score, of a config that needs no compiling."""

# The stopping rule. A unit of score is worth a small share of the time on a plateau and a large one on
# rugged ground, where a better config is likelier to hide: each 0.1% of it buys one trial of patience.
_FEWEST_TRIALS = 16
_PROGRESS, _WORTHWHILE = 0.02, 0.01
_PATIENCE_PER_SCALE = 1000
_MOST_PATIENCE, _MOST_PATIENCE_WITH_COSTS = 64, 16


def new_study(sampler: BaseSampler) -> optuna.Study:
    """An in-memory study, made without Optuna's announcement."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(sampler=sampler)
    finally:
        optuna.logging.set_verbosity(verbosity)


@dataclass(frozen=True)
class Advice:
    """What is known before the first trial."""

    costs: np.ndarray | None
    related: Sequence[Mapping[int, float]]
    """Times by position, from other buckets and GPUs, nearest first."""


class LegalSampler(BaseSampler):
    """Chooses among the configs that are neither measured nor pending. A failure's time is infinite."""

    def __init__(self, space: Space, advice: Advice, seed: int) -> None:
        self.space, self.advice = space, advice
        self.rng = np.random.default_rng(seed % 2**64)
        self.open = np.zeros(len(space), dtype=bool)
        self.open[list(space.positions.values())] = True
        self.compiled = np.zeros(len(space), dtype=bool)
        self.pending: set[int] = set()
        self.times: dict[int, float] = {}

    @abstractmethod
    def choose(self) -> int:
        """An open position."""

    def converged(self) -> bool:
        return False

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, Any]:
        return {}

    def sample_relative(self, study: optuna.Study, trial: FrozenTrial, search_space: Any) -> dict[str, Any]:
        return {}

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: Any
    ) -> int:
        return self.choose()

    def started(self, position: int) -> None:
        self.open[position] = False
        self.pending.add(position)

    def after_trial(
        self, study: optuna.Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        self.finished(trial.params[PARAMETER], values[0] if values else math.inf)

    def finished(self, position: int, time: float) -> None:
        self.open[position] = False
        self.pending.discard(position)
        self.times[position] = time

    def favourite(self) -> int | None:
        """The next of the related winners and the cost model's choices, which take turns."""
        return next((position for position in self._favourites if self.open[position]), None)

    @cached_property
    def _favourites(self) -> list[int]:
        rankings = [
            sorted((position for position in times if times[position] < math.inf), key=times.__getitem__)
            for times in self.advice.related
        ]
        if self.advice.costs is not None:
            rankings.append(np.argsort(self.advice.costs, kind="stable").tolist())
        return [position for turn in zip_longest(*rankings) for position in turn if position is not None]


class GridSampler(LegalSampler):
    def choose(self) -> int:
        return int(self.open.argmax())


class RandomSampler(LegalSampler):
    def choose(self) -> int:
        return int(self.rng.choice(np.flatnonzero(self.open)))


class TpeSampler(LegalSampler):
    """Optuna's TPE over the separate knobs, with each wish moved to the nearest open config."""

    def __init__(self, space: Space, advice: Advice, seed: int) -> None:
        super().__init__(space, advice, seed)
        self._knobs: dict[str, Any] = {
            str(knob): CategoricalDistribution(range(levels.max() + 1))
            for knob, levels in enumerate(space.levels.T)
        }
        self._study = new_study(optuna.samplers.TPESampler(seed=seed % 2**32))

    def choose(self) -> int:
        if len(self.times) + len(self.pending) < _OPENING and (favourite := self.favourite()) is not None:
            return favourite
        wish = self._study.ask(self._knobs)
        self._study.tell(wish, state=TrialState.FAIL)  # TPE learns from the config that runs instead.
        misses = (self.space.levels != list(wish.params.values())).sum(axis=1)
        return int(self.rng.choice(np.flatnonzero(self.open & (misses == misses[self.open].min()))))

    def finished(self, position: int, time: float) -> None:
        super().finished(position, time)
        params = dict(zip(self._knobs, self.space.levels[position].tolist(), strict=True))
        self._study.add_trial(optuna.create_trial(params=params, distributions=self._knobs, value=time))


class ModelSampler(RandomSampler):
    """Takes the config whose score could plausibly be best, by a Gaussian process."""

    _posterior: Posterior | None = None

    def choose(self) -> int:
        if not self._informed:
            return super().choose() if (favourite := self.favourite()) is None else favourite
        return int((self._hopes() - _COMPILED_BONUS * self.compiled).argmin())

    def converged(self) -> bool:
        """True once the best time has stood for a while and the model hopes for next to nothing more."""
        times = np.array(list(self.times.values()))
        working = np.isfinite(times)
        if working.sum() < _FEWEST_TRIALS:
            return False
        logs, scores = np.log(times[working]), normal_scores(times)[working]
        # How much time one unit of score stands for among the better half.
        scale = (np.median(logs) - logs.min()) / max(np.median(scores) - scores.min(), 0.1)
        stood = len(times) - 1 - np.argmax(times <= times.min() * (1 + _PROGRESS))
        patience = _MOST_PATIENCE if self.advice.costs is None else _MOST_PATIENCE_WITH_COSTS
        if stood < min(patience, scale * _PATIENCE_PER_SCALE):
            return False
        hope = self._hopes().min()
        return bool(scale * (self._belief().mean[list(self.times)].min() - hope) < _WORTHWHILE)

    def started(self, position: int) -> None:
        super().started(position)
        if self._posterior:
            self._posterior.expect(position)

    def finished(self, position: int, time: float) -> None:
        super().finished(position, time)
        self._posterior = None

    @property
    def _informed(self) -> bool:
        return len(self.times) >= _OPENING and min(self.times.values()) < math.inf

    def _belief(self) -> Posterior:
        if not self._posterior:
            self._posterior = _fit(self._surrogate, self.times)
            for position in self.pending:
                self._posterior.expect(position)
        return self._posterior

    def _hopes(self) -> np.ndarray:
        belief = self._belief()
        # The luckiest of more configs lies further out, as the root of their number's logarithm.
        optimism = max(_LEAST_OPTIMISM, math.sqrt(math.log(len(self.space))))
        return np.where(self.open, belief.mean - optimism * np.sqrt(belief.variance), np.inf)

    @cached_property
    def _surrogate(self) -> Surrogate:
        features, costs = self.space.features, self.advice.costs
        modelled = [] if costs is None else [normal_scores(costs)]
        learnt = [_fit(Surrogate(features, modelled), times).mean for times in self.advice.related]
        return Surrogate(features, [*modelled, *learnt])


def _fit(surrogate: Surrogate, times: Mapping[int, float]) -> Posterior:
    return surrogate.fit(np.array(list(times)), np.array(list(times.values())))
