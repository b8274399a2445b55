"""An engine's MoE kernel as an operator. A bucket is one layer at one token count."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tuner.integrations.engines import space
from tuner.integrations.engines.engine import Engine
from tuner.spec.config import Config, config_key
from tuner.spec.device import Device
from tuner.spec.errors import InputError
from tuner.spec.implementation import SharedWarmup
from tuner.spec.operator import Case, Launch, Operator, Tensors
from tuner.spec.outline import digest, outline
from tuner.spec.problem import Bucket, Field, Problem

if TYPE_CHECKING:
    import torch

MAX_TOKENS = 1 << 18
_FP8_TOLERANCE = 3 * 2**-7
"""This is bf16's tolerance. It holds for fp16 results too, as Hopper sums FP8 products with few bits."""


class EngineMoe(Operator):
    """`defenders` are the configs that the engine could run for each problem, with its own choice first."""

    fields = (
        Field("device_name", str),  # As the engine's file names spell it.
        Field("experts", maximum=1 << 16),  # On one rank, as is the width.
        Field("top_k", maximum=1 << 16),
        Field("hidden"),
        Field("width"),
        Field("tokens", maximum=MAX_TOKENS, bucketed=True),
        Field("dtype", str, "bf16", ("bf16", "fp16")),
        Field("weights", str, "plain", ("plain", "e4m3", "int4")),
        Field("group", default=0, minimum=0),
        Field("zero_points", bool, False),
        Field("gated", bool, True),
        Field("bias", bool, False),
        Field("shared", default=0, minimum=0),  # How many of the experts, and of top_k, every token takes.
        Field("ep", default=1, maximum=1 << 16),
    )
    timed_scenarios = ("skewed", "even")
    compilers = ("triton",)

    def __init__(self, engine: Engine, defenders: Iterable[tuple[Problem, Sequence[Config]]] = ()) -> None:
        self.engine, self.name = engine, f"{engine.name}_moe"
        self._defenders = {self.bucket(problem).key: configs for problem, configs in defenders}
        self.sources = tuple(f"{__package__}.{one}" for one in ("engine", engine.name, "inputs", "routing"))

    def source_hash(self) -> str:
        """Of the engine only its kernel's file counts, as that imports nearly all the rest."""
        return _identity(super().source_hash(), self.engine.source(self.engine.kernel_module).text)

    def normalize(self, problem: dict[str, Any]) -> None:
        if not problem["shared"] < problem["top_k"] <= problem["experts"] * problem["ep"]:
            raise InputError(f"top_k={problem['top_k']} is not allowed: a token's experts must be distinct")
        group = problem["group"]
        if problem["weights"] == "int4" and (
            not group or problem["hidden"] % group or problem["width"] % group
        ):
            raise InputError(
                f"int4 groups of {group} do not divide hidden={problem['hidden']} and one rank's "
                f"width={problem['width']}: use --ep, or fewer ranks"
            )

    def bounds(self, field: str, size: int) -> tuple[int, int]:
        return size, size

    def defenders(self, bucket: Bucket, device: Device) -> Sequence[Config]:
        return self._defenders.get(bucket.key, ())

    def configs(self, bucket: Bucket, device: Device) -> list[Config]:
        searched = (self.engine.completed(one, bucket.upper) for one in space.configs(bucket.upper, device))
        defenders = self.defenders(bucket, device)
        return [*defenders, *(config for config in searched if config not in defenders)]

    def ranked(self, bucket: Bucket, device: Device) -> list[Config]:
        """The engine's own choice stands for the heuristic's, so it is what gains are measured against."""
        own = self.defenders(bucket, device)[:1]
        return sorted(super().ranked(bucket, device), key=lambda config: config not in own)

    def cost(self, config: Config, problem: Problem, device: Device) -> float:
        return space.cost(config, problem, device)

    def case(self, problem: Problem, scenario: str, tensors: Tensors) -> Case:
        from tuner.integrations.engines import inputs

        import_module(self.engine.kernel_module)  # This takes seconds, which no candidate should answer for.
        heights = [{"BLOCK_SIZE_M": rows} for rows in space.KNOBS["BLOCK_SIZE_M"]]
        configs = [*heights, *self._defenders.get(self.bucket(problem).key, ())]
        return inputs.make_case(self.engine, problem, scenario, tensors, configs)

    def reference(self, problem: Problem, args: Mapping[str, Any]) -> Mapping[str, Any]:
        from tuner.integrations.engines import inputs

        return inputs.reference(problem, args)

    def decode(self, output: str, args: Mapping[str, Any]) -> torch.Tensor:
        from tuner.integrations.engines import inputs

        return inputs.decode(output, args)

    def tolerance(self, problem: Problem, output: str) -> float | None:
        return _FP8_TOLERANCE if problem["weights"] == "e4m3" else None

    def warmup(self, config: Config, problem: Problem, device: Device) -> Callable[[], None] | None:
        if device.is_cpu:
            return None
        layer = [value for name, value in sorted(problem.items()) if name != "tokens"]
        key = repr((config_key(config), layer, self.engine.specialisation(problem, config["BLOCK_SIZE_M"])))
        return SharedWarmup(key, partial(_compile, self.engine, config, problem, device))

    def bind(self, config: Config, problem: Problem, device: Device, compiled: Any) -> Launch:
        from tuner.integrations.engines import inputs

        return partial(inputs.run, self.engine, config, problem)


@cache
def _identity(ours: str, theirs: bytes) -> str:
    return digest(" ".join([ours, *(one.digest for one in outline(theirs).statements)]).encode())[:16]


def _compile(engine: Engine, config: Config, problem: Problem, device: Device) -> None:
    from tuner.integrations.engines.launches import compile_ahead

    compile_ahead(engine, config, problem, device)
