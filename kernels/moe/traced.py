"""The layer under `torch.compile`: one op for each pass.

Traced through an `autograd.Function` instead, the activation's constants would fail with `dynamic=True`.
"""

from typing import Any

import torch
from torch import Tensor

from tuner.kernels.moe import passes
from tuner.kernels.moe.routing import empty_routing
from tuner.runtime.torch_ops import define

_INPUTS = (
    "Tensor x, Tensor gate_up, Tensor down, Tensor index, Tensor weights, "
    "Tensor? gate_up_bias, Tensor? down_bias"
)
_OPTIONS = "str activation, str layout, float? glu_alpha, float? linear_offset, float[]? clamp, int ep"
_OPTION_NAMES = [part.split()[1] for part in _OPTIONS.split(",")]


def _options(args: tuple[Any, ...]) -> passes.Options:
    return dict(zip(_OPTION_NAMES, args[-6:], strict=True))


def _fake_forward(*args: Any) -> list[Tensor]:
    x, gate_up, index = args[0], args[1], args[3]
    preact = x.new_empty(index.numel(), gate_up.shape[1])
    return [x.new_empty(x.shape), *empty_routing(index, gate_up.shape[0]), preact]


def _empty_gradient(tensor: Tensor) -> Tensor:
    if tensor.dim() == 3 and passes.is_transposed(tensor):
        return tensor.new_empty(tensor.mT.shape).mT
    return tensor.new_empty(tensor.shape)


def _run_backward(dout: Tensor, needs: list[bool], *args: Any) -> list[Tensor]:
    gradients = passes.backward(dout, list(args[:11]), _options(args), needs)
    return [
        (gradient if gradient.dim() == 3 else gradient.contiguous()).to(given.dtype)
        for gradient, given in zip(gradients, args, strict=False)
        if gradient is not None
    ]


def _fake_backward(dout: Tensor, needs: list[bool], *args: Any) -> list[Tensor]:
    return [_empty_gradient(given) for needed, given in zip(needs, args, strict=False) if needed]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:7], *output[1:])
    ctx.set_materialize_grads(False)
    ctx.options = inputs[7:]
    ctx.needs = [given is not None and given.requires_grad for given in inputs[:7]]


def _differentiate(ctx: Any, douts: list[Tensor]) -> tuple[Any, ...]:
    gradients = iter(_traced_backward(douts[0], ctx.needs, *ctx.saved_tensors, *ctx.options))
    return *(next(gradients) if needed else None for needed in ctx.needs), *[None] * len(ctx.options)


# Inference has an op of its own, as the autograd wrapper costs more than the layer's own Python.
traced_inference = define(
    f"moe_experts({_INPUTS}, Tensor? gate_up_scale, Tensor? down_scale, {_OPTIONS}) -> Tensor",
    lambda *args: passes.infer(args[:9], _options(args)),
    lambda x, *_: x.new_empty(x.shape),
)
traced_forward = define(
    f"moe_experts_forward({_INPUTS}, {_OPTIONS}) -> Tensor[]",
    lambda *args: passes.forward(args[:7], _options(args), train=True),
    _fake_forward,
)
_traced_backward = define(
    f"moe_experts_backward(Tensor dout, bool[] needs, {_INPUTS}, Tensor offsets, Tensor tokens, Tensor rows, "
    f"Tensor preact, {_OPTIONS}) -> Tensor[]",
    _run_backward,
    _fake_backward,
)
torch.library.register_autograd(traced_forward, _differentiate, setup_context=_save)
