"""Checks the arguments of a call, and reads its shape off them."""

from typing import Any

import torch
from torch import Tensor

from tuner.kernels.grouped import signature
from tuner.kernels.grouped.hopper.padding import MATRICES, suits_tma
from tuner.kernels.grouped.signature import DEFAULT_CONSTANTS, Constants
from tuner.spec.dtypes import dtype_name
from tuner.spec.errors import InputError

_INPUTS = ("x", "w", "offsets", "preact", "bias", "alpha", "prob", "gather")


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
    bounds = (
        (-clamp, clamp)
        if isinstance(clamp, int | float)
        else DEFAULT_CONSTANTS[2:]
        if clamp is None
        else clamp
    )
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


def _dtypes(name: str, x: Tensor) -> tuple[torch.dtype, ...]:
    if name == "x":
        return torch.bfloat16, torch.float16
    if name in ("offsets", "gather"):
        return (torch.int32,) if name == "offsets" else (torch.int32, torch.int64)
    return (x.dtype,) if name in MATRICES else (torch.float32, x.dtype)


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


def check_tensors(kind: str, inputs: tuple[Any, ...], out: Any) -> dict[str, Any]:
    """Raise unless the tensors fit together. Returns the size of each named dimension."""
    given = dict(zip(_INPUTS, inputs, strict=True), out=out)
    shapes, public = signature.SHAPES[kind], signature.PUBLIC_NAMES.get(kind, {})
    required = ("x", "w", "offsets", "preact") if kind == "dglu" else ("x", "w", "offsets")
    x = given["x"]
    sizes: dict[str, Any] = {}
    for name in ("x", "w", "offsets", "gather", "preact", "bias", "alpha", "prob", "out"):
        tensor = given[name]
        if name not in shapes or (tensor is None and name not in required):
            continue
        labels = ("tokens", "K") if name == "x" and given["gather"] is not None else shapes[name]
        expect(public.get(name, name), tensor, labels, _dtypes(name, x), sizes, x)
        if name == "w":
            if sizes.get("2N", 0) % 2:
                raise InputError(
                    f"w has {sizes['2N']} rows for each expert, but needs an even number: N gates and N ups"
                )
            sizes.update({"2N": 2 * sizes["N"]} if "N" in sizes else {"N": sizes["2N"] // 2})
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
) -> dict[str, object]:
    sizes, given = check_tensors(kind, inputs, out), dict(zip(_INPUTS, inputs, strict=True), out=out)
    shape: dict[str, object] = {"k": sizes["K"], "n": sizes["N"], "rows": sizes["rows"]}
    shape["dtype"] = dtype_name(given["x"].dtype)
    shape |= {name: True for name in ("bias", "alpha", "prob", "gather") if given[name] is not None}
    shape |= dict.fromkeys(results[1:], True)
    w_major = "n"
    if kind != "wgrad":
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
