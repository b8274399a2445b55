"""What the cost models share: a router's likely load, and how limits combine."""

from functools import lru_cache
from math import ceil, exp
from statistics import NormalDist, fmean

# Shares of the experts, and the load of each over the mean, for a log-normal router. The tail is cut finer.
_SHARES = (0.3, 0.3, 0.2, 0.13, 0.05, 0.02)
_POPULARITY = [exp(0.8 * NormalDist().inv_cdf(sum(_SHARES[:i]) + s / 2)) for i, s in enumerate(_SHARES)]
_MEAN = sum(share * load for share, load in zip(_SHARES, _POPULARITY, strict=True))
_BLEND = 6.0
"""The p of the p-norm that combines limits."""
_SPREAD = 0.08
"""How far routing moves the number of tiles either way."""


@lru_cache(maxsize=256)
def expert_classes(experts: int, rows: int, height: int) -> list[tuple[float, int, float]]:
    """Classes of the experts that get rows: how many they are, and the row tiles and the rows of each."""
    if rows <= max(2, experts // 8):  # One or two tokens, whose experts are distinct.
        return [(min(rows, experts), 1, 1.0)]
    classes = []
    for share, popularity in zip(_SHARES, _POPULARITY, strict=True):
        mean = rows / experts * (popularity / _MEAN if experts > 1 else 1)
        active = 1 - exp(-mean)
        classes.append((share * experts * active, ceil(mean / active / height), mean / active))
    return classes


def likely_waves(tiles: float, blocks: int, mean_rows: float) -> float:
    """The mean number of whole waves over routings. The experts of the fewest rows are all distinct."""
    steps = (0,) if mean_rows < 0.5 else (-1, -0.5, 0, 0.5, 1)
    return fmean(ceil(tiles * (1 + _SPREAD * step) / blocks) for step in steps)


def blend(*limits: float) -> float:
    """A soft maximum: two limits that are close together cost more than either."""
    return float(sum(limit**_BLEND for limit in limits) ** (1 / _BLEND))
