"""Checks the arguments of the row operators. It reads no addresses, so `torch.compile` can trace it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuner.kernels.rows.expression import MAX_INPUTS
from tuner.kernels.rows.variants import Variant
from tuner.spec.errors import InputError

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def expect(name: str, given: Any, dtypes: Sequence[torch.dtype], like: Any, shape: Any = None) -> None:
    if not isinstance(given, Tensor):
        raise InputError(f"{name} is a {type(given).__name__}: give a tensor")
    if given.dtype not in dtypes:
        raise InputError(f"{name} is {given.dtype}: convert it to {' or '.join(map(str, dtypes))}")
    if given.device != like.device:
        raise InputError(f"{name} is on {given.device}, but the input is on {like.device}: move it there")
    if shape is not None and given.shape != shape:
        raise InputError(f"{name} has shape {tuple(given.shape)}, but must be {tuple(shape)}")


def check_reduction(
    variant: Variant, out: Any, x: Any, residual: Any, weight: Any, bias: Any, scale: Any
) -> None:
    expect("input", x, FLOATS, x)
    if x.dim() == 0:
        raise InputError("input has no dimensions: give it at least one")
    if variant.weights:
        expect("weight" if variant.weights == 1 else "gamma", weight, FLOATS, x, x.shape[-1:])
    if variant.weights == 2:
        expect("beta", bias, (weight.dtype,), x, x.shape[-1:])
    if variant.add:
        expect("residual", residual, (x.dtype,), x, x.shape)
    if out is not None or variant.quant:
        expect("out", out, _FP8 if variant.quant else (x.dtype,), x, x.shape)
    if not isinstance(scale, float):
        expect("scale", scale, (torch.float32,), x)
        if scale.numel() != 1:
            raise InputError(f"scale has shape {tuple(scale.shape)}: give a number, or a tensor of one value")


def check_writable(name: str, tensor: Tensor) -> None:
    if any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
        raise InputError(f"{name} is written, but is expanded so that its elements share memory: clone it")


def check_rope(x: Any, cos: Any, sin: Any) -> None:
    expect("x", x, FLOATS, x)
    expect("cos", cos, FLOATS, x)
    if x.dim() != 3:
        raise InputError(f"x has shape {tuple(x.shape)}, but must be (tokens, heads, dim)")
    if cos.dim() != 2 or cos.shape[0] != x.shape[0] or 2 * cos.shape[1] > x.shape[2]:
        raise InputError(
            f"cos has shape {tuple(cos.shape)}, but must be (tokens={x.shape[0]}, rotated dim / 2), "
            f"where the rotated dim is at most {x.shape[2]}"
        )
    expect("sin", sin, (cos.dtype,), x, cos.shape)


def elementwise_result(tensors: Sequence[Any]) -> tuple[torch.Size, torch.dtype]:
    """The shape and dtype of the output, by PyTorch's rules."""
    if not 0 < len(tensors) <= MAX_INPUTS:
        raise InputError(f"elementwise got {len(tensors)} tensors: give from 1 to {MAX_INPUTS}")
    for index, tensor in enumerate(tensors):
        expect(f"tensor {index}", tensor, FLOATS, tensors[0])
    try:
        shape = torch.broadcast_tensors(*tensors)[0].shape
    except RuntimeError:
        shapes = ", ".join([str(tuple(tensor.shape)) for tensor in tensors])
        raise InputError(f"the shapes {shapes} do not broadcast: sizes must be equal or 1") from None
    dtypes = [tensor.dtype for tensor in tensors if tensor.dim() or not shape]
    return shape, dtypes[0] if dtypes.count(dtypes[0]) == len(dtypes) else torch.float32
