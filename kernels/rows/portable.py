"""The row operators in plain PyTorch. On a CPU, slices of `chunk` elements keep the temporaries in cache."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from tuner.kernels.rows import reference
from tuner.kernels.rows.variants import Variant
from tuner.spec.config import Config
from tuner.spec.operator import Launch
from tuner.spec.problem import Problem


def _slices(out: Tensor, chunk: int) -> Iterator[Any]:
    """Indices that cut the first of several dimensions into pieces of about `chunk` elements."""
    if out.dim() < 2:
        yield ...
        return
    step = max(1, chunk * len(out) // max(1, out.numel()))
    for first in range(0, len(out), step):
        yield slice(first, first + step)


def reduction(variant: Variant, config: Config) -> Launch:
    def launch(
        plan: object,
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
        for rows in _slices(out, config["chunk"]):
            if not config["upcast"]:
                out[rows] = reference.normalized(variant, x[rows], weight, bias, eps)
                continue
            added = None if residual is None else residual[rows]
            out[rows], h = reference.reduction(variant, out.dtype, x[rows], added, weight, bias, scale, eps)
            if added is not None:
                added.copy_(h)

    return launch


def rope(config: Config, problem: Problem) -> Launch:
    def launch(plan: object, out: Tensor, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        for rows in _slices(out, config["chunk"]):
            out[rows] = reference.rope(x[rows], cos[rows], sin[rows], problem["interleaved"])

    return launch


def elementwise(config: Config, problem: Problem) -> Launch:
    def launch(plan: object, out: Tensor, *inputs: Tensor) -> None:
        for rows in _slices(out, config["chunk"]):
            parts = [x[rows] if x.dim() == out.dim() and x.shape[:1] != (1,) else x for x in inputs]
            out[rows].copy_(reference.elementwise(problem["fn"], parts))

    return launch
