"""The launches of the products in plain PyTorch.

Each method yields x·wᵀ in pieces, as (rows, product), and the reference's epilogue finishes them.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tuner.kernels.grouped import signature
from tuner.kernels.grouped.reference import (
    exact_product,
    finish,
    group_ends,
    groups,
    operands,
    owners,
    quantise,
    unrounded,
)
from tuner.spec.config import Config
from tuner.spec.operator import Launch
from tuner.spec.problem import Problem

Pieces = Iterator[tuple[slice, Tensor]]
_BATCH_BYTES = 16 << 20
_GRADIENT_VALUES = 1 << 29
_ROW_RESULTS = ("out", "preact", "act", "dprob")


def _loop(x: Tensor, w: Tensor, ends: Tensor, config: Config) -> Pieces:
    """One product for each chunk of each expert. It reads the offsets on the host, so it is for CPUs."""
    for expert, group in groups(ends):
        weights = w[expert].T.float() if config["upcast"] else w[expert].T
        for first in range(group.start, group.stop, config["chunk"]):
            rows = slice(first, min(first + config["chunk"], group.stop))
            yield rows, x[rows].to(weights.dtype) @ weights


def _grouped(x: Tensor, w: Tensor, ends: Tensor, config: Config) -> Pieces:
    yield slice(None), torch._grouped_mm(x, w.mT, offs=ends)


def _blocks(ends: Tensor, rows: int, block: int) -> tuple[Tensor, Tensor]:
    """Cut the groups into blocks of equal height: the expert of each, and its rows, padded with `rows`."""
    sizes = torch.diff(ends, prepend=ends.new_zeros(1))
    counts = (sizes + block - 1) // block
    block_ends = counts.cumsum(0)
    blocks = torch.arange(min(rows, rows // block + len(ends)), device=ends.device)
    owner = torch.searchsorted(block_ends, blocks, right=True).clamp(max=len(ends) - 1)
    first = (ends - sizes)[owner] + (blocks - (block_ends - counts)[owner]) * block
    members = first[:, None] + torch.arange(block, device=ends.device)
    return owner, torch.where(members < ends[owner, None], members, rows)


def _padded(x: Tensor, w: Tensor, ends: Tensor, config: Config) -> Pieces:
    experts, members = _blocks(ends, len(x), config["block"])
    product = x.new_empty((len(x) + 1, w.shape[1]), dtype=torch.float32)
    step = max(1, _BATCH_BYTES // ((w.shape[1] + config["block"]) * x[0].nbytes))
    for owner, rows in zip(experts.split(step), members.split(step), strict=True):
        product[rows] = exact_product(x[rows.clamp(max=len(x) - 1)], w[owner].mT)
    yield slice(None), product[:-1]


_METHODS = {"loop": _loop, "grouped": _grouped, "padded": _padded}


def _by_rows(kind: str, config: Config, problem: Problem, args: dict[str, Any]) -> None:
    x, w = operands(kind, problem, args)
    if "w_list" in problem and config["method"] != "loop":
        w = torch.stack(w)
    ends = group_ends(args["offsets"], len(x))
    results = {name: args[name] for name in signature.results(kind, problem) if name in _ROW_RESULTS}
    if "out_dtype" in problem:
        results["out"] = unrounded(kind, problem, args["out"])
    owner = owners(ends, len(x))
    experts = owner if args["alpha"] is None and args["bias"] is None else owner.clamp(max=len(ends) - 1)
    for rows, product in _METHODS[config["method"]](x, w, ends, config):
        values = finish(kind, problem, args, product.float(), rows, experts[rows])
        for name, result in results.items():
            result[rows] = values[name]
    for result in results.values():
        result.view(len(x), -1).masked_fill_((owner == len(ends))[:, None], 0)
    if "out_dtype" in problem:
        for name, value in quantise(problem, args, results["out"], ends).items():
            args[name].copy_(value)


def _weight_gradient(config: Config, x: Tensor, dy: Tensor, offsets: Tensor, out: Tensor) -> None:
    """A large gradient is made a few experts at a time, as two of the methods need a copy of their result."""
    ends, step = group_ends(offsets, len(x)), max(1, _GRADIENT_VALUES // out[0].numel())
    if config["method"] == "loop" or step >= len(out):
        return _gradient_of_groups(config, x, dy, ends, out)
    for first in range(0, len(out), step):
        # The offsets stay on the device, so the rows are moved up until these experts' come first.
        start, experts = ends[first - 1] if first else 0, slice(first, first + step)
        rows = (torch.arange(len(x), device=x.device) + start).clamp_(max=len(x) - 1)
        _gradient_of_groups(config, x[rows], dy[rows], ends[experts] - start, out[experts])


def _gradient_of_groups(config: Config, x: Tensor, dy: Tensor, ends: Tensor, out: Tensor) -> None:
    if config["method"] == "grouped":
        empty = torch.diff(ends, prepend=ends.new_zeros(1)) == 0
        torch.where(empty[:, None, None], out.new_zeros(()), torch._grouped_mm(dy.T, x, offs=ends), out=out)
    elif config["method"] == "loop":
        out.zero_()
        for expert, rows in groups(ends):
            out[expert] = exact_product(dy[rows].T, x[rows]) if config["upcast"] else dy[rows].T @ x[rows]
    else:
        experts, members = _blocks(ends, len(x), config["block"])
        x, dy = (torch.nn.functional.pad(matrix, (0, 0, 0, 1)) for matrix in (x, dy))
        total = torch.zeros_like(out, dtype=torch.float32)
        # One block at a time keeps the order of the sums fixed.
        for owner, rows in zip(experts.split(1), members, strict=True):
            total.index_add_(0, owner, exact_product(dy[rows].T, x[rows])[None])
        out.copy_(total)


def bind(kind: str, config: Config, problem: Problem) -> Launch:
    def launch(args: signature.Arguments) -> None:
        with torch._C._DisableAutocast():  # It would round the float32 products' operands.
            if kind == "wgrad":
                dy, x = operands(kind, problem, args._asdict())
                _weight_gradient(config, x[0].T, dy.T, args.offsets, args.out)
            elif config["method"] == "mm" and args.w_scale is not None:
                x, w = operands(kind, problem, args._asdict())
                args.out.copy_(x @ w[0].T)
            elif config["method"] == "mm":
                torch.mm(args.x, args.w, out=args.out)
            else:
                _by_rows(kind, config, problem, args._asdict())

    return launch


def stock(kind: str, problem: Problem) -> Launch:
    """The call as model code writes it today."""

    def launch(given: signature.Arguments) -> Tensor:
        args = given._asdict()
        x, w = operands(kind, problem, args)
        if kind == "dense":
            return x @ w[0].T
        offsets = args["offsets"]
        if kind == "wgrad":
            return torch._grouped_mm(x, w[0].T, offs=offsets)
        experts = None
        if args["alpha"] is not None or args["bias"] is not None:
            experts = owners(offsets, len(x)).clamp(max=len(offsets) - 1)
        product = torch._grouped_mm(x, w.mT, offs=offsets)
        return finish(kind, problem, args, product, slice(None), experts)["out"].to(x.dtype)

    return launch
