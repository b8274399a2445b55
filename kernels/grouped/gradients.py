"""Autograd for `grouped_gemm` and `grouped_gemm_glu`, from the family's other operators."""

from typing import Any

import torch
from torch import Tensor

from tuner.kernels.grouped.calls import call
from tuner.kernels.grouped.eager import Inputs, Options
from tuner.kernels.grouped.reference import activate, gathered, preact_gradient
from tuner.kernels.grouped.signature import DEFAULT_CONSTANTS
from tuner.spec.errors import InputError


def _product(kind: str, ep: int, x: Tensor, w: Tensor, offsets: Tensor, *sides: Tensor | None) -> Tensor:
    """`sides` are bias, alpha, prob and gather, or none of them."""
    inputs = (x, w, offsets, None, *(sides or (None,) * 4))
    return call(kind, inputs, None, (None, None, ("out",), ep, None), ())[0]


def group_sums(values: Tensor, offsets: Tensor, ep: int) -> Tensor:
    """The sum of each group's rows: a weight gradient against ones, eight wide for TMA's sake."""
    return _product("wgrad", ep, values, values.new_ones(values.shape[0], 8), offsets)[:, 0]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kind: str, options: Options, constants: Any, *inputs: Any) -> tuple[Tensor, ...]:
        activation, layout, _, ep, forced = options
        ctx.ep = ep
        names = ("out", "preact") if kind == "glu" else ("out",)
        results = call(kind, inputs, None, (activation, layout, names, ep, forced), constants)
        ctx.gate = (activation, layout, constants or DEFAULT_CONSTANTS) if kind == "glu" else None
        ctx.save_for_backward(*inputs[:3], *inputs[4:], results[1] if kind == "glu" else None)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor | None, dpreact: Tensor | None = None) -> tuple[Tensor | None, ...]:
        x, w, offsets, bias, alpha, prob, gather, preact = ctx.saved_tensors
        need_x, need_w, _, _, need_bias, need_alpha, need_prob, _ = ctx.needs_input_grad[3:]
        dx = dw = dbias = dalpha = dprob = None
        grad = dpreact
        if dout is not None:
            if need_prob and ctx.gate is None:
                dprob = (
                    dout.float() * _product("plain", ctx.ep, x, w, offsets, bias, alpha, None, gather)
                ).sum(1)
            elif need_prob:
                dprob = (dout * activate(preact.float(), *ctx.gate)).sum(1)
            grad = dout if prob is None else dout.float() * prob[:, None]
            if ctx.gate is not None:
                grad = preact_gradient(grad.float(), preact.float(), *ctx.gate)
                grad = grad if dpreact is None else grad + dpreact
        if grad is None:
            return (None,) * 11
        grad = grad.to(x.dtype).contiguous()  # of alpha·P + bias

        if need_x:
            dx = _product("plain", ctx.ep, grad, w.mT, offsets, None, alpha, None, None)
            if gather is not None:
                # Unlike index_add_, this sums in a fixed order on a GPU.
                tokens = (gather.clamp(0, x.shape[0] - 1),)
                dx = torch.zeros_like(x, dtype=torch.float32).index_put_(tokens, dx.float(), accumulate=True)
        if need_w or need_alpha:
            rows = gathered(x, gather)
            # The gradient takes the weights' own orientation, which spares autograd a copy.
            transposed = w.stride(2) != 1
            dw = (
                _product("wgrad", ctx.ep, grad, rows, offsets).mT
                if transposed
                else _product("wgrad", ctx.ep, rows, grad, offsets)
            )
            if need_alpha:
                dalpha = (dw.float() * w).sum((1, 2))
            if alpha is not None:
                dw = dw * alpha[:, None, None]
        if need_bias:
            dbias = group_sums(grad, offsets, ctx.ep)
        pairs = ((dx, x), (dw if need_w else None, w), (dbias, bias), (dalpha, alpha), (dprob, prob))
        dx, dw, dbias, dalpha, dprob = [
            None if value is None else value.to(given.dtype) for value, given in pairs
        ]
        return None, None, None, dx, dw, None, None, dbias, dalpha, dprob, None


def call_with_gradients(
    kind: str, inputs: Inputs, out: Tensor | None, options: Options, constants: Any
) -> Any:
    """`call`, recorded for autograd where an input needs a gradient."""
    if torch.is_grad_enabled():
        for tensor in (*inputs, out):
            if tensor is not None and getattr(tensor, "requires_grad", False):
                if out is not None:
                    raise InputError(
                        "out= cannot carry a gradient, but an argument requires one: leave it out"
                    )
                if torch.compiler.is_compiling():
                    # With dynamic=True floats are symbolic, which a traced autograd.Function cannot take.
                    constants = tuple(
                        [torch.fx.experimental.symbolic_shapes.guard_scalar(c) for c in constants]
                    )
                return _Differentiable.apply(kind, options, constants, *inputs)
    return call(kind, inputs, out, options, constants)
