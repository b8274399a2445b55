"""The declarations of the quantisers."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from tuner.kernels.formats import ROW_FORMATS, require_whole_blocks
from tuner.kernels.quantise import signature
from tuner.kernels.quantise.implementations import PortableQuantiser, TritonQuantiser
from tuner.spec.composite import CompositeOperator
from tuner.spec.device import Device
from tuner.spec.errors import InputError
from tuner.spec.operator import Case, Tensors
from tuner.spec.problem import Field, Problem


class Quantiser(CompositeOperator):
    """Its flags are named after the tensors that they add. `block=0` stands for the format's own."""

    def __init__(self, name: str, blocks: Mapping[str, tuple[int, ...]], **flags: bool) -> None:
        super().__init__(TritonQuantiser(name), PortableQuantiser())
        self.name, self.blocks = name, blocks
        self.fields = (
            Field("rows", minimum=0, maximum=2**30, bucketed=True),
            Field("cols", maximum=2**24),
            Field("dtype", str, "bf16", signature.DTYPES),
            Field("format", str, "nvfp4", tuple(blocks)),
            Field("block", default=0, minimum=0, maximum=128),
            *(Field(flag, bool, default) for flag, default in {"gain": False, **flags}.items()),
        )

    def normalize(self, problem: dict[str, Any]) -> None:
        name = problem["format"]
        problem["block"] = problem["block"] or ROW_FORMATS[name].block
        if problem["block"] not in self.blocks[name]:
            sizes = " or ".join(map(str, self.blocks[name]))
            raise InputError(f"block is {problem['block']}, but for {name}: give {sizes}")
        require_whole_blocks(name, "cols", problem["cols"], problem["block"])
        for flag, needed in (("zero", "int4"), ("gain", "nvfp4")):
            if problem.get(flag) and name != needed:
                raise InputError(f"{flag}=true needs format={needed}: leave it out")
        if not (problem.get("scale", True) or problem["swizzled"]):
            raise InputError("the scales must go somewhere: set scale or swizzled")

    def workload(self, device: Device) -> list[dict[str, int]]:
        return [{"rows": rows, "cols": 2048} for rows in ((1, 32) if device.is_cpu else (1, 256, 16384))]

    def case(self, problem: Problem, scenario: str, tensors: Tensors) -> Case:
        from tuner.kernels.quantise.inputs import make_case

        return make_case(signature.SIGNATURES[self.name], problem, tensors)

    def reference(self, problem: Problem, args: Mapping[str, Any]) -> Mapping[str, Any]:
        from tuner.kernels.quantise import portable

        return portable.stored(problem, args, portable.unrounded(args)["out"])


class NormQuantiser(Quantiser):
    """The norm's sum has no fixed order, so a value or a scale may round either way."""

    def reference(self, problem: Problem, args: Mapping[str, Any]) -> Mapping[str, Any]:
        from tuner.kernels.quantise import portable, reference

        results: dict[str, Any] = portable.unrounded(args)
        layouts = [name for name in ("scale", "swizzled") if problem[name]]
        written = partial(self._scales, layouts[0], args)
        results["out"], scales = reference.expected(portable.format_of(problem), results["out"], written)
        return results | dict.fromkeys(layouts, scales)

    def decode(self, output: str, args: Mapping[str, Any]) -> Any:
        from tuner.kernels.quantise.reference import as_numbers

        if output in ("scale", "swizzled"):
            return as_numbers(self._scales(output, args), is_scale=True)
        return as_numbers(args[output], is_scale=False)

    def _scales(self, layout: str, args: Mapping[str, Any]) -> Any:
        from tuner.kernels.quantise.reference import unswizzle

        (rows, cols), scales = args["x"].shape, args[layout]
        return scales if layout == "scale" else unswizzle(scales, rows, cols // args["block"])


_BLOCKS = {name: (form.block,) for name, form in ROW_FORMATS.items()} | {"int4": (32, 64, 128)}
_NORM_BLOCKS = dict.fromkeys(("nvfp4", "mxfp4"), (16, 32))
QUANTIZE = Quantiser("quantize", _BLOCKS, zero=False)
RMSNORM_FP4QUANT = NormQuantiser("rmsnorm_fp4quant", _NORM_BLOCKS, scale=True, swizzled=False)
ADD_RMSNORM_FP4QUANT = NormQuantiser(
    "add_rmsnorm_fp4quant", _NORM_BLOCKS, scale=True, swizzled=False, normed=False
)
