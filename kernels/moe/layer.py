"""`moe_experts` as users call it."""

from typing import Any

import torch
from torch import Tensor

from tuner.kernels.grouped.checks import clamp_bounds
from tuner.kernels.moe import passes
from tuner.kernels.moe.checks import check_layer
from tuner.kernels.moe.traced import traced_forward, traced_inference
from tuner.runtime.torch_ops import refuse_gradients


def moe_experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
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
    Weights in e4m3 come with a float32 scale for each 128 × 128 block, and are for inference only.
    """
    tensors = (x, gate_up, down, top_k_index, top_k_weights, gate_up_bias, down_bias)
    check_layer(*tensors, gate_up_scale, down_scale)
    options = {
        "activation": activation,
        "layout": layout,
        "glu_alpha": glu_alpha,
        "linear_offset": linear_offset,
        "clamp": clamp_bounds(clamp),
        "ep": ep,
    }
    inputs, tracing = (*tensors, gate_up_scale, down_scale), torch.compiler.is_compiling()
    if gate_up_scale is not None:
        refuse_gradients("moe_experts in FP8", *inputs)
    elif torch.is_grad_enabled() and any([t is not None and t.requires_grad for t in tensors]):
        return (
            traced_forward(*tensors, *options.values())[0] if tracing else _Experts.apply(*tensors, options)
        )
    return traced_inference(*inputs, *options.values()) if tracing else passes.infer(inputs, options)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        *inputs, ctx.options = args
        out, *made = passes.forward(inputs, ctx.options, train=True)
        ctx.save_for_backward(*inputs, *made)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("moe_experts has no second derivative: leave out create_graph=True")
        saved = list(ctx.saved_tensors)
        ctx.maybe_clear_saved_tensors()
        return *passes.backward(dout, saved, ctx.options, ctx.needs_input_grad[:-1]), None
