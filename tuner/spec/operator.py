"""The declaration that makes a kernel tunable. Built-in operators use nothing beyond it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from tuner.spec.config import Config, config_key, to_json
from tuner.spec.device import Device, Work
from tuner.spec.errors import InputError
from tuner.spec.implementation import CuteKernel as CuteKernel
from tuner.spec.implementation import Implementation
from tuner.spec.implementation import Launch as Launch
from tuner.spec.problem import Bucket, Field, Problem, power_of_two_bounds, require_fields

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Case:
    """The arguments of one call, in the order that the launch takes them."""

    args: dict[str, Any]
    outputs: tuple[str, ...] = ()
    """The arguments that the launch writes. It may change no other, and returns any further results."""
    in_place: tuple[str, ...] = ()
    """Those of the outputs that it also reads."""
    work: Work | None = None
    record: Callable[..., Any] | None = None
    """If the launch takes its arguments as one named tuple, the type of that."""

    def call(self, launch: Launch) -> Callable[[], Any]:
        """The launch with these arguments filled in."""
        if self.record:
            return partial(launch, self.record(**self.args))
        return partial(launch, *self.args.values())


class Tensors(Protocol):
    """Makes a case's tensors on the device under test."""

    device: torch.device

    def generator(self, name: str) -> torch.Generator:
        """A CPU generator whose seed follows from `name`."""

    def normal(self, name: str, shape: Sequence[int], dtype: torch.dtype, std: float = 1.0) -> torch.Tensor:
        """Seeded random values. Equal requests may share one tensor, so never modify it."""

    def output(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """A contiguous tensor for the launch to write, between guard bands.

        Slice it for a strided output, or copy `normal` values into it for one that is changed in place.
        """


class Operator(Implementation):
    """Fields, inputs and a reference. Unless it lists others, it is its own one implementation."""

    fields: tuple[Field, ...]
    version: int = 1
    """Part of the key: raise it when old configs lose their meaning."""
    timed_scenarios: tuple[str, ...] = ("default",)
    """The search times the first; a winner must hold on all."""
    checked_scenarios: tuple[str, ...] = ()
    """Further inputs that a winner is only verified on."""

    @property
    def implementations(self) -> tuple[Implementation, ...]:
        return (self,)

    def implementation(self, config: Config) -> Implementation:
        """The one that runs this config."""
        return self

    @abstractmethod
    def case(self, problem: Problem, scenario: str, tensors: Tensors) -> Case:
        """Seeded inputs, and room for the outputs."""

    @abstractmethod
    def reference(self, problem: Problem, args: Mapping[str, Any]) -> Mapping[str, Any]:
        """The right value of each result, in float32 or better, leaving `args` unchanged.

        A name that is not among the case's outputs is one that the launch returns, alone or in a tuple.
        A value is a tensor, a container of them, or a function that yields a large tensor in pieces.
        """

    def tolerance(self, problem: Problem, output: str) -> float | None:
        """The error allowed in a row of this output, as a share of the row's scale. None suits its dtype."""
        return None

    def decode(self, output: str, args: Mapping[str, Any]) -> torch.Tensor:
        """What is held against the reference for this output, such as quantised values times their scales."""
        return args[output]

    def baseline(self, problem: Problem, device: Device) -> Launch | None:
        """The same call in stock PyTorch, for `tuner bench`. It returns its result."""
        return None

    def workload(self, device: Device) -> Iterable[Mapping[str, Any]]:
        """The shapes that a sweep tunes when it is given none."""
        return ()

    def defenders(self, bucket: Bucket, device: Device) -> Sequence[Config]:
        """Legal configs that are in every final and win a tie, so that no winner is slower than they are."""
        return ()

    def normalize(self, problem: dict[str, Any]) -> None:
        """Check fields against each other, and settle in place those that follow from others.

        A field that is deleted is left out of the key, so an operator can gain one and keep its winners.
        """
        return None

    def bounds(self, field: str, size: int) -> tuple[int, int]:
        """The lowest and highest size of the bucket that holds `size`. Zero counts as one."""
        return power_of_two_bounds(size)

    def problem(self, shape: Mapping[str, object]) -> Problem:
        """The checked, complete problem for a shape, be it a sweep's, a request's or a call's."""
        names = [field.name for field in self.fields]
        if unknown := [name for name in shape if name not in names]:
            raise InputError(
                f"{self.name} has no field {unknown[0]!r:.60}: its fields are {', '.join(names)}"
            )
        require_fields(self.name, (f.name for f in self.fields if f.default is None), shape)
        problem = {f.name: f.read(shape.get(f.name, f.default)) for f in self.fields}
        self.normalize(problem)
        return problem

    def bucket(self, problem: Problem) -> Bucket:
        fields = sorted((f for f in self.fields if f.name in problem), key=lambda field: field.name)
        return Bucket(
            tuple((f.name, problem[f.name]) for f in fields if not f.bucketed),
            tuple((f.name, *self.bounds(f.name, problem[f.name])) for f in fields if f.bucketed),
        )

    def ranked(self, bucket: Bucket, device: Device) -> list[Config]:
        """The legal configs, best first by cost over the bucket. The first is the heuristic's choice."""
        middle, upper = bucket.at(0.5), bucket.upper
        configs = sorted(
            self.configs(bucket, device),
            key=lambda config: self.cost(config, middle, device) * self.cost(config, upper, device),
        )
        if not configs:
            raise InputError(f"{self.name} has no legal config for {bucket.key} on {device.name}")
        return configs

    def restore(self, data: Config, bucket: Bucket, device: Device) -> Config | None:
        """The legal config that `data` stands for, with its tuples and enums back, or None."""
        plain, key = to_json(data), config_key(data)
        # Whole numbers are the same in JSON, so they rule most configs out before any is converted.
        numbers = {knob: value for knob, value in plain.items() if isinstance(value, int)}.items()
        matches = (config for config in self.configs(bucket, device) if numbers <= config.items())
        return next((config for config in matches if config_key(config) == key), None)
