"""`grouped_gemm_glu` in plain PyTorch, for CPUs and for GPUs that the CuTe code does not target.

A method yields x·wᵀ in pieces, as (rows, product); the rest is shared.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tuner.kernels.grouped.fields import Constants
from tuner.kernels.grouped.reference import activate, exact_product, gathered, group_ends, groups
from tuner.spec.config import Config
from tuner.spec.operator import Launch
from tuner.spec.problem import Problem

Pieces = Iterator[tuple[slice, Tensor]]
_BATCH_BYTES = 16 << 20


def _loop(x: Tensor, w: Tensor, ends: Tensor, config: Config) -> Pieces:
    """One product for each chunk of each expert. It reads the offsets on the host, so it is for CPUs."""
    for expert, start, end in groups(ends, len(x)):
        weights = w[expert].T.float() if config["upcast"] else w[expert].T
        for first in range(start, end, config["chunk"]):
            rows = slice(first, min(first + config["chunk"], end))
            yield rows, x[rows].to(weights.dtype) @ weights


def _grouped(x: Tensor, w: Tensor, ends: Tensor, config: Config) -> Pieces:
    yield slice(None), torch._grouped_mm(x, w.transpose(1, 2), offs=ends)


def _padded(x: Tensor, w: Tensor, ends: Tensor, config: Config) -> Pieces:
    """Cut the groups into blocks of equal height, and multiply a batch of blocks at a time."""
    block, rows, experts = config["block"], len(x), len(w)
    sizes = torch.diff(ends, prepend=ends.new_zeros(1))
    block_counts = (sizes + block - 1) // block
    block_ends = block_counts.cumsum(0)
    blocks = torch.arange(min(rows, rows // block + experts), device=x.device)
    owner = torch.searchsorted(block_ends, blocks, right=True).clamp(max=experts - 1)
    first = (ends - sizes)[owner] + (blocks - (block_ends - block_counts)[owner]) * block
    source = first[:, None] + torch.arange(block, device=x.device)  # (blocks, block)
    # Padding goes to a spare last row.
    target = torch.where(source < ends[owner, None], source, rows)
    product = x.new_empty((rows + 1, w.shape[1]), dtype=torch.float32)
    step = max(1, _BATCH_BYTES // (w[0].nbytes + block * x[0].nbytes))
    for part in zip(
        owner.split(step), source.clamp(max=rows - 1).split(step), target.split(step), strict=True
    ):
        product[part[2]] = exact_product(x[part[1]], w[part[0]].transpose(1, 2))
    yield slice(None), product[:rows]


_METHODS = {"loop": _loop, "grouped": _grouped, "padded": _padded}


def bind(config: Config, problem: Problem) -> Launch:
    method = _METHODS[config["method"]]

    def launch(
        x: Tensor,
        w: Tensor,
        offsets: Tensor,
        out: Tensor,
        preact: Tensor | None,
        bias: Tensor | None,
        alpha: Tensor | None,
        prob: Tensor | None,
        gather: Tensor | None,
        constants: Constants,
    ) -> None:
        ends = group_ends(offsets, len(out))
        row = torch.arange(len(out), device=out.device, dtype=torch.int32)
        if alpha is not None or bias is not None:
            owner = torch.searchsorted(ends, row, right=True).clamp(max=len(w) - 1)
        for rows, product in method(gathered(x, gather), w, ends, config):
            product = product.float()
            if alpha is not None:
                product *= alpha[owner[rows], None]
            if bias is not None:
                product += bias[owner[rows]]
            if preact is not None:
                preact[rows] = product
            result = activate(product, problem, constants)
            out[rows] = result if prob is None else result * prob[rows, None]
        unowned = (row >= ends[-1])[:, None]
        out.masked_fill_(unowned, 0)
        if preact is not None:
            preact.masked_fill_(unowned, 0)

    return launch


def stock(problem: Problem) -> Launch:
    """The call as model code writes it today."""

    def launch(x: Tensor, w: Tensor, offsets: Tensor, *rest: Tensor) -> Tensor:
        return activate(torch._grouped_mm(x, w.transpose(1, 2), offs=offsets), problem, rest[-1])  # type: ignore[arg-type]

    return launch
