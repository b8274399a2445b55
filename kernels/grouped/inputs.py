"""Seeded inputs for the grouped operators."""

import math
from typing import Any

import torch

from tuner.kernels import repacking
from tuner.kernels.formats import FORMATS, ROW_FORMATS, RowFormat
from tuner.kernels.grouped import kinds, signature, strides
from tuner.runtime.lists import members
from tuner.spec.device import Work
from tuner.spec.dtypes import torch_dtype
from tuner.spec.operator import Case, Tensors
from tuner.spec.problem import Problem
from tuner.spec.signature import Array, formats_of, shape_of

_FP8_DEVIATION = 128.0
"""As values are once the largest of each block is 448."""
_STORED = {
    "e4m3": (torch.float8_e4m3fn, _FP8_DEVIATION),
    "int8": (torch.int8, 40.0),
    "uint8": (torch.float4_e2m1fn_x2, 3.0),
}
"""For each type that stores quantised values: the type that they are drawn in, and their deviation."""


def group_sizes(experts: int, rows: int, scenario: str, generator: torch.Generator) -> torch.Tensor:
    """Rows for each expert.

    `skewed` is like a trained router's load, and `even` is level. `ragged` leaves the first, middle and last
    experts empty and some rows in no group.
    """
    if scenario == "even":
        return torch.diff(torch.arange(experts + 1) * rows // experts)
    popularity = torch.exp(0.9 * torch.randn(experts, generator=generator))
    if scenario == "ragged":
        rows -= rows // 7
        if experts > 3:
            popularity[[0, experts // 2, -1]] = 0
    # A token's experts are distinct, so the first few rows never share one.
    distinct = min(rows, max(min(2, experts // 3), experts // 8, 1))
    picks = torch.multinomial(popularity, distinct, generator=generator)
    if rows > distinct:
        rest = torch.multinomial(popularity, rows - distinct, replacement=True, generator=generator)
        picks = torch.cat([picks, rest])
    return torch.bincount(picks, minlength=experts)


def _draw_scales(form: RowFormat, normal: torch.Tensor, deviation: float, dtype: torch.dtype) -> torch.Tensor:
    """Scales that differ from block to block, and give the values about this deviation."""
    scales = (0.5 + normal.abs() / 2) * (deviation / _STORED[form.storage][1])
    return scales.to(torch.float8_e8m0fnu if dtype == torch.uint8 else dtype).view(dtype)


def make_case(kind: str, problem: Problem, sizes: torch.Tensor, tensors: Tensors) -> Case:
    """The case in which each expert has these many rows."""
    device, generator, operand = tensors.device, tensors.generator("scales"), FORMATS[problem["dtype"]]
    form = ROW_FORMATS.get(kinds.weight_format(problem))
    declared, facts = signature.facts_of(kind, problem)
    results = signature.results(kind, problem)

    def laid_out(array: Array, shape: list[int], drawn: torch.dtype, deviation: float) -> Any:
        last = strides.contiguous_dimension(array, problem.get("w_major", "n")) - len(shape)
        shape[last], shape[-1] = shape[-1], shape[last]
        if array.listed:
            apart = (tensors.normal(f"w{expert}", shape[1:], drawn, deviation) for expert in range(shape[0]))
            return [one.transpose(last, -1) for one in apart]
        values = tensors.normal(array.name, shape, drawn, deviation)
        return (values.view(torch.uint8) if drawn == torch.float4_e2m1fn_x2 else values).transpose(last, -1)

    def make(array: Array) -> Any:
        name, shape = array.name, list(shape_of(array, facts))
        element = formats_of(array, facts)[-1 if name == "bias" else 0]
        element = problem["dtype"] if name == "x" and not operand.scale else element
        dtype = torch_dtype(element)
        if name in results:
            return tensors.output(shape, dtype)
        if name == "offsets":
            return sizes.cumsum(0).to(device, torch.int32)
        if name == "gather":
            return torch.randperm(facts["rows"], generator=generator).to(device, torch.int32)
        # Products have unit deviation, and a saved pre-activation often passes the clamps.
        deviation = {"w": facts["K"] ** -0.5, "preact": 4.0}.get(name.removesuffix("_scale"), 1.0)
        if name == "w_zero":
            return laid_out(array, shape, torch.int8, 40).view(dtype) & 15
        if form and name.endswith("_scale"):
            return _draw_scales(form, laid_out(array, shape, torch.bfloat16, 1.0), deviation, dtype)
        if dtype == torch.float32:
            deviation /= _FP8_DEVIATION if name.endswith("_scale") else 1
            return (deviation * (0.5 + torch.rand(shape, generator=generator))).to(device)
        drawn, deviation = _STORED.get(element, (dtype, deviation))
        if name == "w" and form and "w_repacked" in problem:
            along = strides.contiguous_dimension(array, problem["w_major"])
            shape[along] *= 2
            values = laid_out(array, shape, drawn, deviation).transpose(along, -1)
            return repacking.repacked(values, form.element).transpose(along, -1)
        if name == "x":
            skip = 0 if problem["aligned"] else 1
            values = tensors.normal(name, (skip + math.prod(shape),), drawn, deviation)
            return values.view(dtype)[skip:].view(shape)
        return laid_out(array, shape, drawn, deviation)

    made = {
        array.name: make(array)
        for array in declared.arrays
        if array.name in results or problem.get(array.name) or not (array.optional or array.is_result)
    }
    args: dict[str, Any] = dict.fromkeys(signature.Arguments._fields) | made
    if problem.get("activation") == "swiglu_clamped":
        args["constants"] = kinds.DEFAULT_CONSTANTS
    size_of = {name: sum(one.nbytes for one in members(value)) for name, value in made.items()}
    moved = sum(size_of.values())
    if kind != "wgrad":
        weights = size_of["w"] + (size_of["w_scale"] if form else 0) + size_of.get("w_zero", 0)
        moved -= weights * int((sizes == 0).sum()) // facts["E"]
    flops = 2 * int(sizes.sum()) * facts["K"] * facts["2N" if kind == "glu" else "N"]
    return Case(args, outputs=results, work=Work(moved, flops, operand.bits), record=signature.Arguments)
