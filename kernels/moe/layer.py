"""`moe_experts`: sort, gate and up, down, combine; and its backward."""

from typing import Any

import torch
from torch import Tensor

from tuner.kernels.grouped.functions import (
    grouped_gemm,
    grouped_gemm_dglu,
    grouped_gemm_glu,
    grouped_gemm_wgrad,
)
from tuner.kernels.moe.checks import check_layer
from tuner.kernels.moe.routing import combine, sort


def moe_experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "swiglu",
    layout: str = "halves",
    glu_alpha: float | None = None,
    linear_offset: float | None = None,
    clamp: float | tuple[float, float] | None = None,
    ep: int = 1,
) -> Tensor:
    """For each token of `x` (tokens, H), the weighted sum of what its experts make of it.

    `gate_up` is (E, 2N, H) and `down` is (E, H, N); for weights stored the other way round, pass their
    `transpose(1, 2)`. `top_k_index` and `top_k_weights` are (tokens, top_k), and ids outside 0 to E − 1 are
    skipped. `ep` says that about one id in `ep` is not: it chooses the configs, and changes no result.
    """
    tensors = (x, gate_up, down, top_k_index, top_k_weights, gate_up_bias, down_bias)
    check_layer(*tensors)
    options = {
        "activation": activation,
        "layout": layout,
        "glu_alpha": glu_alpha,
        "linear_offset": linear_offset,
        "clamp": clamp,
        "ep": ep,
    }
    if torch.is_grad_enabled() and any([t is not None and t.requires_grad for t in tensors]):
        return _Experts.apply(*tensors, options)
    return _forward(*tensors, options, keep_preact=False)[0]


def _forward(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    index: Tensor,
    weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    options: dict[str, Any],
    keep_preact: bool,
) -> tuple[Tensor, ...]:
    offsets, tokens, rows = sort(index, gate_up.shape[0])
    act = grouped_gemm_glu(
        x, gate_up, offsets, bias=gate_up_bias, gather=tokens, return_preact=keep_preact, **options
    )
    act, preact = act if keep_preact else (act, None)  # (rows, N), (rows, 2N)
    y = grouped_gemm(act, down, offsets, bias=down_bias, ep=options["ep"])  # (rows, H)
    del act
    return combine(y, rows, offsets, weights), offsets, tokens, rows, preact


class _Experts(torch.autograd.Function):
    """Of the activations it keeps only the pre-activation, from which the backward computes the rest."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate_up: Tensor,
        down: Tensor,
        index: Tensor,
        weights: Tensor,
        gate_up_bias: Tensor | None,
        down_bias: Tensor | None,
        options: dict[str, Any],
    ) -> Tensor:
        out, *made = _forward(x, gate_up, down, index, weights, gate_up_bias, down_bias, options, True)
        ctx.save_for_backward(x, gate_up, down, index, weights, down_bias, *made)
        ctx.options, ctx.biased = options, gate_up_bias is not None
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        x, gate_up, down, index, weights, down_bias, offsets, tokens, rows, preact = ctx.saved_tensors
        if not torch.compiler.is_compiling():
            if torch.is_grad_enabled():
                raise NotImplementedError("moe_experts has no second derivative: leave out create_graph=True")
            ctx.maybe_clear_saved_tensors()
        needs, ep = ctx.needs_input_grad, ctx.options["ep"]
        prob = weights.new_empty(tokens.shape, dtype=torch.float32)
        prob[rows] = weights.float()
        dy = dout.index_select(0, tokens)  # (rows, H)
        # One form of the call, whatever is frozen, so that one winner serves every kind of training.
        wanted = {"return_dprob": True, "return_dbias": ctx.biased, "return_act": True}
        dpreact, dprob, *dbias, act = grouped_gemm_dglu(
            dy, down, offsets, preact, prob=prob, **wanted, **ctx.options
        )
        del preact
        dx = dgate_up = ddown = ddown_bias = None
        # For a low peak of memory, the gradient of `down` goes first only if it frees more than it takes.
        down_first = dy.numel() + act.numel() > down.numel()
        if down_first:
            ddown = _wgrad(down, act, dy, offsets, ep) if needs[2] else None
            del act, dy
        if needs[0]:
            dx = combine(grouped_gemm(dpreact, gate_up.transpose(1, 2), offsets, ep=ep), rows, offsets, None)
        if needs[1]:
            dgate_up = _wgrad(gate_up, x.index_select(0, tokens), dpreact, offsets, ep)
        del dpreact
        if not down_first and needs[2]:
            ddown = _wgrad(down, act, dy, offsets, ep)
        dweights = dprob[rows]
        if down_bias is not None:
            ddown_bias, through_bias = _bias_gradients(dout, down_bias, index, weights)
            dweights = dweights + through_bias
        dgate_up_bias = dbias[0] if ctx.biased else None
        return dx, dgate_up, ddown, None, dweights, dgate_up_bias, ddown_bias, None


def _wgrad(w: Tensor, x: Tensor, dy: Tensor, offsets: Tensor, ep: int) -> Tensor:
    """The gradient of `w`, laid out as `w` is, so that autograd keeps it without a copy."""
    if w.stride(1) == 1 and w.stride(2) != 1:
        return grouped_gemm_wgrad(dy, x, offsets, ep=ep).transpose(1, 2)
    return grouped_gemm_wgrad(x, dy, offsets, ep=ep)


def _bias_gradients(dout: Tensor, bias: Tensor, index: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The second bias adds shares·bias to the output, where shares (tokens, E) holds the weights."""
    chosen = index[:, :, None] == torch.arange(bias.shape[0], device=index.device)  # (tokens, top_k, E)
    shares = torch.where(chosen, weights[:, :, None], 0).sum(1)
    dshares = dout @ bias.to(dout.dtype).T
    return shares.to(dout.dtype).T @ dout, torch.where(chosen, dshares[:, None], 0).sum(2)
