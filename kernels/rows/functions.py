"""The row operators as users call them. Names and argument order follow FlashInfer.

`enable_pdl` lets a kernel start while the one before it drains, on GPUs that can; None means on.
`config` forces a config.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tuner.kernels.rows import calls, checks, operators
from tuner.kernels.rows.tracing import trace
from tuner.runtime.torch_ops import config_text, define, refuse_gradients
from tuner.spec.config import Config
from tuner.spec.errors import InputError

_is_compiling = torch.compiler.is_compiling


def _fresh(x: Tensor, *rest: Any) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _reduction(op: operators.Reduction) -> Callable[..., Any]:
    """A function of (out, x, residual, weight, bias, scale, eps, enable_pdl, config), eager or traced."""
    name, variant, run = op.name, op.variant, calls.ReductionCalls(op).run
    shared = "Tensor? weight, Tensor? bias, Tensor? scales, float scale, float eps, bool pdl, str? config"

    def run_traced(
        out: Any, x: Any, residual: Any, weight: Any, bias: Any, scales: Any, scale: Any, *rest: Any
    ) -> Any:
        return run(out, x, residual, weight, bias, scale if scales is None else scales, *rest)

    def run_in_place(*args: Any) -> None:
        run_traced(*args)

    if variant.add or variant.quant:
        x_type = "Tensor(b!)" if variant.in_place else "Tensor"
        schema = f"{name}(Tensor(a!)? out, {x_type} x, Tensor(c!)? residual, {shared}) -> ()"
        traced = define(schema, run_in_place, lambda *args: None)
    else:
        schema = f"{name}(Tensor x, {shared}) -> Tensor"
        traced = define(schema, lambda x, *rest: run_traced(None, x, None, *rest), _fresh)

    def call(
        out: Any, x: Any, residual: Any, weight: Any, bias: Any, scale: Any, eps: float, pdl: Any, config: Any
    ) -> Any:
        forced = None if config is None else config_text(config)
        pdl = True if pdl is None else bool(pdl)
        if not _is_compiling():
            return run(out, x, residual, weight, bias, scale, float(eps), pdl, forced)
        checks.check_reduction(variant, out, x, residual, weight, bias, scale)
        scales, scale = (scale, 1.0) if isinstance(scale, Tensor) else (None, scale)
        refuse_gradients(name, out, x, residual, weight, bias, scales)
        rest = (weight, bias, scales, scale, eps, pdl, forced)
        if variant.add or variant.quant:
            return traced(out, x, residual, *rest)
        result = traced(x, *rest)
        return result if out is None else out.copy_(result)

    return call


_rmsnorm = _reduction(operators.RMSNORM)
_gemma_rmsnorm = _reduction(operators.GEMMA_RMSNORM)
_fused_add_rmsnorm = _reduction(operators.FUSED_ADD_RMSNORM)
_gemma_fused_add_rmsnorm = _reduction(operators.GEMMA_FUSED_ADD_RMSNORM)
_rmsnorm_quant = _reduction(operators.RMSNORM_QUANT)
_fused_add_rmsnorm_quant = _reduction(operators.FUSED_ADD_RMSNORM_QUANT)
_layernorm = _reduction(operators.LAYERNORM)
_softmax = _reduction(operators.SOFTMAX)
_ROPE = define(
    "rope(Tensor x, Tensor cos, Tensor sin, bool interleaved, str? config) -> Tensor", calls.run_rope, _fresh
)


def _scale(scale: Tensor | float) -> Tensor | float:
    return scale if isinstance(scale, Tensor) else float(scale)


def rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
    *,
    config: Config | None = None,
) -> Tensor:
    """input · rsqrt(mean(input²) + eps) · weight, over the last dimension."""
    return _rmsnorm(out, input, None, weight, None, 1.0, eps, enable_pdl, config)


def gemma_rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
    *,
    config: Config | None = None,
) -> Tensor:
    """`rmsnorm` with 1 + weight."""
    return _gemma_rmsnorm(out, input, None, weight, None, 1.0, eps, enable_pdl, config)


def fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
    *,
    config: Config | None = None,
) -> None:
    """In place, with h = input + residual in float32: residual ← h and input ← rmsnorm(h)."""
    _fused_add_rmsnorm(None, input, residual, weight, None, 1.0, eps, enable_pdl, config)


def gemma_fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
    *,
    config: Config | None = None,
) -> None:
    """`fused_add_rmsnorm` with 1 + weight."""
    _gemma_fused_add_rmsnorm(None, input, residual, weight, None, 1.0, eps, enable_pdl, config)


def rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    weight: Tensor,
    scale: Tensor | float,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
    *,
    config: Config | None = None,
) -> None:
    """out ← rmsnorm(input) / scale, in FP8 and saturating. `scale` is a number or a float32 tensor (1,)."""
    _rmsnorm_quant(out, input, None, weight, None, _scale(scale), eps, enable_pdl, config)


def fused_add_rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    scale: Tensor | float,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
    *,
    config: Config | None = None,
) -> None:
    """With h = input + residual in float32: residual ← h and out ← rmsnorm(h) / scale, in FP8."""
    _fused_add_rmsnorm_quant(out, input, residual, weight, None, _scale(scale), eps, enable_pdl, config)


def layernorm(
    input: Tensor,
    gamma: Tensor,
    beta: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
    *,
    config: Config | None = None,
) -> Tensor:
    """(input − mean) · rsqrt(variance + eps) · gamma + beta, over the last dimension."""
    return _layernorm(None, input, None, gamma, beta, 1.0, eps, enable_pdl, config)


def softmax(input: Tensor, *, enable_pdl: bool | None = None, config: Config | None = None) -> Tensor:
    """Over the last dimension. Entries of −inf give 0; a row of nothing else gives NaN, as in PyTorch."""
    return _softmax(None, input, None, None, None, 1.0, 0.0, enable_pdl, config)


def rope(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, *, config: Config | None = None
) -> Tensor:
    """Rotary embedding of x (tokens, heads, dim), by cos and sin (tokens, rotated dim / 2).

    A pair is a column of each half of the rotated part, or two neighbours if `interleaved`. Columns past
    the rotated part are copied.
    """
    forced = None if config is None else config_text(config)
    if not _is_compiling():
        return calls.run_rope(x, cos, sin, bool(interleaved), forced)
    checks.check_rope(x, cos, sin)
    refuse_gradients("rope", x, cos, sin)
    return _ROPE(x, cos, sin, bool(interleaved), forced)


def elementwise(fn: Callable[..., Any], *tensors: Tensor, config: Config | None = None) -> Tensor:
    """fn(*tensors) in one pass, with broadcasting, computed in float32 and rounded once.

    `fn` may use Python's arithmetic and comparisons, numbers, and PyTorch's common pointwise functions.
    """
    if not _is_compiling():
        return calls.run_elementwise(
            trace(fn, len(tensors)), tensors, None if config is None else config_text(config)
        )
    shape, dtype = checks.elementwise_result(tensors)
    refuse_gradients("elementwise", *tensors)
    if config is not None:
        raise InputError("under torch.compile, elementwise leaves fn to the compiler to fuse: give no config")
    # Dynamo guards on what fn closes over, which it could not do for an op that hid fn.
    return tensors[0].new_empty(shape, dtype=dtype).copy_(fn(*[tensor.float() for tensor in tensors]))
