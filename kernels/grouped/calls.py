"""The family's signatures as functions: how a call reads as a problem, and what is refused by name."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tuner.kernels.formats import FOR_BOTH, FOR_WEIGHTS, ROW_FORMATS
from tuner.kernels.grouped.kinds import DEFAULT_CONSTANTS, DTYPES, NAMES, Constants
from tuner.kernels.grouped.signature import Arguments, Operands, declare
from tuner.kernels.grouped.strides import MATRICES, block_scales, contiguous_dimension, is_aligned, is_dense
from tuner.runtime.function import Function, dispatched
from tuner.runtime.gradients import Gradient
from tuner.runtime.lists import ExpertList
from tuner.spec import registry
from tuner.spec.dtypes import torch_dtype
from tuner.spec.errors import InputError
from tuner.spec.implementation import Launch
from tuner.spec.signature import Facts, Signature

_OUT_DTYPES = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_VALUE_TYPES = {"e4m3": torch.float8_e4m3fn, "e2m1": torch.float4_e2m1fn_x2}
_NEED_A_FORMAT = (torch.uint8, torch.int8, torch.uint16, torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)
_FORMATTED = ("x", "w", "a", "b", "dy", "gate_up", "down")


def product(kind: str, operands: Operands, gradient: Gradient | None = None) -> Function:
    signature = declare(kind, operands)
    advice = "call grouped_gemm_quant with" if kind == "plain" else "give"
    wanted = None if kind in ("wgrad", "dense") else f"{advice} x_scale and w_scale"
    screen = partial(screen_formats, signature, "x", wanted)
    if operands in ("scaled", "w4", "w4_by_n"):
        served = [name for name in DTYPES[kind] if name in FOR_BOTH] if operands == "scaled" else FOR_WEIGHTS
        screen = partial(screen_row_format, signature, served)
    return Function(signature, partial(_prepare, kind, signature), screen=screen, gradient=gradient)


def screen_formats(signature: Signature, operand: str, for_fp8: str | None, call: Any) -> None:
    """Refuse a format that is not named, and an operand with scales that needs none, or the reverse."""
    tensors = {name: value for name, value in call._asdict().items() if isinstance(value, Tensor)}
    for name, tensor in tensors.items():
        if for_fp8 and tensor.dtype in _NEED_A_FORMAT and name.removesuffix("_scale") in _FORMATTED:
            raise InputError(
                f"{signature.by_name[name].shown_as or name} is {tensor.dtype}: convert it, or give its "
                f"scales and format=, one of {', '.join(ROW_FORMATS)}"
            )
    if operand not in tensors:
        return
    array, dtype = signature.by_name[operand], tensors[operand].dtype
    given, scaled = f"{array.shown_as or operand} is {dtype}", "e4m3" in array.formats
    if scaled and dtype != torch.float8_e4m3fn:
        raise InputError(
            f"{given}, but without format= scales are for FP8, and its other options too are for operands in "
            "torch.float8_e4m3fn: quantise them, name their format, or leave these out"
        )
    if signature.name == NAMES["dense"] and dtype == torch.int8:
        raise InputError(f"{given}: give a_scale and b_scale")
    if for_fp8 and not scaled and dtype == torch.float8_e4m3fn:
        raise InputError(f"{given}: {for_fp8}")


def screen_row_format(signature: Signature, served: Sequence[str], call: Any) -> None:
    """Refuse a format that the call cannot have, and what does not go with the one that it has."""
    if call.format not in served:
        operands = "with x_scale" if "x_scale" in signature.by_name else "for 16-bit activations"
        raise InputError(f"format is {call.format!r:.60}: {operands}, give {' or '.join(served)}")
    if "x_scale" not in signature.by_name and isinstance(call.x, Tensor) and call.x.itemsize == 1:
        raise InputError(
            f"the activations are {call.x.dtype}, but have no scales: give them in 16 bits, or with x_scale "
            "to grouped_gemm_glu, grouped_gemm_dglu or grouped_gemm_quant"
        )
    for name, value in call._asdict().items():
        if name.endswith("_zero") and value is not None and call.format != "int4":
            raise InputError(f"{name} is given, but {call.format} has no zero points: leave it out")


def as_stored(tensor: Any, format: str, rank: int = 3) -> Any:
    """Values or scales as a signature has them, from any type and shape that checkpoints give them."""
    if not isinstance(tensor, Tensor):
        return tensor
    if tensor.dim() == rank + 1 and format == "mxfp4":  # gpt-oss keeps each block in a dimension of its own.
        tensor = tensor.flatten(-2)
    if tensor.dtype == torch.int32 and format == "int4" and tensor.dim() == rank:
        if tensor.stride(-1) != 1:
            raise InputError(
                "int4 weights in int32 must be packed along their last dimension, and contiguous"
            )
        return tensor.view(torch.uint8)
    is_fp4 = tensor.dtype == torch.float4_e2m1fn_x2 and format != "int4"
    return tensor.view(torch.uint8) if is_fp4 or tensor.dtype == torch.float8_e8m0fnu else tensor


def shape_of_call(kind: str, signature: Signature, call: Any, facts: Facts) -> dict[str, object]:
    """The fields of the operator. Its flags are named after the tensors that they add."""
    fields = {field.name for field in registry.get(NAMES[kind]).fields}
    given: dict[str, Any] = {
        name: value for name, value in call._asdict().items() if isinstance(value, Tensor)
    }
    shape = {"experts": facts.get("E"), "k": facts["K"], "n": facts["N"], "dtype": facts["x.dtype"]}
    shape |= facts | dict.fromkeys([*given, *(array.name for array in signature.results(facts))], True)
    shape |= facts["fields"]
    w, matrices = signature.by_name["w"], [(name, given[name]) for name in given.keys() & MATRICES]
    if w.listed:
        given["w"] = ExpertList(call.w)
        matrices += [("w", one.expand(1, -1, -1)) for one in call.w]
    if "w_major" in fields - shape.keys():
        along_k, along_n = (given["w"].stride(contiguous_dimension(w, label)) for label in "kn")
        shape["w_major"] = "n" if along_n == 1 and along_k != 1 else "k"

    def contiguous(name: str) -> int:
        return contiguous_dimension(signature.by_name[name], shape.get("w_major", "n"))

    shape["aligned"] = (
        (kind == "dense" or call.offsets.is_contiguous())
        and all(is_aligned(tensor, contiguous(name)) for name, tensor in matrices)
        and all(is_dense(given[name], contiguous(name)) for name in block_scales(facts) if name in given)
    )
    if call.config is not None:  # Any of its implementation's configs may be forced, not only the best.
        shape["impl"] = json.loads(call.config).get("impl", "auto")
    return {name: value for name, value in shape.items() if name in fields}


def _prepare(kind: str, signature: Signature, call: Any, facts: Facts) -> Launch:
    shape = shape_of_call(kind, signature, call, facts)
    launch = dispatched(registry.get(NAMES[kind]), shape, call.x.device, call.config)

    def without_rows(args: Arguments) -> None:
        """Every result is zero, but a block that has no values has the scale 1."""
        for array in signature.results(facts):
            getattr(args, array.name).fill_(array.name == "column_scale")

    return launch if facts["rows"] else without_rows


def read_constants(activation: str, glu_alpha: Any, linear_offset: Any, clamp: Any) -> Constants | None:
    if activation != "swiglu_clamped":
        if glu_alpha is linear_offset is clamp is None:
            return None
        raise InputError(
            f"activation {activation!r} has no glu_alpha, linear_offset or clamp: "
            "leave them out, or use 'swiglu_clamped'"
        )
    default_alpha, default_offset, *bounds = DEFAULT_CONSTANTS
    if clamp is not None:
        bounds = [-clamp, clamp] if isinstance(clamp, int | float) else clamp
    if len(bounds) != 2 or not bounds[0] <= bounds[1]:
        raise InputError(
            f"clamp is {clamp}: give a limit of 0 or more, or a pair (low, high) with low <= high"
        )
    return (
        default_alpha if glu_alpha is None else float(glu_alpha),
        default_offset if linear_offset is None else float(linear_offset),
        float(bounds[0]),
        float(bounds[1]),
    )


def read_out_dtype(out_dtype: Any, out: Any, format: str = "e4m3") -> str:
    """The name of the output type of scaled operands. Their own format goes by its name or by its values'."""
    if out_dtype is None:
        out_dtype = out.dtype if isinstance(out, Tensor) else torch.bfloat16
    if isinstance(out_dtype, torch.dtype) and out_dtype in _OUT_DTYPES:
        return _OUT_DTYPES[out_dtype]
    form = ROW_FORMATS.get(format)
    values = _VALUE_TYPES.get(form.element if form else "e4m3")
    if values and out_dtype in (values, format, torch_dtype(form.storage) if form else values):
        return format
    allowed = [*_OUT_DTYPES, values] if values else _OUT_DTYPES
    raise InputError(f"out_dtype is {out_dtype!r:.60}: give {' or '.join(map(str, allowed))}")
