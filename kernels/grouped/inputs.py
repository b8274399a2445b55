"""Seeded inputs for the grouped operators."""

import torch

from tuner.kernels.grouped.fields import DEFAULT_CONSTANTS
from tuner.spec.device import Work
from tuner.spec.dtypes import torch_dtype
from tuner.spec.operator import Case, Tensors
from tuner.spec.problem import Problem


def group_sizes(experts: int, rows: int, scenario: str, generator: torch.Generator) -> torch.Tensor:
    """Rows for each expert.

    `skewed` is like a trained router's load, and `even` is level. `ragged` leaves the first, middle and last
    experts empty and some rows in no group.
    """
    if scenario == "even":
        return torch.diff(torch.arange(experts + 1) * rows // experts)
    popularity = torch.exp(0.9 * torch.randn(experts, generator=generator))
    if scenario == "ragged":
        rows -= rows // 7
        if experts > 3:
            popularity[[0, experts // 2, -1]] = 0
    # A token's experts are distinct, so the first few rows never share one.
    distinct = min(rows, max(min(2, experts // 3), experts // 8, 1))
    picks = torch.multinomial(popularity, distinct, generator=generator)
    if rows > distinct:
        rest = torch.multinomial(popularity, rows - distinct, replacement=True, generator=generator)
        picks = torch.cat([picks, rest])
    return torch.bincount(picks, minlength=experts)


def glu_case(problem: Problem, sizes: torch.Tensor, tensors: Tensors) -> Case:
    """The case in which each expert has these many rows."""
    experts, k, n, rows = (problem[name] for name in ("experts", "k", "n", "rows"))
    dtype, device = torch_dtype(problem["dtype"]), tensors.device
    generator = tensors.generator("scales")
    skip = 0 if problem["aligned"] else 1
    if problem["w_major"] == "k":
        w = tensors.normal("w", (experts, 2 * n, k), dtype, k**-0.5)
    else:
        w = tensors.normal("w", (experts, k, 2 * n), dtype, k**-0.5).transpose(1, 2)

    def scales(count: int) -> torch.Tensor:
        return (0.5 + torch.rand(count, generator=generator)).to(device)

    args = {
        "x": tensors.normal("x", (skip + rows * k,), dtype)[skip:].view(rows, k),
        "w": w,
        "offsets": sizes.cumsum(0).to(device, torch.int32),
        "out": tensors.output((rows, n), dtype),
        "preact": tensors.output((rows, 2 * n), dtype) if problem["preact"] else None,
        "bias": tensors.normal("bias", (experts, 2 * n), dtype) if problem["bias"] else None,
        "alpha": scales(experts) if problem["alpha"] else None,
        "prob": scales(rows) if problem["prob"] else None,
        "gather": torch.randperm(rows, generator=generator).to(device, torch.int32)
        if problem["gather"]
        else None,
        "constants": DEFAULT_CONSTANTS,
    }
    elements = int((sizes > 0).sum()) * 2 * n * k + rows * (k + (3 if problem["preact"] else 1) * n)
    work = Work(bytes=2 * elements, flops=4 * int(sizes.sum()) * n * k)
    return Case(args, outputs=("out", "preact") if problem["preact"] else ("out",), work=work)
