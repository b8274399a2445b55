"""The layer's backward pass, as calls of the operators.

Training saves only the pre-activation. The backward pass is `grouped_gemm_dglu`, which also recomputes the
gate's output, then a `grouped_gemm` and a `moe_combine` for the gradient of `x`, and a `grouped_gemm_wgrad`
for each weight that is not frozen.
"""

from typing import Any

import torch
from torch import Tensor

from tuner.kernels.grouped.gradients import (
    group_sums,
    input_gradient,
    packing_of,
    products_on,
    weight_gradient,
)
from tuner.kernels.grouped.kinds import preacts_per_column
from tuner.kernels.moe.routing import COMBINE
from tuner.kernels.moe.shapes import gathers_backward


def backward(saved: dict[str, Any], grads: dict[str, Any], needs: set[str]) -> dict[str, Any]:
    x, gate_up, down, weights = (saved[name] for name in ("x", "gate_up", "down", "top_k_weights"))
    offsets, tokens, rows, ep = (saved[name] for name in ("offsets", "tokens", "rows", "ep"))
    dout, gate = grads["out"], {name: saved[name] for name in ("activation", "layout", "constants")}
    width = saved["preact"].shape[1] // preacts_per_column(gate["activation"])
    gather = tokens if gathers_backward(width) else None

    def as_operand(by_token: Tensor) -> Tensor:
        return by_token.index_select(0, tokens) if gather is None else by_token.contiguous()

    first, second = packing_of(saved, needs, "gate_up"), packing_of(saved, needs, "down")
    prob = weights.new_empty(tokens.shape, dtype=torch.float32)
    prob.scatter_(0, rows.flatten(), weights.float().flatten())
    dy = as_operand(dout)
    # One form of the call, whatever is frozen, so that one winner serves every kind of training.
    dpreact, dprob, act = products_on(down, saved.get("format")).dglu.run(
        dy,
        down,
        offsets,
        gather,
        preact=saved.pop("preact"),
        prob=prob,
        return_dprob=True,
        return_act=True,
        ep=ep,
        alpha=saved.get("down_alpha"),
        **gate,
        **second,
    )
    found = {"top_k_weights": dprob.index_select(0, rows.flatten()).view(rows.shape)}
    # For a low peak of memory, the gradient of `down` goes first only if it frees more than it takes.
    # A symbolic size is not compared, as that would tie a compiled graph to one side of the bound.
    freed = act.numel() + (dy.numel() if gather is None else 0)
    if "down" not in needs or type(freed) is not int or freed > down.numel():
        found["down"] = weight_gradient(down, act, dy, offsets, ep, gather, "dy") if "down" in needs else None
        del act, dy
    if "x" in needs:
        by_row = input_gradient(dpreact, gate_up, offsets, first, alpha=saved.get("gate_up_alpha"), ep=ep)
        found["x"] = COMBINE.run(by_row, rows, offsets)
        del by_row
    if "gate_up" in needs:
        found["gate_up"] = weight_gradient(gate_up, as_operand(x), dpreact, offsets, ep, gather, "x")
    if "gate_up_bias" in needs:
        found["gate_up_bias"] = group_sums(dpreact, offsets, ep)
    del dpreact
    if "down" not in found:
        found["down"] = weight_gradient(down, act, dy, offsets, ep, gather, "dy")
    if (bias := saved["down_bias"]) is not None:
        found["down_bias"], through_bias = _bias_gradients(dout, bias, saved["top_k_index"], weights)
        found["top_k_weights"] += through_bias
    return found


def _bias_gradients(dout: Tensor, bias: Tensor, index: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The second bias adds shares·bias to the output, where shares (tokens, E) holds the weights."""
    chosen = index[:, :, None] == torch.arange(bias.shape[0], device=index.device)  # (tokens, top_k, E)
    shares = torch.where(chosen, weights[:, :, None], 0).sum(1)
    dshares = dout @ bias.to(dout.dtype).T
    return shares.to(dout.dtype).T @ dout, torch.where(chosen, dshares[:, None], 0).sum(2)
