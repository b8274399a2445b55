"""What a search takes over from a related one: configs to open with, and an opinion on all the others."""

import math
from collections.abc import Mapping

import numpy as np

from tuner.search.space import Space
from tuner.search.surrogate import Posterior, normal_scores

# The winners of a related search tend to be near copies, which teach little. So its configs are proposed by
# their score, less a reward for their distance from the earlier ones, plus a penalty for a better neighbour.
_DISTANCE_REWARD, _NEIGHBOUR_PENALTY, _MOST_LEADS = 2.3, 1.0, 100
# A related search's prediction for a config is moved this many standard deviations in the config's favour.
_BENEFIT_OF_DOUBT = 0.4
# Differences in its scores then shrink by this share among the fast configs, and grow by it among the slow.
_FLATTENING = 0.4


def hint(related: Posterior) -> np.ndarray:
    """What was slow elsewhere is slow here, but the order of the fast configs often changes."""
    scores = related.mean - _BENEFIT_OF_DOUBT * np.sqrt(related.variance)
    return scores + _FLATTENING * np.hypot(scores, 0.5)


def leads(space: Space, times: Mapping[int, float]) -> list[int]:
    """The configs of a related search in the order that they are worth trying, its winner first."""
    working = sorted((position for position in times if times[position] < math.inf), key=times.__getitem__)
    positions = working[:_MOST_LEADS]
    gaps = space.features[positions][:, None] - space.features[positions]
    has_better_neighbour = np.tril(np.count_nonzero(gaps, axis=2) <= 1, -1).any(axis=1)
    scores = normal_scores(np.arange(len(positions))) + _NEIGHBOUR_PENALTY * has_better_neighbour
    distances, order = np.linalg.norm(gaps, axis=2), [0]
    for _ in positions[1:]:
        scores[order] = math.inf
        order.append(int((scores - _DISTANCE_REWARD * distances[order].min(axis=0)).argmin()))
    return [positions[index] for index in order]
