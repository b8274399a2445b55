"""A Gaussian process that predicts how an unmeasured config would rank among the measured ones."""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

# Log-normal priors, as (median, deviation of the logarithm). Scores have unit variance.
_RELEVANCE, _AMPLITUDE, _NOISE = (0.6, 0.7), (1.0, 0.5), (0.05, 1.0)
_TREND_VARIANCE = 0.1
# The weight of the hints, before the trials correct it.
_TRUST, _TRUST_VARIANCE = 0.8, 0.05
_MOST_POINTS = 192
_QUANTILES = np.linspace(-5, 5, 201)
_PROBABILITIES = np.array([NormalDist().cdf(z) for z in _QUANTILES])


def normal_scores(values: np.ndarray) -> np.ndarray:
    """Ranks on the scale of a unit normal, so that a failure or a very slow config counts only as last."""
    _, level, counts = np.unique(values, return_inverse=True, return_counts=True)
    below = (counts.cumsum() - counts / 2) / len(values)
    return np.interp(below, _PROBABILITIES, _QUANTILES)[level]


def _matern(squares: np.ndarray) -> np.ndarray:
    """The Matérn-5/2 correlation at these squared distances, which it overwrites."""
    distance = np.sqrt(np.abs(squares, out=squares), out=squares)
    value = distance * (1 / 3)
    value += 1
    value *= distance
    value += 1
    value *= np.exp(np.negative(distance, out=distance), out=distance)
    return value


class Surrogate:
    """score = the hints' mean + a linear trend + a Matérn process with a relevance for each feature.

    A hint is another opinion on every config, as scores. The trend learns how far each is to be trusted.
    """

    def __init__(self, features: np.ndarray, hints: Sequence[np.ndarray] = ()) -> None:
        self._prior = _TRUST * np.mean(hints, axis=0) if hints else np.zeros(len(features))
        self._inputs = np.column_stack([features, *(hint / 5 for hint in hints)])
        self._trends = np.column_stack(
            [features * _TREND_VARIANCE**0.5, *(hint * _TRUST_VARIANCE**0.5 for hint in hints)]
        )
        priors = np.array([*[_RELEVANCE] * self._inputs.shape[1], _AMPLITUDE, _NOISE])
        self._centres, self._spreads = np.log(priors[:, 0]), priors[:, 1]
        self._logs = self._centres.copy()
        self._tuned_on = 0

    def fit(self, positions: np.ndarray, times: np.ndarray) -> "Posterior":
        """The belief after these times, of which failures are infinite."""
        scores = normal_scores(times)
        if len(times) > _MOST_POINTS:  # The best, and an even sample of the rest.
            half = _MOST_POINTS // 2
            ranks = np.r_[:half, np.linspace(half, len(times) - 1, half).astype(int)]
            kept = np.argsort(times)[ranks]
            positions, scores = positions[kept], scores[kept]
        prior = self._prior - self._prior[positions].mean()
        trends = self._trends - self._trends[positions].mean(axis=0)
        residuals = scores - prior[positions]
        if len(times) > 1.1 * self._tuned_on:
            self._tune(self._inputs[positions], trends[positions], residuals)
            self._tuned_on = len(times)
        *relevance, amplitude, noise = np.exp(self._logs)
        inputs = self._inputs * np.sqrt(5 * np.array(relevance))
        return Posterior(inputs, trends, float(amplitude), float(noise), prior, positions, residuals)

    def _tune(self, inputs: np.ndarray, trends: np.ndarray, residuals: np.ndarray) -> None:
        """Climb the posterior density of the hyperparameters by Rprop, from where the last fit ended."""
        count = len(inputs)
        gaps = 5 * np.square(inputs[:, None] - inputs).reshape(count * count, -1)
        linear, identity = trends @ trends.T, np.eye(count)
        steps, last = np.full(len(self._logs), 0.25), np.zeros(len(self._logs))
        for _ in range(10):
            values = np.exp(self._logs)
            relevance, amplitude, noise = values[:-2], values[-2], values[-1]
            squares = (gaps @ relevance).reshape(count, count)
            distance = np.sqrt(squares)
            smooth = amplitude * _matern(squares)
            inverse = np.linalg.inv(smooth + linear + noise * identity)
            weights = inverse @ residuals
            pull = (np.outer(weights, weights) - inverse) / 2  # The likelihood's slope in the covariance.
            slope = -amplitude / 6 * (1 + distance) * np.exp(-distance)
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
        trends: np.ndarray,
        amplitude: float,
        noise: float,
        prior: np.ndarray,
        positions: np.ndarray,
        residuals: np.ndarray,
    ) -> None:
        inputs, self._trends = inputs.astype(np.float32), trends.astype(np.float32)
        self._amplitude, self._noise = amplitude, noise + 1e-3  # Above single precision's error.
        norms = np.einsum("ij,ij->i", inputs, inputs)
        # One product of these two gives squared distances.
        self._left = np.column_stack([-2 * inputs, norms, np.ones_like(norms)])
        self._right = np.vstack([inputs.T, np.ones_like(norms), norms])
        covariance = self._covariance(positions)  # (measured, configs)
        measured = covariance[:, positions] + self._noise * np.eye(len(positions))
        whiten = np.linalg.inv(np.linalg.cholesky(measured))
        self._explained = [whiten.astype(np.float32) @ covariance]
        explained = self._explained[0]
        self.mean = prior + (whiten @ residuals).astype(np.float32) @ explained
        total = amplitude + np.einsum("ij,ij->i", self._trends, self._trends)
        self.variance = np.maximum(total - np.einsum("ij,ij->j", explained, explained), 0)

    def expect(self, position: int) -> None:
        """Count a pending config as measured at its mean, which steers the next choice away from it."""
        row = self._covariance(np.array([position]))
        for explained in self._explained:
            row -= explained[:, position] @ explained
        row /= np.sqrt(self.variance[position] + self._noise)
        self._explained.append(row)
        self.variance = np.maximum(self.variance - np.square(row[0]), 0)

    def _covariance(self, positions: np.ndarray) -> np.ndarray:
        covariance = _matern(self._left[positions] @ self._right)
        covariance *= self._amplitude
        covariance += self._trends[positions] @ self._trends.T
        return covariance
