"""A problem is one value for each of an operator's fields; a bucket is the problems that share a winner."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tuner.spec.errors import InputError

Value = int | str | bool
Problem = Mapping[str, Any]
MAX_SIZE = 2**40


@dataclass(frozen=True)
class Field:
    """One part of an operator's key. Without a default it must be given."""

    name: str
    kind: type[int] | type[str] | type[bool] = int
    default: Value | None = None
    choices: tuple[Value, ...] = ()
    minimum: int = 1
    maximum: int = MAX_SIZE
    bucketed: bool = False

    def read(self, given: object) -> Value:
        """The field's value, from a Python value or from text as typed in a shape or a URL."""
        value = self._from_text(given.strip()) if isinstance(given, str) else given
        if (
            not isinstance(value, int | str)
            or type(value) is not self.kind
            or (self.choices and value not in self.choices)
            or (type(value) is int and not self.minimum <= value <= self.maximum)
        ):
            raise InputError(f"{self.name}={given!r:.60} is not allowed: give {self.allowed}")
        return value

    @property
    def allowed(self) -> str:
        if self.choices:
            return "one of " + ", ".join(map(str, self.choices))
        whole = f"a whole number from {self.minimum} to {self.maximum}"
        return {int: whole, bool: "true or false", str: "text"}[self.kind]

    def _from_text(self, text: str) -> Value:
        if self.kind is bool:
            return {"true": True, "1": True, "false": False, "0": False}.get(text.lower(), text)
        if self.kind is int and text.isdecimal() and len(text) < 20:
            return int(text)
        return text


@dataclass(frozen=True)
class Bucket:
    """Exact field values, and for each bucketed field its (name, lowest, highest) size, both included."""

    exact: tuple[tuple[str, Value], ...]
    ranges: tuple[tuple[str, int, int], ...]

    def at(self, fraction: float) -> Problem:
        """The problem this far through the bucket: 0 is its lower edge and 1 its upper."""
        sizes = {name: high - int((high - low) * (1 - fraction)) for name, low, high in self.ranges}
        return {**dict(self.exact), **sizes}

    @cached_property
    def lower(self) -> Problem:
        return self.at(0)

    @cached_property
    def upper(self) -> Problem:
        return self.at(1)

    @cached_property
    def key(self) -> str:
        return json.dumps(self.to_json(), sort_keys=True, separators=(",", ":"))

    def fits(self, fields: Mapping[str, str]) -> bool:
        """Whether some problem of the bucket has these values, given as text."""
        exact = {name: str(value).lower() for name, value in self.exact}
        sizes = {name: range(low, high + 1) for name, low, high in self.ranges}
        return all(
            Field(name, minimum=0).read(text) in sizes[name]
            if name in sizes
            else exact.get(name) == text.lower()
            for name, text in fields.items()
        )

    def to_json(self) -> dict[str, Any]:
        return {**dict(self.exact), **{name: [low, high] for name, low, high in self.ranges}}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Bucket":
        items = sorted(data.items())
        return cls(
            tuple((name, value) for name, value in items if not isinstance(value, list)),
            tuple((name, value[0], value[1]) for name, value in items if isinstance(value, list)),
        )


def require_fields(op: str, names: Iterable[str], shape: Mapping[str, object]) -> None:
    if missing := [name for name in names if name not in shape]:
        raise InputError(f"the shape of {op} lacks {', '.join(missing)}: add name=value for each")


def power_of_two_bounds(size: int) -> tuple[int, int]:
    high = 1 << max(size - 1, 0).bit_length()
    return high // 2 + 1, high


def parse_shape(text: str) -> dict[str, str]:
    """Split `experts=128,k=2048` into its fields, still as text."""
    shape: dict[str, str] = {}
    for part in filter(None, map(str.strip, text.split(","))):
        name, equals, value = map(str.strip, part.partition("="))
        if not (name and equals and value):
            raise InputError(f"{part!r:.60} is not name=value: write a shape like rows=4096,k=2048")
        if name in shape:
            raise InputError(f"the shape gives {name} twice: keep one")
        shape[name] = value
    return shape
