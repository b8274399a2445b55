"""The definitions of the row operators, in float32."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tuner.kernels.rows import expression
from tuner.kernels.rows.variants import Variant

FUNCTIONS: dict[str, Any] = {
    **{name: getattr(torch, name) for name in expression.ARITY},
    **{
        name: partial(lambda test, a, b: test(a, b).float(), getattr(torch, name))
        for name in ("lt", "le", "eq")
    },
    "where": lambda test, a, b: torch.where(test > 0, a, b),
}


def normalized(variant: Variant, h: Tensor, weight: Any, bias: Any, eps: float) -> Tensor:
    """The statistic's function of each row of `h`, in the dtype of `h`."""
    if variant.statistic == "softmax":
        return torch.softmax(h, -1)
    weight = weight.to(h.dtype)
    if variant.statistic == "layer":
        return functional.layer_norm(h, h.shape[-1:], weight, bias.to(h.dtype), eps)
    return functional.rms_norm(h, h.shape[-1:], weight + 1 if variant.gemma else weight, eps)


def reduction(
    variant: Variant,
    out_dtype: torch.dtype,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: Tensor | float,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """The result, and what was normalised: the new residual."""
    h = x.float() if residual is None else x.float() + residual
    result = normalized(variant, h, weight, bias, eps)
    if variant.quant:
        limit = torch.finfo(out_dtype).max
        result = result.div_(scale if isinstance(scale, float) else scale.reshape(())).clamp_(-limit, limit)
    return result, h


def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    half, x = cos.shape[1], x.float()
    cos, sin = cos[:, None].float(), sin[:, None].float()
    a, b = (
        (x[..., 0 : 2 * half : 2], x[..., 1 : 2 * half : 2])
        if interleaved
        else x[..., : 2 * half].chunk(2, -1)
    )
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2).flatten(-2)
    return turned if 2 * half == x.shape[2] else torch.cat([turned, x[..., 2 * half :]], -1)


def elementwise(fn: str, inputs: Sequence[Tensor]) -> Tensor:
    """The function's value, in a shape that broadcasts to the output's."""
    constant = partial(torch.full, (), dtype=torch.float32, device=inputs[0].device)
    return expression.evaluate(fn, [tensor.float() for tensor in inputs], FUNCTIONS, constant)
