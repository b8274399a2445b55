"""The named arguments of a function: each tensor's shape, number format and role, and the other values.

Shapes and formats are written with the names of *facts*. A call's facts are the size of each labelled
dimension, the value of each option, each tensor's format as `x.dtype`, and whatever `derived` makes of these.
"""

from collections import namedtuple
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any

Facts = dict[str, Any]
LEADING = "..."
"""A first label that starts so stands for any number of dimensions. Its fact is their sizes."""


class Role(Enum):
    READ = auto()
    WRITTEN = auto()
    """The caller says where. If it is optional and left out, the function makes it and returns it."""
    BOTH = auto()
    RETURNED = auto()
    """The function always makes it."""


@dataclass(frozen=True)
class Array:
    """A tensor argument."""

    name: str
    shape: tuple[str, ...]
    """A label for each dimension. Dimensions with one label must be equal."""
    formats: tuple[str, ...]
    """Those that it may have, each by name or as a fact. A result has the first."""
    role: Role = Role.READ
    _: KW_ONLY
    optional: bool = False
    when: str | None = None
    """A result is made only where this fact is true."""
    through: str | None = None
    """The index tensor that picks its rows. Where that is given, it may have any number of them."""
    any_strides: bool = False
    """Whether its strides and alignment play no part in choosing a launch."""
    listed: bool = False
    """Whether it is a list of like tensors, in place of one that stacks them along the first dimension."""
    shown_as: str | None = None
    """Its name in errors, if callers know it by another."""
    note: str | None = None
    """The fact whose text ends an error about its shape or type, where converting it would not help."""

    @property
    def is_written(self) -> bool:
        """Whether the function writes to the caller's tensor, where one is given."""
        return self.role in (Role.WRITTEN, Role.BOTH)

    @property
    def is_result(self) -> bool:
        return self.role is Role.RETURNED or (self.role is Role.WRITTEN and self.optional)


@dataclass(frozen=True)
class Option:
    """Any other argument."""

    name: str
    schema: str
    """Its type as `torch.library` writes it, such as `bool`, `str?` or `float[]`."""
    default: Any = None
    keyed: bool = True
    """Whether its value plays a part in choosing a launch. If not, it is only passed on."""


@dataclass(frozen=True)
class Signature:
    name: str
    arrays: tuple[Array, ...]
    options: tuple[Option, ...] = ()
    _: KW_ONLY
    batch: str | None = None
    """The label of a first dimension whose sizes from 2ᵏ⁻¹ + 1 to 2ᵏ share a launch. Without one, none do."""
    derived: Mapping[str, Callable[[Facts], Any]] = field(default_factory=dict)
    """Facts that follow from others. A rule is tried until those that it reads are known, and may raise."""
    record: Any = None
    """The named tuple that a launch takes, if several signatures share one. Its other fields are None."""
    in_place: bool = False
    """Whether a written tensor may lie exactly on a read one. Any other overlap costs a copy."""
    shown_as: str | None = None
    """The function's name in errors, if callers know it by another."""

    @cached_property
    def by_name(self) -> dict[str, Array]:
        return {array.name: array for array in self.arrays}

    @cached_property
    def call(self) -> Any:
        """The named tuple of all arguments, and last of a forced config as JSON."""
        defaults = dict.fromkeys(self.by_name) | {option.name: option.default for option in self.options}
        return namedtuple("Call", [*defaults, "config"], defaults=[*defaults.values(), None])

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        """The arguments that are no results, which the torch op takes."""
        results = {array.name for array in self.arrays if array.is_result}
        return tuple(name for name in self.call._fields if name not in results)

    def complete(self, facts: Facts) -> Facts:
        """Add, in place, the derived facts that these allow."""
        for name, rule in self.derived.items():
            if name not in facts:
                with suppress(KeyError):
                    facts[name] = rule(facts)
        return facts

    def resized(self, facts: Facts, size: int) -> Facts:
        """The facts of a like call, whose batch has this size."""
        facts = facts | {self.batch: size} if self.batch else facts
        for name, rule in self.derived.items():
            with suppress(KeyError):
                facts[name] = rule(facts)
        return facts

    def results(self, facts: Facts) -> list[Array]:
        return [one for one in self.arrays if one.is_result and (one.when is None or facts[one.when])]


def sizes_of(labels: tuple[str, ...], facts: Facts) -> tuple[Any, ...]:
    groups = [facts[label] if label.startswith(LEADING) else [facts[label]] for label in labels]
    return tuple(size for group in groups for size in group)


def shape_of(array: Array, facts: Facts) -> tuple[Any, ...]:
    return sizes_of(array.shape, facts)


def formats_of(array: Array, facts: Facts) -> list[str]:
    return list(dict.fromkeys(facts.get(name, name) for name in array.formats))
