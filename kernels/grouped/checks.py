"""Checks the arguments of a `grouped_gemm_glu` call, and reads its shape off them."""

from typing import Any

import torch
from torch import Tensor

from tuner.kernels.grouped.fields import DEFAULT_CONSTANTS, Constants
from tuner.kernels.grouped.hopper.launch import suits_tma
from tuner.spec.dtypes import dtype_name
from tuner.spec.errors import InputError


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


def _expect(name: str, given: Any, sizes: dict[str, Any], dtypes: tuple[torch.dtype, ...], x: Any) -> None:
    """`sizes` names each dimension, with the size that it must have or None."""
    if not isinstance(given, Tensor):
        raise InputError(f"{name} is a {type(given).__name__}: give a tensor of shape ({', '.join(sizes)})")
    pairs = list(zip(given.shape, sizes.values(), strict=False))
    if given.dim() != len(sizes) or any([size is not None and actual != size for actual, size in pairs]):
        wanted = ", ".join([label if size is None else f"{label}={size}" for label, size in sizes.items()])
        raise InputError(f"{name} has shape {tuple(given.shape)}, but must be ({wanted})")
    if given.dtype not in dtypes:
        raise InputError(f"{name} is {given.dtype}: convert it to {' or '.join(map(str, dtypes))}")
    if given.device != x.device:
        raise InputError(f"{name} is on {given.device}, but x is on {x.device}: move it there")


def check_tensors(
    x: Any, w: Any, offsets: Any, bias: Any, alpha: Any, prob: Any, gather: Any, out: Any
) -> None:
    _expect("x", x, {"rows": None, "K": None}, (torch.bfloat16, torch.float16), x)
    _expect("w", w, {"E": None, "2N": None, "K": x.shape[1]}, (x.dtype,), x)
    experts, width, rows = w.shape[0], w.shape[1], x.shape[0]
    if width % 2:
        raise InputError(f"w has {width} rows for each expert, but needs an even number: N gates and N ups")
    _expect("offsets", offsets, {"E": experts}, (torch.int32,), x)
    if gather is not None:
        _expect("gather", gather, {"rows": None}, (torch.int32, torch.int64), x)
        if rows == 0 and gather.shape[0] > 0:
            raise InputError("gather names rows of x, but x has none")
        rows = gather.shape[0]
    scales = (torch.float32, x.dtype)
    for name, given, sizes, dtypes in (
        ("bias", bias, {"E": experts, "2N": width}, scales),
        ("alpha", alpha, {"E": experts}, scales),
        ("prob", prob, {"rows": rows}, scales),
        ("out", out, {"rows": rows, "N": width // 2}, (x.dtype,)),
    ):
        if given is not None:
            _expect(name, given, sizes, dtypes, x)


def call_shape(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    alpha: Tensor | None,
    prob: Tensor | None,
    gather: Tensor | None,
    out: Tensor | None,
) -> dict[str, object]:
    check_tensors(x, w, offsets, bias, alpha, prob, gather, out)
    contiguous = 1 if w.stride(1) == 1 and w.stride(2) != 1 else 2
    matrices = [(x, 1), (w, contiguous), *([] if out is None else [(out, 1)])]
    return {
        "experts": w.shape[0],
        "k": w.shape[2],
        "n": w.shape[1] // 2,
        "rows": len(x if gather is None else gather),
        "dtype": dtype_name(x.dtype),
        "w_major": "k" if contiguous == 2 else "n",
        "bias": bias is not None,
        "alpha": alpha is not None,
        "prob": prob is not None,
        "gather": gather is not None,
        "aligned": offsets.is_contiguous() and all(suits_tma(*pair) for pair in matrices),
    }
