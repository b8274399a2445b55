"""A Gaussian process that predicts how an unmeasured config would compare with the measured ones."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from tuner.search.space import Space


class _LogNormal(NamedTuple):
    """The prior of a hyperparameter."""

    median: float
    log_deviation: float


class _InputKind(NamedTuple):
    """How much one kind of input counts: in the smooth term's squared distances, and in the linear trend."""

    distance_weight: float
    slope_variance: float


# The priors are for scores of unit variance.
_RELEVANCE = _LogNormal(median=0.6, log_deviation=0.8)
_AMPLITUDE = _LogNormal(median=1.7, log_deviation=0.5)
_NOISE = _LogNormal(median=0.1, log_deviation=1.0)
# What differs from a related search often hangs on a few knobs, so there the relevances may spread further.
_WARM_RELEVANCE = _LogNormal(median=0.6, log_deviation=1.6)

_FEATURE = _InputKind(distance_weight=1.0, slope_variance=0.08)
_LEVEL = _InputKind(distance_weight=0.25, slope_variance=0.0)
_OFF_POWER = _InputKind(distance_weight=0.0, slope_variance=0.16)
_HINT = _InputKind(distance_weight=0.04, slope_variance=0.03)

# This is the weight of the hints, before the trials correct it.
_TRUST = 0.9
_SPEED_POWER = 3.5
# The fastest configs often nearly exhaust a resource, so they lie beside failures. If a failure ranked last,
# it would drive the search away from them. It counts as slower than this share of the working configs.
_FAILURE_QUANTILE = 0.75
# A fit takes cubic time, so it uses at most this many results.
_MOST_POINTS = 192
# The hyperparameters are tuned again once the results have grown by this factor, in this many steps.
_RETUNE_GROWTH, _TUNING_STEPS = 1.1, 10
_QUANTILES = np.linspace(-5, 5, 201)
_PROBABILITIES = np.array([NormalDist().cdf(z) for z in _QUANTILES])


def normal_scores(values: np.ndarray) -> np.ndarray:
    """Ranks on the scale of a unit normal, so that a very slow config counts only as last."""
    _, level, counts = np.unique(values, return_inverse=True, return_counts=True)
    below = (counts.cumsum() - counts / 2) / len(values)
    return np.interp(below, _PROBABILITIES, _QUANTILES)[level]


def rank_scores(times: np.ndarray) -> np.ndarray:
    """Only the order of the times counts, so these scores tell the slower configs apart too."""
    return normal_scores(_without_failures(times))


def speed_scores(times: np.ndarray) -> np.ndarray:
    """A power of the speed, which stretches the gaps among the fast configs and makes the slow ones alike."""
    scores = -((times.min() / _without_failures(times)) ** _SPEED_POWER)
    return (scores - scores.mean()) / (scores.std() + 1e-6)


def _without_failures(times: np.ndarray) -> np.ndarray:
    working = np.isfinite(times)
    ordered = np.sort(times[working])
    return np.where(working, times, 1.001 * ordered[math.ceil(_FAILURE_QUANTILE * (len(ordered) - 1))])


class Surrogate:
    """score = bias + the hints' mean + a linear trend + a smooth term with a relevance for each feature.

    A hint is another opinion on every config, as scores. The trend learns how far each is to be trusted.
    The smooth term's correlation is 1 / (1 + squared distance), and any two values of a feature are some way
    apart. Otherwise the ends of every range would be the least certain, which sends a search to the corners
    of the space, where many configs fail.
    """

    def __init__(
        self, space: Space, bias: np.ndarray, hints: Sequence[np.ndarray], *, warm_started: bool = False
    ) -> None:
        self._prior = bias + _TRUST * np.mean(hints, axis=0) if hints else bias
        # A feature and its levels share one relevance, which `index` names.
        features = list(enumerate(space.features.T))
        rows = [(feature, index, *_FEATURE) for index, feature in features]
        rows += [(level, index, *_LEVEL) for index, levels in enumerate(space.levels) for level in levels]
        rows += [(flags, 0, *_OFF_POWER) for flags in space.off_powers]
        rows += [(hint, index, *_HINT) for index, hint in enumerate(hints, len(features))]
        inputs, indices, weights, variances = zip(*rows, strict=True)
        self._inputs = np.array(inputs, dtype=np.float32)  # (rows, configs)
        self._weights = np.array(weights)[:, None] * np.eye(len(features) + len(hints))[list(indices)]
        self._trend_variances = np.array(variances, dtype=np.float32)
        relevance = _WARM_RELEVANCE if warm_started else _RELEVANCE
        priors = [*[relevance] * self._weights.shape[1], _AMPLITUDE, _NOISE]
        self._centres = np.log([prior.median for prior in priors])
        self._spreads = np.array([prior.log_deviation for prior in priors])
        self._logs = self._centres.copy()  # These are the logarithms of the hyperparameters, in that order.
        self._tuned_on = 0

    def fit(self, positions: np.ndarray, scores: np.ndarray) -> "Posterior":
        count = len(scores)
        if count > _MOST_POINTS:  # It keeps the best, and an even sample of the rest.
            half = _MOST_POINTS // 2
            ranks = np.r_[:half, np.linspace(half, count - 1, half).astype(int)]
            kept = np.argsort(scores)[ranks]
            positions, scores = positions[kept], scores[kept]
        prior = self._prior - self._prior[positions].mean()
        inputs = self._inputs - self._inputs[:, positions].mean(axis=1, keepdims=True)
        residuals = scores - prior[positions]
        if count > _RETUNE_GROWTH * self._tuned_on:
            self._tune(inputs[:, positions].T.astype(float), residuals)
            self._tuned_on = count
        *relevance, amplitude, noise = np.exp(self._logs).tolist()
        scales = (self._weights @ relevance).astype(np.float32)
        return Posterior(inputs, scales, self._trend_variances, amplitude, noise, prior, positions, residuals)

    def _tune(self, inputs: np.ndarray, residuals: np.ndarray) -> None:
        """Climb the posterior density of the hyperparameters by Rprop, from where the last fit ended."""
        count = len(inputs)
        gaps = np.square(inputs[:, None] - inputs).reshape(count * count, -1) @ self._weights
        linear, identity = inputs * self._trend_variances @ inputs.T, np.eye(count)
        steps, last = np.full(len(self._logs), 0.25), np.zeros(len(self._logs))
        for _ in range(_TUNING_STEPS):
            values = np.exp(self._logs)
            relevance, amplitude, noise = values[:-2], values[-2], values[-1]
            correlation = 1 / (1 + gaps @ relevance).reshape(count, count)
            smooth = amplitude * correlation
            inverse = np.linalg.inv(smooth + linear + noise * identity)
            weights = inverse @ residuals
            # This is the gradient of the log likelihood with respect to the covariance matrix.
            pull = (np.outer(weights, weights) - inverse) / 2
            slope = -smooth * correlation
            gradient = np.r_[
                (pull * slope).ravel() @ gaps * relevance, (pull * smooth).sum(), pull.trace() * noise
            ]
            gradient -= (self._logs - self._centres) / self._spreads**2
            steps = np.minimum(steps * np.where(gradient * last < 0, 0.5, 1.2), 1)
            self._logs += steps * np.sign(gradient)
            last = gradient


class Posterior:
    """The `mean` and `variance` of every config's score."""

    def __init__(
        self,
        inputs: np.ndarray,
        scales: np.ndarray,
        trend_variances: np.ndarray,
        amplitude: float,
        noise: float,
        prior: np.ndarray,
        positions: np.ndarray,
        residuals: np.ndarray,
    ) -> None:
        self._inputs, self._scales, self._trend_variances = inputs, scales, trend_variances
        self._amplitude, self._noise = amplitude, noise + 1e-3  # That much covers float32's rounding errors.
        self._norms, trend_variance = np.array([scales, trend_variances]) @ np.square(inputs)
        covariance = self._covariance(positions)  # (measured, configs)
        measured = covariance[:, positions] + self._noise * np.eye(len(positions))
        whiten = np.linalg.inv(np.linalg.cholesky(measured))
        self._explained = [whiten.astype(np.float32) @ covariance]
        explained = self._explained[0]
        self.mean = prior + (whiten @ residuals).astype(np.float32) @ explained
        self.variance = np.maximum(
            amplitude + trend_variance - np.einsum("ij,ij->j", explained, explained), 0
        )

    def expect(self, position: int) -> None:
        """Count a pending config as measured at its mean, which steers the next choice away from it."""
        row = self._covariance(np.array([position]))
        for explained in self._explained:
            row -= explained[:, position] @ explained
        row /= np.sqrt(self.variance[position] + self._noise)
        self._explained.append(row)
        self.variance = np.maximum(self.variance - np.square(row[0]), 0)

    def _covariance(self, positions: np.ndarray) -> np.ndarray:
        chosen = self._inputs[:, positions].T
        squares = -2 * self._scales * chosen @ self._inputs
        squares += self._norms
        squares += self._norms[positions, None] + 1
        covariance = np.divide(self._amplitude, squares, out=squares)
        covariance += self._trend_variances * chosen @ self._inputs
        return covariance
