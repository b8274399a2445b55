"""The row operators as model code writes them today: the baselines. Each returns its results."""

from typing import Any

import torch
from torch import Tensor

from tuner.kernels.rows import expression, reference
from tuner.kernels.rows.variants import Variant
from tuner.spec.operator import Launch
from tuner.spec.problem import Problem


def reduction(variant: Variant) -> Launch:
    def launch(
        plan: None,
        out: Any,
        x: Tensor,
        residual: Any,
        weight: Any,
        bias: Any,
        scale: Any,
        eps: float,
        pdl: bool,
    ) -> Any:
        h = x if residual is None else x + residual
        if variant.quant:
            result, _ = reference.reduction(variant, out.dtype, h, None, weight, bias, scale, eps)
            result = result.to(out.dtype)
        else:
            result = reference.normalized(variant, h, weight, bias, eps)
        return result if residual is None else (result, h)

    return launch


def rope(problem: Problem) -> Launch:
    return lambda plan, out, x, cos, sin: reference.rope(x, cos, sin, problem["interleaved"]).to(x.dtype)


def elementwise(problem: Problem) -> Launch:
    def launch(plan: None, out: Tensor, *inputs: Tensor) -> Tensor:
        def constant(value: float) -> Tensor:
            return torch.full((), value, device=out.device)

        return expression.evaluate(problem["fn"], inputs, reference.FUNCTIONS, constant).to(out.dtype)

    return launch
