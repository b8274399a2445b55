"""Our own ways to choose the next config. None of them uses Optuna. A config is its position in the space.

`ModelStrategy` is the sampler `auto`. Until `OPENING` results are in, it takes turns between good configs
of the related searches and the cost model's first choices, and with neither it draws at random. From then on
a Gaussian process predicts each config's speed, starting from the cost model and from a model of each related
search, and the config with the best plausible speed is next. Pending configs count as explored, which spreads
a batch out.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import zip_longest

import numpy as np

from tuner.search import warm_start
from tuner.search.space import Space
from tuner.search.surrogate import Posterior, Surrogate, normal_scores, rank_scores, speed_scores

OPENING = 4
"""How many results are needed before a model chooses."""
# A config's lower confidence bound is at least this many standard deviations below its predicted score.
# Without a cost model it pays to look further, in proportion to the logarithm of the number of configs.
_LEAST_DEVIATIONS, _DEVIATIONS_PER_LOG = 2.5, 0.55
# The score of a config that needs no compiling is lowered by this much.
_COMPILED_BONUS = 0.3
# Hardware favours round sizes. Without a cost model, a config's oddness raises its score at this rate.
_ODDNESS_PENALTY = 1.0
# With nothing to go by, a trial takes the likeliest of this many random configs.
_DRAWS = 24

# The search never stops before this many configs have worked.
_FEWEST_TRIALS = 16
# It stops once the best time has not improved by the share `_PROGRESS` for some trials, and no config would
# gain the share `_WORTHWHILE` even if it were `_STOPPING_DEVIATIONS` better than predicted.
_PROGRESS, _WORTHWHILE, _STOPPING_DEVIATIONS = 0.02, 0.01, 1.5
# The patience is the number of trials that it waits for progress. The more the good configs differ in time,
# the likelier it is that a better one is hidden, so the patience grows in proportion: where one unit of score
# stands for 1% of the time, it is 10 trials.
_PATIENCE_PER_SCALE = 1000
_MOST_PATIENCE, _MOST_PATIENCE_WITH_COSTS = 64, 16


@dataclass(frozen=True)
class Priors:
    """What is known before the first trial."""

    costs: np.ndarray | None
    related: Sequence[Mapping[int, float]]
    """Times by position, from other buckets and GPUs, nearest first."""


class Strategy(ABC):
    """Chooses among the open configs: those neither measured nor pending. A failure's time is infinite."""

    def __init__(self, space: Space, priors: Priors, seed: int) -> None:
        self.space, self.priors = space, priors
        self.rng = np.random.default_rng(seed % 2**64)
        self.open = np.zeros(len(space), dtype=bool)
        self.open[list(space.positions.values())] = True
        self.compiled = np.zeros(len(space), dtype=bool)
        self.pending: set[int] = set()
        self.times: dict[int, float] = {}

    @abstractmethod
    def choose(self) -> int | None:
        """An open position, or None if the strategy has no more to propose."""

    def converged(self) -> bool:
        return False

    def started(self, position: int) -> None:
        self.open[position] = False
        self.pending.add(position)

    def finished(self, position: int, time: float) -> None:
        self.open[position] = False
        self.pending.discard(position)
        self.times[position] = time

    def next_promising(self) -> int | None:
        """The next open config of the related searches and of the cost model, which take turns."""
        return next((position for position in self._promising if self.open[position]), None)

    @cached_property
    def _promising(self) -> list[int]:
        rankings = [warm_start.leads(self.space, times) for times in self.priors.related]
        if self.priors.costs is not None:
            rankings.append(np.argsort(self.priors.costs, kind="stable").tolist())
        return [position for turn in zip_longest(*rankings) for position in turn if position is not None]


class GridStrategy(Strategy):
    def choose(self) -> int:
        return int(self.open.argmax())


class RandomStrategy(Strategy):
    def choose(self) -> int:
        return int(self.rng.choice(np.flatnonzero(self.open)))


class ModelStrategy(Strategy):
    """Takes the config with the lowest confidence bound on its score, by a Gaussian process."""

    _fitted: Posterior | None = None

    def choose(self) -> int:
        if len(self.times) < OPENING:
            return self._draw() if (position := self.next_promising()) is None else position
        if min(self.times.values()) == math.inf:
            return self._draw()
        deviations = _DEVIATIONS_PER_LOG * math.log(len(self.space)) if self.priors.costs is None else 0
        bounds = self._lower_bounds(max(_LEAST_DEVIATIONS, deviations))
        return int((bounds - _COMPILED_BONUS * self.compiled).argmin())

    def converged(self) -> bool:
        """True once the best time has stood for a while and the model expects next to nothing more."""
        times = np.array(list(self.times.values()))
        working = np.isfinite(times)
        if working.sum() < _FEWEST_TRIALS:
            return False
        logs, scores = np.log(times[working]), rank_scores(times)[working]
        # This is roughly the share of the time that one unit of score stands for among the better half.
        scale = (np.median(logs) - logs.min()) / max(np.median(scores) - scores.min(), 0.1)
        since_progress = len(times) - 1 - np.argmax(times <= times.min() * (1 + _PROGRESS))
        patience = _MOST_PATIENCE if self.priors.costs is None else _MOST_PATIENCE_WITH_COSTS
        if since_progress < min(patience, scale * _PATIENCE_PER_SCALE):
            return False
        best = self._posterior().mean[list(self.times)].min()
        plausible_gain = best - self._lower_bounds(_STOPPING_DEVIATIONS).min()
        return bool(scale * plausible_gain < _WORTHWHILE)

    def started(self, position: int) -> None:
        super().started(position)
        if self._fitted:
            self._fitted.expect(position)

    def finished(self, position: int, time: float) -> None:
        super().finished(position, time)
        self._fitted = None

    def _draw(self) -> int:
        drawn = self.rng.choice(np.flatnonzero(self.open), _DRAWS)
        return int(drawn[self._blind_bias[drawn].argmin()])

    @cached_property
    def _blind_bias(self) -> np.ndarray:
        """With no cost model it favours the middle, as people centre a knob's range on what should work."""
        return self._bias + np.square(self.space.features).sum(axis=1)

    @cached_property
    def _bias(self) -> np.ndarray:
        return self.space.oddness * (_ODDNESS_PENALTY if self.priors.costs is None else 0)

    def _posterior(self) -> Posterior:
        if not self._fitted:
            self._fitted = _fit(self._surrogate, self.times, speed_scores)
            for position in self.pending:
                self._fitted.expect(position)
        return self._fitted

    def _lower_bounds(self, deviations: float) -> np.ndarray:
        posterior = self._posterior()
        return np.where(self.open, posterior.mean - deviations * np.sqrt(posterior.variance), np.inf)

    @cached_property
    def _surrogate(self) -> Surrogate:
        space, costs, related = self.space, self.priors.costs, self.priors.related
        modelled = [] if costs is None else [normal_scores(costs)]
        cold_model = partial(Surrogate, space, self._bias if modelled else self._blind_bias, modelled)
        if not related:
            return cold_model()
        learnt = [warm_start.hint(_fit(cold_model(), times, rank_scores)) for times in related]
        return Surrogate(space, self._bias, [*modelled, *learnt], warm_started=True)


def _fit(
    surrogate: Surrogate, times: Mapping[int, float], scores: Callable[[np.ndarray], np.ndarray]
) -> Posterior:
    return surrogate.fit(np.array(list(times)), scores(np.array(list(times.values()))))
