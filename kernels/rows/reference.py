"""The definitions of the row operators, in float32."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tuner.kernels.rows import expression
from tuner.kernels.rows.variants import Variant


def _as_number(compare: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    return compare(a, b).float()


FUNCTIONS: dict[str, Any] = {
    **{name: getattr(torch, name) for name in expression.ARITY},
    **{name: partial(_as_number, getattr(torch, name)) for name in expression.COMPARISONS},
    "where": lambda test, a, b: torch.where(test > 0, a, b),
}


def normalized(variant: Variant, h: Tensor, args: Any) -> Tensor:
    """The result for the rows `h`, in their dtype. The other operands are in `args`."""
    if variant.statistic == "softmax":
        return torch.softmax(h, -1)
    weight = args.weight.to(h.dtype)
    if variant.statistic == "layer":
        return functional.layer_norm(h, h.shape[-1:], weight, args.bias.to(h.dtype), args.eps)
    result = functional.rms_norm(h, h.shape[-1:], weight + 1 if variant.gemma else weight, args.eps)
    if not variant.quant:
        return result
    scale = args.scale_value if args.scale is None else args.scale.reshape(())
    limit = torch.finfo(args.out.dtype).max
    return result.div_(scale).clamp_(-limit, limit)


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
