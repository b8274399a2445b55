"""Configs as rows of numbers, so that similar configs lie close together."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tuner.spec.config import Config, config_key, to_json

_MOST_LABELS = 32
_MOST_LEVELS = 16
# Numbers up to this one tend to be counts, such as stages, for which odd values are as good as any.
_LARGEST_COUNT = 16
_WARP = 32


class Space(Sequence[Config]):
    """Distinct configs and their encoding, which several searches can share."""

    def __init__(self, configs: Sequence[Config]) -> None:
        self._configs = list(configs)
        self.positions = {config_key(config): i for i, config in enumerate(self._configs)}
        self._by_identity = {id(self._configs[i]): i for i in self.positions.values()}
        rows = [dict(_scalars("", to_json(config))) for config in self._configs]
        names = dict.fromkeys(name for row in rows for name in row)
        knobs = [[row.get(name) for row in rows] for name in names]
        columns = _varying(column for values in knobs for column in _features(values))
        self.features = _matrix([(c - c.min()) / np.ptp(c) - 0.5 for c in columns], len(rows))
        """(configs, features), each from -0.5 to 0.5."""
        self.levels = [_levels(feature) for feature in self.features.T]
        """For each feature, (values, configs): which configs have each of its values."""
        # The mantissa that `frexp` gives is 0.5 just for a power of two.
        self.off_powers = _varying(np.abs(np.frexp(_sizes(values))[0]) > 0.5 for values in knobs)
        """For each knob that has both kinds of number: 1 where a config's is no power of two."""
        self.oddness = sum((np.array(list(map(_oddness, values))) for values in knobs), np.zeros(len(rows)))
        """How far each config's sizes are from round ones."""

    def find(self, config: Config) -> int | None:
        """The position of a config, as declared or as JSON data. The space's own objects need no key."""
        position = self._by_identity.get(id(config))
        return self.positions.get(config_key(config)) if position is None else position

    def __len__(self) -> int:
        return len(self._configs)

    def __getitem__(self, position: Any) -> Any:
        return self._configs[position]


def _scalars(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The plain values within nested JSON data, each with its path."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _scalars(f"{name}/{key}", item)
    else:
        yield name, value


def _sizes(values: list[Any]) -> np.ndarray:
    """NaN stands for a value that is no number."""
    return np.array([value if isinstance(value, int | float) else np.nan for value in values], dtype=float)


def _features(values: list[Any]) -> Iterator[np.ndarray]:
    """A size acts through its logarithm; any other value is a label."""
    sizes = _sizes(values)
    sized = np.isfinite(sizes)
    if sized.any():
        least = sizes[sized].min()
        sizes[~sized] = least
        logs = np.log2(sizes if least > 0 else sizes - least + 1)
        yield np.where(sized, logs, logs[sized].mean())
    labels = Counter(value for value, is_size in zip(values, sized, strict=True) if not is_size)
    for label, _ in labels.most_common(_MOST_LABELS):
        yield np.array([value == label for value in values])


def _levels(feature: np.ndarray) -> np.ndarray:
    """A row for each of the feature's values. With very many it is a smooth scale, and gets no rows."""
    values = np.unique(feature)
    levels = values if len(values) <= _MOST_LEVELS else values[:0]
    return feature == levels[:, None]


def _oddness(value: Any) -> float:
    """Sizes like 96 and 192 are round: they fill whole warps, and their odd factor is at most 3."""
    if not isinstance(value, int) or value <= _LARGEST_COUNT:
        return 0.0
    odd_factor = value // (value & -value)
    return (value % _WARP > 0) + (math.log2(odd_factor) / 2 if odd_factor > 3 else 0.0)


def _varying(columns: Iterable[np.ndarray]) -> list[np.ndarray]:
    """Without the constant columns, and those that only repeat or negate another."""
    distinct = {(c != c[0] if c.dtype == bool else c).tobytes(): c.astype(float) for c in columns}
    return [column for column in distinct.values() if column.min() != column.max()]


def _matrix(columns: list[np.ndarray], rows: int) -> np.ndarray:
    """If nothing tells the configs apart, a constant feature leaves the model something to work on."""
    return np.array(columns or [np.zeros(rows)]).T
