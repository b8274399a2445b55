"""Configs as rows of numbers."""

from collections.abc import Sequence

import numpy as np

from tuner.spec.config import Config, to_json


def knob_columns(configs: Sequence[Config]) -> dict[str, list]:
    rows = []
    for config in configs:
        row = {}
        for knob, value in to_json(config).items():
            if isinstance(value, list):
                row.update(
                    {f"{knob}[{i}]": repr(v) if isinstance(v, list) else v for i, v in enumerate(value)}
                )
            else:
                row[knob] = value
        rows.append(row)
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def encode(configs: Sequence[Config]) -> np.ndarray:
    """One row for each config, with every column from 0 to 1."""
    columns = [np.zeros(len(configs))]
    for values in knob_columns(configs).values():
        x = np.array([v if isinstance(v, int | float) else np.nan for v in values], dtype=float)
        known = np.isfinite(x)
        if known.any():
            x = np.log2(x) if x[known].min() > 0 else np.log2(x - x[known].min() + 1)
            columns += [np.where(known, x, x[known].mean()), (x % 1 == 0) | ~known]
        for other in dict.fromkeys(v for v in values if not isinstance(v, int | float)):
            columns.append(np.array([v == other for v in values]))
    x = np.column_stack(columns).astype(float)
    x = x[:, np.ptp(x, axis=0) > 0]
    return (x - x.min(axis=0)) / np.ptp(x, axis=0)
