"""The declaration of `quantize_fp8`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tuner.kernels.fp8.cute import CuteQuantize
from tuner.kernels.fp8.format import BLOCK, blocks
from tuner.kernels.fp8.portable import PortableQuantize
from tuner.kernels.fp8.triton import TritonQuantize
from tuner.spec.composite import CompositeOperator
from tuner.spec.device import Device, Work
from tuner.spec.dtypes import torch_dtype
from tuner.spec.operator import Case, Tensors
from tuner.spec.problem import Field, Problem
from tuner.spec.signature import Array, Role, Signature

_DTYPES = ("bf16", "fp16", "fp32")
SIGNATURE = Signature(
    "quantize_fp8",
    (
        Array("x", ("rows", "K"), _DTYPES),
        Array("out", ("rows", "K"), ("e4m3",), Role.RETURNED),
        Array("scale", ("rows", "K/128"), ("fp32",), Role.RETURNED),
    ),
    batch="rows",
    derived={"K/128": lambda facts: blocks(facts["K"])},
)


class QuantizeFp8(CompositeOperator):
    """A launch may assume that the rows of `x` are contiguous, and aligned if 8 divides `cols`."""

    name = "quantize_fp8"
    fields = (
        Field("rows", minimum=0, maximum=2**30, bucketed=True),
        Field("cols", maximum=2**24),
        Field("dtype", str, "bf16", _DTYPES),
    )
    checked_scenarios = ("extreme",)

    def workload(self, device: Device) -> list[dict[str, int]]:
        return [{"rows": rows, "cols": 2048} for rows in ((1, 32, 512) if device.is_cpu else (1, 256, 16384))]

    def case(self, problem: Problem, scenario: str, tensors: Tensors) -> Case:
        """In the scenario `extreme`, one block is all zeros and another holds a NaN."""
        rows, cols = problem["rows"], problem["cols"]
        x = tensors.normal("x", (rows, cols), torch_dtype(problem["dtype"]))
        if scenario == "extreme":
            x = x.clone()
            x[0, :BLOCK], x[-1, -1] = 0, float("nan")
        out = tensors.output((rows, cols), torch_dtype("e4m3"))
        scale = tensors.output((rows, blocks(cols)), torch_dtype("fp32"))
        work = Work(x.nbytes + out.nbytes + scale.nbytes)
        return Case(
            {"x": x, "out": out, "scale": scale}, outputs=("out", "scale"), work=work, record=SIGNATURE.call
        )

    def reference(self, problem: Problem, args: Mapping[str, Any]) -> Mapping[str, Any]:
        from tuner.kernels.fp8.reference import quantise_rows

        return dict(zip(("out", "scale"), quantise_rows(args["x"]), strict=True))


QUANTIZE_FP8 = QuantizeFp8(CuteQuantize(), TritonQuantize(), PortableQuantize())
