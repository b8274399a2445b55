"""The grouped GEMM family as users call it.

`x` is sorted by expert, and `offsets` is int32 (E,): where each expert's rows end. Rows past the last offset
come out as zero. With `gather` (rows,), row i reads x[gather[i]]. `config` forces a config. `ep` says
that about one row in `ep` belongs to a group, as under expert parallelism: it only chooses the config.

Operands in e4m3 come with `x_scale` (rows, ⌈K/128⌉) and `w_scale`, one for each 128 × 128 block of `w`. The
result is then bf16, or `out_dtype`. In e4m3 it is followed by its scales. Last come, if asked for, the copy
quantised down the columns with its scales, and each expert's largest magnitude.
"""

from typing import Any

import torch
from torch import Tensor

from tuner.kernels.grouped.calls import call
from tuner.kernels.grouped.checks import read_constants, read_out_dtype
from tuner.kernels.grouped.eager import Inputs, Options
from tuner.kernels.grouped.gradients import call_with_gradients, group_sums
from tuner.kernels.grouped.signature import NAMES, results
from tuner.runtime.torch_ops import config_text, refuse_gradients
from tuner.spec.config import Config
from tuner.spec.errors import InputError


def _plain_options(ep: int, config: Config | None) -> Any:
    return None, None, ("out",), ep, None if config is None else config_text(config)


def _call_fp8(
    kind: str,
    inputs: Inputs,
    out: Tensor | None,
    options: Options,
    constants: Any,
    x_scale: Tensor | None,
    w_scale: Tensor | None,
    dtype: torch.dtype | None,
    columnwise: bool,
    amax: bool,
) -> list[Tensor]:
    if torch.is_grad_enabled():
        given = [tensor for tensor in (*inputs, out, x_scale, w_scale) if isinstance(tensor, Tensor)]
        refuse_gradients(f"{NAMES[kind]} in FP8", *given)
    activation, layout, names, ep, forced = options
    out_dtype = read_out_dtype(dtype, out)
    wanted = dict.fromkeys(names, True) | {"out_dtype": out_dtype, "columnwise": columnwise, "amax": amax}
    options = (activation, layout, results(wanted), ep, forced)
    return call(kind, inputs, out, options, constants, (x_scale, w_scale, out_dtype))


def _one_or_all(tensors: Any) -> Any:
    return tuple(tensors) if len(tensors) > 1 else tensors[0]


def grouped_gemm_glu(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    *,
    activation: str = "swiglu",
    layout: str = "halves",
    bias: Tensor | None = None,
    alpha: Tensor | None = None,
    prob: Tensor | None = None,
    gather: Tensor | None = None,
    return_preact: bool = False,
    out: Tensor | None = None,
    glu_alpha: float | None = None,
    linear_offset: float | None = None,
    clamp: float | tuple[float, float] | None = None,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    return_columnwise: bool = False,
    return_amax: bool = False,
    ep: int = 1,
    config: Config | None = None,
) -> Any:
    """prob · f(gate, up), where gate and up split alpha · x·wᵀ + bias of the row's expert.

    `x` is (rows, K) and `w` is (E, 2N, K). Returns (rows, N), and with `return_preact` also the
    pre-activation (rows, 2N).
    """
    constants: Any = ()
    if not (glu_alpha is linear_offset is clamp is None):
        constants = read_constants(activation, glu_alpha, linear_offset, clamp)
    names = ("out", "preact") if return_preact else ("out",)
    options = (activation, layout, names, ep, None if config is None else config_text(config))
    inputs = (x, w, offsets, None, bias, alpha, prob, gather)
    if x_scale is w_scale is out_dtype is None and not (return_columnwise or return_amax):
        made = call_with_gradients("glu", inputs, out, options, constants)
        return tuple(made) if return_preact else made[0]
    fp8 = (x_scale, w_scale, out_dtype, return_columnwise, return_amax)
    return _one_or_all(_call_fp8("glu", inputs, out, options, constants, *fp8))


def grouped_gemm(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    *,
    bias: Tensor | None = None,
    alpha: Tensor | None = None,
    prob: Tensor | None = None,
    gather: Tensor | None = None,
    out: Tensor | None = None,
    ep: int = 1,
    config: Config | None = None,
) -> Tensor:
    """prob · (alpha · x·wᵀ + bias) with the row's expert. `x` is (rows, K) and `w` is (E, N, K)."""
    inputs = (x, w, offsets, None, bias, alpha, prob, gather)
    return call_with_gradients("plain", inputs, out, _plain_options(ep, config), ())[0]


def grouped_gemm_quant(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    *,
    bias: Tensor | None = None,
    alpha: Tensor | None = None,
    prob: Tensor | None = None,
    gather: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    return_columnwise: bool = False,
    return_amax: bool = False,
    ep: int = 1,
    config: Config | None = None,
) -> Any:
    """`grouped_gemm` on block-scaled e4m3 operands. `prob` is a scale for each row."""
    inputs = (x, w, offsets, None, bias, alpha, prob, gather)
    fp8 = (x_scale, w_scale, out_dtype, return_columnwise, return_amax)
    return _one_or_all(_call_fp8("quant", inputs, out, _plain_options(ep, config), (), *fp8))


def grouped_gemm_dglu(
    dy: Tensor,
    w: Tensor,
    offsets: Tensor,
    preact: Tensor,
    *,
    activation: str = "swiglu",
    layout: str = "halves",
    alpha: Tensor | None = None,
    prob: Tensor | None = None,
    gather: Tensor | None = None,
    return_dprob: bool = False,
    return_dbias: bool = False,
    return_act: bool = False,
    glu_alpha: float | None = None,
    linear_offset: float | None = None,
    clamp: float | tuple[float, float] | None = None,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    return_columnwise: bool = False,
    return_amax: bool = False,
    ep: int = 1,
    config: Config | None = None,
) -> Any:
    """The gradient (rows, 2N) of a GLU's pre-activation, when that of its result is alpha · dy·w.

    `dy` is (rows, K) and `w` is (E, K, N), the weights of the product that follows. After the gradient come
    those that are asked for: `prob`'s in float32, `bias`'s, and the forward result, recomputed.
    """
    refuse_gradients("grouped_gemm_dglu", dy, w, preact, alpha, prob)
    constants: Any = ()
    if not (glu_alpha is linear_offset is clamp is None):
        constants = read_constants(activation, glu_alpha, linear_offset, clamp)
    names = ("out",) + ("dprob",) * bool(return_dprob) + ("act",) * bool(return_act)
    options = (activation, layout, names, ep, None if config is None else config_text(config))
    inputs = (dy, w, offsets, preact, None, alpha, prob, gather)
    if x_scale is w_scale is out_dtype is None and not (return_columnwise or return_amax):
        made = call("dglu", inputs, None, options, constants)
    elif return_dbias and out_dtype == torch.float8_e4m3fn:
        raise InputError("return_dbias sums the gradient, so that must be 16-bit: leave out out_dtype")
    else:
        fp8 = (x_scale, w_scale, out_dtype, return_columnwise, return_amax)
        made = _call_fp8("dglu", inputs, None, options, constants, *fp8)
    if return_dbias:
        place = 2 if return_dprob else 1
        made = [*made[:place], group_sums(made[0], offsets, ep), *made[place:]]
    return _one_or_all(made)


def grouped_gemm_wgrad(
    x: Tensor, dy: Tensor, offsets: Tensor, *, ep: int = 1, config: Config | None = None
) -> Tensor:
    """dyᵀ·x over each expert's rows, as (E, N, K), for `x` (rows, K) and `dy` (rows, N)."""
    refuse_gradients("grouped_gemm_wgrad", x, dy)
    inputs = (x, dy, offsets, *(None,) * 5)
    return call("wgrad", inputs, None, _plain_options(ep, config), ())[0]


def gemm(a: Tensor, b: Tensor, *, out: Tensor | None = None, config: Config | None = None) -> Tensor:
    """a·b, for `a` (rows, K) and `b` (K, N)."""
    refuse_gradients("gemm", a, b, out)
    return call("dense", (a, b, *(None,) * 6), out, _plain_options(1, config), ())[0]
