"""Calls the compiled kernels.

They take addresses and a list of sizes and strides, so one binary serves any rank and no view is made.
A launch works that list out from its tensors, unless its first argument is a filled `Plan`.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tuner.kernels.rows import geometry
from tuner.spec.operator import Launch

Plan = list[Any]
"""Empty at first. A launch fills it, for further calls whose tensors differ only in their addresses."""


@cache
def _anchor(device: torch.device) -> Tensor:
    """TVM-FFI takes the device, and the current stream on it, from a tensor among the arguments."""
    return torch.empty(0, dtype=torch.uint8, device=device)


def _fill(plan: Plan | None, device: torch.device, numbers: list[int]) -> Plan:
    from tvm_ffi import Shape

    plan = [] if plan is None else plan
    plan[:] = _anchor(device), Shape(tuple(numbers))
    return plan


def reduction(kernel: Callable[..., None]) -> Launch:
    def launch(
        plan: Plan | None,
        out: Tensor | None,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        scale: Tensor | float,
        eps: float,
        pdl: bool,
    ) -> None:
        out = x if out is None else out
        anchor, numbers = plan or _fill(plan, x.device, geometry.reduction_geometry(out, x, residual))
        scale_at, value = (0, scale) if isinstance(scale, float) else (scale.data_ptr(), 1.0)
        kernel(
            anchor,
            out.data_ptr(),
            x.data_ptr(),
            0 if residual is None else residual.data_ptr(),
            0 if weight is None else weight.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            scale_at,
            value,
            eps,
            pdl,
            numbers,
        )

    return launch


def rope(kernel: Callable[..., None]) -> Launch:
    def launch(plan: Plan | None, out: Tensor, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        anchor, numbers = plan or _fill(plan, x.device, geometry.rope_geometry(x, cos, sin))
        kernel(anchor, (out.data_ptr(), x.data_ptr(), cos.data_ptr(), sin.data_ptr()), numbers)

    return launch


def elementwise(kernel: Callable[..., None], dims: int) -> Launch:
    def launch(plan: Plan | None, out: Tensor, *inputs: Tensor) -> None:
        anchor, numbers = plan or _fill(plan, out.device, geometry.elementwise_geometry(out, inputs, dims))
        kernel(anchor, (out.data_ptr(), *map(Tensor.data_ptr, inputs)), numbers)

    return launch
