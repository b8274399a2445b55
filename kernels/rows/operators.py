"""The declarations of the row operators."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from tuner.kernels.rows import expression
from tuner.kernels.rows.gpu.implementation import CuteElementwise, CuteReduction, CuteRope
from tuner.kernels.rows.portable import PortableElementwise, PortableReduction, PortableRope
from tuner.kernels.rows.signature import ReductionArguments
from tuner.kernels.rows.variants import DTYPES, ITEMSIZE, MAX_COLS, Variant
from tuner.kernels.rows.widths import width_range
from tuner.spec.composite import CompositeOperator
from tuner.spec.device import Device
from tuner.spec.errors import InputError
from tuner.spec.operator import Case, Launch, Tensors
from tuner.spec.problem import Bucket, Field, Problem

_ROWS = Field("rows", minimum=0, bucketed=True)
_DTYPE = Field("dtype", str, "bf16", DTYPES)


class _RowOperator(CompositeOperator):
    shapes: tuple[tuple[int, int], ...]
    """The rows and columns of the default workload on a GPU."""

    def workload(self, device: Device) -> list[dict[str, int]]:
        shapes = ((16, 1024), (1024, 1024)) if device.is_cpu else self.shapes
        return [{"rows": rows, "cols": cols} for rows, cols in shapes]


class Reduction(_RowOperator):
    """A norm or softmax."""

    checked_scenarios = ("extreme",)
    shapes = ((16, 4096), (1024, 4096), (16384, 4096), (16384, 2880), (262144, 128))

    def __init__(self, name: str, variant: Variant) -> None:
        super().__init__(CuteReduction(variant), PortableReduction(variant))
        self.name, self.variant = name, variant
        weight = Field(
            "weight_dtype", str, "fp32" if variant.statistic == "layer" else "same", ("same", *DTYPES)
        )
        self.fields = (
            _ROWS,
            Field("cols"),
            _DTYPE,
            *([weight] if variant.weights else []),
            *([Field("out_dtype", str, "e4m3", ("e4m3", "e5m2"))] if variant.quant else []),
            Field("alignment", str, "aligned", ("aligned", "peeled", "skewed")),
        )

    def normalize(self, problem: dict[str, Any]) -> None:
        if problem.get("weight_dtype") == "same":
            problem["weight_dtype"] = problem["dtype"]
        if problem["alignment"] == "aligned" and problem["cols"] * ITEMSIZE[problem["dtype"]] % 16:
            problem["alignment"] = "peeled"

    def bucket(self, problem: Problem) -> Bucket:
        bucket, (low, high) = super().bucket(problem), width_range(self.variant, problem)
        if low == high:
            return bucket
        exact = tuple((name, value) for name, value in bucket.exact if name != "cols")
        return Bucket(exact, (("cols", low, high), *bucket.ranges))

    def case(self, problem: Problem, scenario: str, tensors: Tensors) -> Case:
        from tuner.kernels.rows.inputs import reduction_case

        return reduction_case(self.variant, problem, scenario, tensors)

    def reference(self, problem: Problem, args: Mapping[str, Any]) -> Mapping[str, Any]:
        from tuner.kernels.rows.reference import normalized

        h = args["x"].float() + args["residual"] if self.variant.add else args["x"].float()
        result = normalized(self.variant, h, ReductionArguments(**args))
        return dict(zip(self.variant.outputs, (result, h), strict=False))

    def baseline(self, problem: Problem, device: Device) -> Launch:
        from tuner.kernels.rows import stock

        return partial(stock.reduction, self.variant)


class Rope(_RowOperator):
    """Rows are tokens × heads. `rotated` 0 is the whole row."""

    name = "rope"
    fields = (
        _ROWS,
        Field("cols", minimum=2, maximum=MAX_COLS),
        _DTYPE,
        Field("rotated", default=0, minimum=0),
        Field("interleaved", bool, False),
        Field("table_dtype", str, "same", ("same", *DTYPES)),
        Field("align", default=8, choices=(1, 2, 4, 8)),
    )
    shapes = ((512, 128), (32768, 128), (524288, 128), (1048576, 64))

    def normalize(self, problem: dict[str, Any]) -> None:
        cols = problem["cols"]
        rotated = problem["rotated"] = problem["rotated"] or cols - cols % 2
        if rotated % 2 or rotated > cols:
            raise InputError(f"rotated={rotated} is not allowed: give an even number up to cols={cols}")
        if problem["table_dtype"] == "same":
            problem["table_dtype"] = problem["dtype"]
        problem["align"] = math.gcd(problem["align"], cols, rotated // 2, 16 // ITEMSIZE[problem["dtype"]])

    def case(self, problem: Problem, scenario: str, tensors: Tensors) -> Case:
        from tuner.kernels.rows.inputs import rope_case

        return rope_case(problem, tensors)

    def reference(self, problem: Problem, args: Mapping[str, Any]) -> Mapping[str, Any]:
        from tuner.kernels.rows.reference import rope

        return {"out": rope(args["x"], args["cos"], args["sin"], problem["interleaved"])}

    def baseline(self, problem: Problem, device: Device) -> Launch:
        from tuner.kernels.rows import stock

        return stock.rope


class Elementwise(_RowOperator):
    """`dims` counts the dimensions left once neighbours are merged."""

    name = "elementwise"
    fields = (
        _ROWS,
        Field("cols", bucketed=True),
        _DTYPE,
        Field("fn", str, "add x0 x1"),
        Field("inputs", str, "dense"),
        Field("dims", default=1, maximum=40),
    )
    shapes = ((16, 4096), (1024, 4096), (16384, 4096))

    def normalize(self, problem: dict[str, Any]) -> None:
        problem["fn"] = expression.canonical(problem["fn"])
        arity = expression.arity(problem["fn"])
        if problem["inputs"] == "dense":
            problem["inputs"] = f"{problem['dtype']}:dense " * arity
        operands = expression.operands(problem["inputs"])
        problem["inputs"] = " ".join(map(":".join, operands))
        if len(operands) < arity:
            raise InputError(f"fn reads {arity} inputs, but inputs describes {len(operands)}: add the others")
        if any(access in ("sliced", "scattered") for _, access in operands):
            problem["dims"] = max(2, problem["dims"])

    def case(self, problem: Problem, scenario: str, tensors: Tensors) -> Case:
        from tuner.kernels.rows.inputs import elementwise_case

        return elementwise_case(problem, tensors)

    def reference(self, problem: Problem, args: Mapping[str, Any]) -> Mapping[str, Any]:
        from tuner.kernels.rows.reference import elementwise

        out, *inputs = args.values()
        return {"out": elementwise(problem["fn"], inputs).expand(out.shape)}

    def baseline(self, problem: Problem, device: Device) -> Launch:
        from tuner.kernels.rows import stock

        return partial(stock.elementwise, problem["fn"])


RMSNORM = Reduction("rmsnorm", Variant("rms"))
GEMMA_RMSNORM = Reduction("gemma_rmsnorm", Variant("rms", gemma=True))
FUSED_ADD_RMSNORM = Reduction("fused_add_rmsnorm", Variant("rms", add=True))
GEMMA_FUSED_ADD_RMSNORM = Reduction("gemma_fused_add_rmsnorm", Variant("rms", add=True, gemma=True))
RMSNORM_QUANT = Reduction("rmsnorm_quant", Variant("rms", quant=True))
FUSED_ADD_RMSNORM_QUANT = Reduction("fused_add_rmsnorm_quant", Variant("rms", add=True, quant=True))
LAYERNORM = Reduction("layernorm", Variant("layer"))
SOFTMAX = Reduction("softmax", Variant("softmax"))
ROPE = Rope(CuteRope(), PortableRope())
ELEMENTWISE = Elementwise(CuteElementwise(), PortableElementwise())
