"""A config is one setting of an operator's knobs."""

import json
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from itertools import product
from typing import Any

Config = Mapping[str, Any]
"""Knob name to a number, string, boolean, None, enum member or tuple of these."""


def grid(**knobs: Iterable[Any]) -> Iterator[dict[str, Any]]:
    """Every combination of the given knob values."""
    for values in product(*knobs.values()):
        yield dict(zip(knobs, values, strict=True))


def to_json(config: Config) -> dict[str, Any]:
    """The config as JSON data: tuples become lists and enum members their names."""
    return {knob: _plain(value) for knob, value in config.items()}


def config_key(config: Config) -> str:
    """One text for a config, the same before and after a trip through JSON."""
    return json.dumps(to_json(config), sort_keys=True, separators=(",", ":"))


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return value
