"""Finds the tensors inside a call's arguments and results, whatever containers hold them."""

from collections import deque
from collections.abc import Iterator, Mapping, ValuesView
from dataclasses import fields, is_dataclass
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

LEAF = object()
"""What stands for a tensor in a `structure`."""
_SEQUENCES = (list, tuple, deque, set, frozenset, ValuesView)


def children(value: Any) -> dict[Any, Any] | None:
    """A container's items in order, by key, field name or position. Anything else gives None."""
    if isinstance(value, Tensor | Enum | ModuleType | type):
        return None
    # A Triton launch returns its compiled kernel, whose fields differ between configs that are both right.
    if str(type(value).__module__).startswith("triton.compiler."):
        return None
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if isinstance(value, _SEQUENCES):
        return dict(enumerate(value))
    if holds_objects(value):
        return dict(enumerate(value.flat))
    if is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in fields(value)}
    if callable(value) and not isinstance(value, nn.Module):  # A function's globals are no argument.
        held = getattr(value, "__dict__", {}).items()
        return {name: item for name, item in held if isinstance(item, Tensor)} or None
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    return {**{name: getattr(value, name, None) for name in slots}, **getattr(value, "__dict__", {})} or None


def holds_objects(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def leaves(value: Any, name: str, _ancestors: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Everything in `value` that is no container, with a path such as `state.keys[0]`."""
    if (items := children(value)) is None:
        yield name, value
    elif id(value) not in _ancestors:
        for key, item in items.items():
            yield from leaves(item, _path(name, key), (*_ancestors, id(value)))


def tensors_in(value: Any, name: str = "") -> dict[str, Tensor]:
    """The tensors in `value`, by their paths from `name`."""
    return {path: leaf for path, leaf in leaves(value, name) if isinstance(leaf, Tensor)}


def structure(value: Any) -> Any:
    """The value's containers as dicts, with `LEAF` in place of all else but None."""
    if (items := children(value)) is None:
        return None if value is None else LEAF
    return {key: structure(item) for key, item in items.items()}


def align(pattern: Any, value: Any, name: str = "") -> dict[str, Any] | None:
    """For the path of each leaf of a `structure`, what lies there in `value`. None if they do not fit.

    Items are matched by name where `value` has those names, and otherwise by position, so a dict can
    describe a dataclass or a tuple. Nothing is matched with a None in the pattern.
    """
    given = children(value)
    if pattern is None:
        return {}
    if pattern is LEAF:
        return {name: value} if given is None and value is not None else None
    if given is None:
        return None
    named = all(isinstance(key, str) for key in pattern) and pattern.keys() <= given.keys()
    if isinstance(value, Mapping) or (pattern and named):
        items = [given.get(key) for key in pattern]
    elif len(pattern) == len(given):
        items = list(given.values())
    else:
        return None
    found: dict[str, Any] = {}
    for (key, part), item in zip(pattern.items(), items, strict=True):
        if (inner := align(part, item, _path(name, key))) is None:
            return None
        found |= inner
    return found


def _path(name: str, key: Any) -> str:
    if isinstance(key, str) and key.isidentifier():
        return f"{name}.{key}" if name else key
    return f"{name}[{key!r}]" if name or not isinstance(key, str) else key
