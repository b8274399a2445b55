"""Checks the arguments of a call, and reads its shape off them."""

from typing import Any

import torch
from torch import Tensor

from tuner.kernels.grouped import signature
from tuner.kernels.grouped.hopper.padding import MATRICES, suits_tma
from tuner.kernels.grouped.signature import DEFAULT_CONSTANTS, Constants
from tuner.kernels.support import refuse_format
from tuner.spec.dtypes import dtype_name, torch_dtype
from tuner.spec.errors import InputError

Scaling = tuple[Any, Any, str]
"""Of a call in FP8: x_scale, w_scale and the name of the output's type."""

_INPUTS = ("x", "w", "offsets", "preact", "bias", "alpha", "prob", "gather")
_CHECKED = ("x", "w", "offsets", "gather", "x_scale", "w_scale", "preact", "bias", "alpha", "prob", "out")
_FORMATS = {torch.float4_e2m1fn_x2: "fp4", torch.float8_e8m0fnu: "mxfp8"}


def clamp_bounds(clamp: Any) -> Any:
    return (-clamp, clamp) if isinstance(clamp, int | float) else clamp


def read_constants(
    activation: str,
    glu_alpha: float | None,
    linear_offset: float | None,
    clamp: float | tuple[float, float] | None,
) -> Constants:
    if activation != "swiglu_clamped":
        raise InputError(
            f"activation {activation!r} has no glu_alpha, linear_offset or clamp: "
            "leave them out, or use 'swiglu_clamped'"
        )
    bounds = DEFAULT_CONSTANTS[2:] if clamp is None else clamp_bounds(clamp)
    if len(bounds) != 2 or not bounds[0] <= bounds[1]:
        raise InputError(
            f"clamp is {clamp}: give a limit of 0 or more, or a pair (low, high) with low <= high"
        )
    return (
        DEFAULT_CONSTANTS[0] if glu_alpha is None else float(glu_alpha),
        DEFAULT_CONSTANTS[1] if linear_offset is None else float(linear_offset),
        float(bounds[0]),
        float(bounds[1]),
    )


_OUT_DTYPES = {torch_dtype(name): name for name in ("bf16", "fp16", "e4m3")}


def read_out_dtype(out_dtype: Any, out: Any) -> str:
    """The name of an FP8 product's output type."""
    if out_dtype is None:
        out_dtype = out.dtype if isinstance(out, Tensor) else torch.bfloat16
    if not isinstance(out_dtype, torch.dtype) or out_dtype not in _OUT_DTYPES:
        refuse_format(
            "out_dtype", _FORMATS.get(out_dtype) if isinstance(out_dtype, torch.dtype) else out_dtype
        )
        raise InputError(f"out_dtype is {out_dtype!r:.60}: give {' or '.join(map(str, _OUT_DTYPES))}")
    return _OUT_DTYPES[out_dtype]


def refuse_formats(tensors: dict[str, Any]) -> None:
    """Raise if one of the tensors is of a type that belongs to MXFP8 or FP4."""
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor) and tensor.dtype in _FORMATS:
            refuse_format(f"the format of {name} ({tensor.dtype})", _FORMATS[tensor.dtype])


def expect(
    name: str,
    tensor: Any,
    labels: tuple[str, ...],
    dtypes: tuple[torch.dtype, ...],
    sizes: dict[str, Any],
    x: Any,
) -> None:
    """Raise unless the tensor fits. `sizes` has the dimensions seen so far by label, and gains this one's."""
    if not isinstance(tensor, Tensor):
        raise InputError(f"{name} is a {type(tensor).__name__}: give a tensor of shape ({', '.join(labels)})")
    pairs = list(zip(labels, tensor.shape, strict=False))
    if tensor.dim() != len(labels) or any([sizes.get(label, size) != size for label, size in pairs]):
        wanted = ", ".join([f"{label}={sizes[label]}" if label in sizes else label for label in labels])
        raise InputError(f"{name} has shape {tuple(tensor.shape)}, but must be ({wanted})")
    if tensor.dtype not in dtypes:
        raise InputError(f"{name} is {tensor.dtype}: convert it to {' or '.join(map(str, dtypes))}")
    if tensor.device != x.device:
        raise InputError(
            f"{name} is on {tensor.device}, but the first argument is on {x.device}: move it there"
        )
    sizes.update(pairs)
    if "2N" in labels and sizes["2N"] % 2:
        raise InputError(
            f"{name} has {sizes['2N']} rows for each expert, but needs an even number: N gates and N ups"
        )


def _dtypes(name: str, dtype: str, out_dtype: str | None) -> tuple[torch.dtype, ...]:
    if name in ("offsets", "gather"):
        return (torch.int32,) if name == "offsets" else (torch.int32, torch.int64)
    if name in ("bias", "alpha", "prob"):
        return torch.float32, torch_dtype(signature.element_type("bias", dtype, out_dtype))
    return (torch_dtype(signature.element_type(name, dtype, out_dtype)),)


def _operand_type(kind: str, x: Any, scaled: bool) -> str:
    """The name of the operands' type, once it is one that this kind of call takes."""
    name, allowed = signature.PUBLIC_NAMES.get(kind, {}).get("x", "x"), signature.DTYPES[kind]
    dtype = dtype_name(x.dtype) if isinstance(x, Tensor) else allowed[0]
    if dtype == "e4m3" and not scaled and kind not in ("wgrad", "dense"):
        advice = "call grouped_gemm_quant with" if kind == "plain" else "give"
        raise InputError(f"{name} is {x.dtype}: {advice} x_scale and w_scale")
    if scaled and dtype != "e4m3" and isinstance(x, Tensor):
        raise InputError(
            f"{name} is {x.dtype}, but scales, out_dtype, return_columnwise and return_amax are for operands "
            "in torch.float8_e4m3fn: quantise them, or leave these out"
        )
    if dtype not in allowed:
        raise InputError(f"{name} is {x.dtype}: convert it to torch.bfloat16 or torch.float16")
    return dtype


def _named(inputs: tuple[Any, ...], out: Any, scaling: Scaling | None) -> dict[str, Any]:
    x_scale, w_scale, _ = scaling or (None, None, None)
    return dict(zip(_INPUTS, inputs, strict=True), out=out, x_scale=x_scale, w_scale=w_scale)


def check_tensors(
    kind: str, inputs: tuple[Any, ...], out: Any, scaling: Scaling | None = None
) -> dict[str, Any]:
    """Raise unless the tensors fit together. Returns the size of each named dimension."""
    given = _named(inputs, out, scaling)
    refuse_formats(given)
    shapes, public, x = signature.SHAPES[kind], signature.PUBLIC_NAMES.get(kind, {}), given["x"]
    dtype, out_dtype = _operand_type(kind, x, scaling is not None), None if scaling is None else scaling[2]
    sizes: dict[str, Any] = {}
    for name in _CHECKED:
        if name not in shapes or (given[name] is None and name not in signature.required(kind, dtype)):
            continue
        labels = shapes[name]
        if name in ("x", "x_scale") and given["gather"] is not None:
            labels = ("tokens", labels[1])
        expect(public.get(name, name), given[name], labels, _dtypes(name, dtype, out_dtype), sizes, x)
        if name == "w":
            sizes = signature.derived(sizes)
    if sizes.get("tokens", 1) == 0 and sizes["rows"] > 0:
        raise InputError(f"gather names rows of {public.get('x', 'x')}, which has none")
    return sizes


def call_shape(
    kind: str,
    inputs: tuple[Any, ...],
    out: Any,
    activation: Any,
    layout: Any,
    results: tuple[str, ...],
    ep: int,
    scaling: Scaling | None = None,
) -> dict[str, object]:
    sizes, given = check_tensors(kind, inputs, out, scaling), _named(inputs, out, scaling)
    shape: dict[str, object] = {"k": sizes["K"], "n": sizes["N"], "rows": sizes["rows"]}
    shape["dtype"] = dtype_name(given["x"].dtype)
    shape |= {name: True for name in ("bias", "alpha", "prob", "gather") if given[name] is not None}
    shape |= {name: True for name in results[1:] if not name.endswith("_scale")}
    w_major = "n"
    if scaling is not None:
        shape["out_dtype"], w_major = scaling[2], "k"
    elif kind != "wgrad":
        steps = {major: given["w"].stride(signature.contiguous_dimension(kind, "w", major)) for major in "kn"}
        w_major = shape["w_major"] = "n" if steps["n"] == 1 and steps["k"] != 1 else "k"
    if kind != "dense":
        shape |= {"experts": sizes["E"], "ep": ep}
    if kind in ("glu", "dglu"):
        shape |= {"activation": activation, "layout": layout}
    matrices = [name for name in MATRICES if given.get(name) is not None]
    shape["aligned"] = (kind == "dense" or given["offsets"].is_contiguous()) and all(
        suits_tma(given[name], signature.contiguous_dimension(kind, name, w_major)) for name in matrices
    )
    return shape
