"""The launches of the sort and the combine: of their kernels, and in plain PyTorch.

Every tensor is contiguous, and `y` and `out` start on 16 bytes.
"""

from typing import Any

import torch
from torch import Tensor

from tuner.spec.operator import Launch


def cute_sort(compiled: Any, most_warps: int) -> Launch:
    def launch(index: Tensor, offsets: Tensor, tokens: Tensor, rows: Tensor) -> None:
        slots = index.numel()
        # The shortest spans that one wave of blocks covers, since each block reads every slot.
        span_bits = max(5, ((slots - 1) // most_warps).bit_length())
        compiled(offsets, (index.data_ptr(), tokens.data_ptr(), rows.data_ptr()), slots, span_bits)

    return launch


def portable_sort(narrow: bool) -> Launch:
    """With `narrow` the keys are 32-bit, which halves the passes of a radix sort."""

    def launch(index: Tensor, offsets: Tensor, tokens: Tensor, rows: Tensor) -> None:
        experts = len(offsets)
        bins = index.flatten().masked_fill(index.flatten() < 0, experts).clamp_(max=experts)
        bins, slots = (bins.int() if narrow else bins).sort(stable=True)
        numbers = torch.arange(max(experts, len(slots)), dtype=torch.int32, device=index.device)
        offsets.copy_(torch.searchsorted(bins, numbers[:experts].to(bins.dtype), right=True))
        tokens.copy_(slots // index.shape[1])
        rows.view(-1).scatter_(0, slots, numbers[: len(slots)])

    return launch


def cute_combine(compiled: Any) -> Launch:
    def launch(y: Tensor, rows: Tensor, offsets: Tensor, weights: Tensor | None, out: Tensor) -> None:
        at, size = (0, 0) if weights is None else (weights.data_ptr(), weights.element_size())
        compiled(offsets, (out.data_ptr(), y.data_ptr(), rows.data_ptr(), at), size, out.shape[0])

    return launch


def portable_combine(chunk: int) -> Launch:
    """It holds about `chunk` values in float32 at a time."""

    def launch(y: Tensor, rows: Tensor, offsets: Tensor, weights: Tensor | None, out: Tensor) -> None:
        step = max(1, chunk // (rows.shape[1] * y.shape[1]))
        for first in range(0, len(out), step):
            part = slice(first, first + step)
            values = y[rows[part]].float()  # (tokens, top_k, cols)
            if weights is not None:
                values *= weights[part, :, None]
            out[part] = values.masked_fill_(rows[part, :, None] >= offsets[-1], 0).sum(1)

    return launch
