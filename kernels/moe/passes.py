"""The layer's forward and backward passes, as calls of the operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuner.kernels.fp8.functions import quantize_fp8
from tuner.kernels.grouped.functions import (
    grouped_gemm,
    grouped_gemm_dglu,
    grouped_gemm_glu,
    grouped_gemm_quant,
    grouped_gemm_wgrad,
)
from tuner.kernels.moe.routing import combine, sort

Options = dict[str, Any]
"""The keywords that `grouped_gemm_glu` and `grouped_gemm_dglu` share."""


def infer(inputs: Sequence[Any], options: Options) -> Tensor:
    """`inputs` end with the two scales of FP8 weights, or None for each."""
    return forward(inputs[:7], options, False)[0] if inputs[7] is None else _forward_fp8(inputs, options)


def forward(inputs: Sequence[Any], options: Options, train: bool) -> list[Tensor]:
    """The result, followed with `train` by what the backward pass needs besides the inputs."""
    x, gate_up, down, index, weights, gate_up_bias, down_bias = inputs
    offsets, tokens, rows = sort(index, gate_up.shape[0])
    act = grouped_gemm_glu(
        x, gate_up, offsets, bias=gate_up_bias, gather=tokens, return_preact=train, **options
    )
    act, preact = act if train else (act, None)  # (rows, N), (rows, 2N)
    y = grouped_gemm(act, down, offsets, bias=down_bias, ep=options["ep"])  # (rows, H)
    del act
    out = combine(y, rows, offsets, weights)
    return [out] if preact is None else [out, offsets, tokens, rows, preact]


def _forward_fp8(inputs: Sequence[Any], options: Options) -> Tensor:
    """Each token is quantised once, and the first product quantises its own result."""
    x, gate_up, down, index, weights, gate_up_bias, down_bias, gate_up_scale, down_scale = inputs
    offsets, tokens, rows = sort(index, gate_up.shape[0])
    narrow, scale = quantize_fp8(x)
    act, scale = grouped_gemm_glu(
        narrow,
        gate_up,
        offsets,
        x_scale=scale,
        w_scale=gate_up_scale,
        out_dtype=narrow.dtype,
        bias=None if gate_up_bias is None else gate_up_bias.float(),
        gather=tokens,
        **options,
    )
    y = grouped_gemm_quant(
        act, down, offsets, scale, down_scale, bias=down_bias, out_dtype=x.dtype, ep=options["ep"]
    )
    return combine(y, rows, offsets, weights)


def backward(dout: Tensor, saved: list[Any], options: Options, needs: Sequence[bool]) -> list[Any]:
    """The gradient of each input that `needs` one, else None.

    `saved` has the inputs and the rest of `forward`'s results. It is emptied, to free them early.
    """
    x, gate_up, down, index, weights, gate_up_bias, down_bias, offsets, tokens, rows, preact = saved
    saved.clear()
    ep, biased = options["ep"], gate_up_bias is not None
    prob = weights.new_empty(tokens.shape, dtype=torch.float32)
    prob[rows] = weights.float()
    dy = dout.index_select(0, tokens)  # (rows, H)
    # One form of the call, whatever is frozen, so that one winner serves every kind of training.
    dpreact, dprob, *dbias, act = grouped_gemm_dglu(
        dy,
        down,
        offsets,
        preact,
        prob=prob,
        return_dprob=True,
        return_dbias=biased,
        return_act=True,
        **options,
    )
    del preact

    dx = dgate_up = ddown = ddown_bias = None
    # For a low peak of memory, the gradient of `down` goes first only if it frees more than it takes.
    if not needs[2] or dy.numel() + act.numel() > down.numel():
        ddown = _wgrad(down, act, dy, offsets, ep) if needs[2] else None
        del act, dy
    if needs[0]:
        dx = combine(grouped_gemm(dpreact, gate_up.transpose(1, 2), offsets, ep=ep), rows, offsets, None)
    if needs[1]:
        dgate_up = _wgrad(gate_up, x.index_select(0, tokens), dpreact, offsets, ep)
    del dpreact
    if needs[2] and ddown is None:
        ddown = _wgrad(down, act, dy, offsets, ep)
    dweights = dprob[rows]
    if down_bias is not None:
        ddown_bias, through_bias = _bias_gradients(dout, down_bias, index, weights)
        dweights += through_bias
    gradients = (dx, dgate_up, ddown, None, dweights, dbias[0] if biased else None, ddown_bias)
    return [gradient if needed else None for gradient, needed in zip(gradients, needs, strict=True)]


def is_transposed(w: Tensor) -> bool:
    return w.stride(1) == 1 and w.stride(2) != 1


def _wgrad(w: Tensor, x: Tensor, dy: Tensor, offsets: Tensor, ep: int) -> Tensor:
    """The gradient of `w`, laid out as `w` is, so that autograd keeps it without a copy."""
    if is_transposed(w):
        return grouped_gemm_wgrad(dy, x, offsets, ep=ep).transpose(1, 2)
    return grouped_gemm_wgrad(x, dy, offsets, ep=ep)


def _bias_gradients(dout: Tensor, bias: Tensor, index: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The second bias adds shares·bias to the output, where shares (tokens, E) holds the weights."""
    chosen = index[:, :, None] == torch.arange(bias.shape[0], device=index.device)  # (tokens, top_k, E)
    shares = torch.where(chosen, weights[:, :, None], 0).sum(1)
    dshares = dout @ bias.to(dout.dtype).T
    return shares.to(dout.dtype).T @ dout, torch.where(chosen, dshares[:, None], 0).sum(2)
