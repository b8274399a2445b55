"""The definitions of the sort and the combine."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def sort(index: Tensor, experts: int) -> dict[str, Tensor]:
    """`offsets` ends each expert's rows, `tokens` gives each row's token, and `rows` each slot's row.

    Slots that name no expert take the rows past the last offset.
    """
    bins = torch.where((index >= 0) & (index < experts), index, experts).flatten()
    slots = bins.argsort(stable=True)
    return {
        "offsets": torch.bincount(bins, minlength=experts)[:experts].cumsum(0).int(),
        "tokens": (slots // index.shape[1]).int(),
        "rows": slots.argsort().view(index.shape).int(),
    }


def combine(args: Mapping[str, Any]) -> dict[str, Tensor]:
    """For each token, the weighted sum of those of its rows that lie before the last offset."""
    out = torch.zeros_like(args["out"], dtype=torch.float32)
    for k, rows in enumerate(args["rows"].unbind(1)):
        term = args["y"][rows].float() * (1 if args["weights"] is None else args["weights"][:, k, None])
        out += torch.where(rows[:, None] < args["offsets"][-1], term, 0)
    return {"out": out}
