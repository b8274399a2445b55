"""The declarations of the layer's own operators: `moe_sort` and `moe_combine`.

A slot is one of a token's `top_k` choices, and a row is that slot's place once they are sorted by expert.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tuner.kernels.moe.cute import CuteCombine, CuteSort
from tuner.kernels.moe.portable import PortableCombine, PortableSort
from tuner.kernels.moe.triton.implementation import TritonCombine, TritonSort
from tuner.spec.composite import CompositeOperator
from tuner.spec.device import Device
from tuner.spec.errors import InputError
from tuner.spec.operator import Case, Tensors
from tuner.spec.problem import Field, Problem

MAX_ROWS = 2**30
_SLOTS = (Field("tokens", minimum=0, maximum=MAX_ROWS, bucketed=True), Field("top_k", maximum=2**16))


class _LayerOperator(CompositeOperator):
    """A launch may assume that every tensor is contiguous, and that `y` and `out` start on 16 bytes."""

    def normalize(self, problem: dict[str, Any]) -> None:
        if problem["tokens"] * problem["top_k"] > MAX_ROWS:
            raise InputError(
                f"{problem['tokens']} tokens with top_k={problem['top_k']} make more than {MAX_ROWS} rows: "
                "pass fewer tokens at a time"
            )


class MoeSort(_LayerOperator):
    name = "moe_sort"
    fields = (
        Field("experts", maximum=2**16),
        *_SLOTS,
        Field("index_dtype", str, "int64", ("int64", "int32")),
    )
    timed_scenarios = ("skewed",)
    checked_scenarios = ("skipped",)

    def workload(self, device: Device) -> list[dict[str, int]]:
        return [{"experts": 128, "top_k": 8, "tokens": tokens} for tokens in (1, 256, 16384)]

    def case(self, problem: Problem, scenario: str, tensors: Tensors) -> Case:
        from tuner.kernels.moe.inputs import sort_case

        return sort_case(problem, scenario, tensors)

    def reference(self, problem: Problem, args: Mapping[str, Any]) -> Mapping[str, Any]:
        from tuner.kernels.moe import reference

        return reference.sort(args["index"], problem["experts"])


class MoeCombine(_LayerOperator):
    """The weights' type is read at run time, so one winner serves every router and the backward pass."""

    name = "moe_combine"
    fields = (*_SLOTS, Field("cols", maximum=2**24), Field("dtype", str, "bf16", ("bf16", "fp16")))
    timed_scenarios = ("weighted",)
    checked_scenarios = ("skipped", "unweighted")

    def workload(self, device: Device) -> list[dict[str, int]]:
        counts = (1, 32, 512) if device.is_cpu else (1, 256, 16384)
        return [{"top_k": 8, "cols": 2048, "tokens": tokens} for tokens in counts]

    def case(self, problem: Problem, scenario: str, tensors: Tensors) -> Case:
        from tuner.kernels.moe.inputs import combine_case

        return combine_case(problem, scenario, tensors)

    def reference(self, problem: Problem, args: Mapping[str, Any]) -> Mapping[str, Any]:
        from tuner.kernels.moe import reference

        return reference.combine(args)


MOE_SORT = MoeSort(CuteSort(), TritonSort(), PortableSort())
MOE_COMBINE = MoeCombine(CuteCombine(), TritonCombine(), PortableCombine())
