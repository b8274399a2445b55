"""Calls of the sort and the combine, for arguments that the layer has checked."""

import torch
from torch import Tensor

from tuner.kernels.moe.operators import MOE_COMBINE, MOE_SORT
from tuner.runtime.dispatch import Dispatcher
from tuner.runtime.torch_ops import empty
from tuner.spec.dtypes import dtype_name

_SORTS, _COMBINES = Dispatcher(MOE_SORT), Dispatcher(MOE_COMBINE)


def empty_routing(index: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    (count, top_k), dtype = index.shape, torch.int32
    offsets, tokens = empty(index, (experts,), dtype), empty(index, (count * top_k,), dtype)
    return offsets, tokens, empty(index, (count, top_k), dtype)


def sort(index: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The offsets (E,), the token of each row (rows,) and the row of each slot (tokens, top_k)."""
    count, top_k = index.shape
    routing = empty_routing(index, experts)
    if not count:
        routing[0].zero_()
        return routing
    signature = ((count - 1).bit_length(), top_k, experts, index.dtype, index.device)
    launch = _SORTS.launches.get(signature)
    if launch is None:
        shape = {"experts": experts, "tokens": count, "top_k": top_k, "index_dtype": dtype_name(index.dtype)}
        launch = _SORTS.plan(signature, shape, index.device)
    launch(index.contiguous(), *routing)
    return routing


def combine(y: Tensor, rows: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
    """For each token, the sum of its rows of `y` that are in a group, weighted if `weights` are given."""
    (count, top_k), cols = rows.shape, y.shape[1]
    out = empty(y, (count, cols), y.dtype)
    if not count:
        return out
    signature = ((count - 1).bit_length(), top_k, cols, y.dtype, y.device)
    launch = _COMBINES.launches.get(signature)
    if launch is None:
        shape = {"tokens": count, "top_k": top_k, "cols": cols, "dtype": dtype_name(y.dtype)}
        launch = _COMBINES.plan(signature, shape, y.device)
    launch(y, rows, offsets, None if weights is None else weights.contiguous(), out)
    return out
