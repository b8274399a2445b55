"""The grouped GEMM family as users call it.

`x` is sorted by expert, and `offsets` is int32 (E,): where each expert's rows end. Rows past the last offset
come out as zero. With `gather` (rows,), row i reads x[gather[i]]. `config` forces a config. `ep` says
that about one row in `ep` belongs to a group, as under expert parallelism: it only chooses the config.
"""

from typing import Any

from torch import Tensor

from tuner.kernels.grouped.calls import call
from tuner.kernels.grouped.checks import read_constants
from tuner.kernels.grouped.gradients import call_with_gradients, group_sums
from tuner.kernels.grouped.signature import DEFAULT_CONSTANTS
from tuner.runtime.torch_ops import config_text, refuse_gradients
from tuner.spec.config import Config


def _plain_options(ep: int, config: Config | None) -> Any:
    return None, None, ("out",), ep, None if config is None else config_text(config)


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
    ep: int = 1,
    config: Config | None = None,
) -> Any:
    """prob · f(gate, up), where gate and up split alpha · x·wᵀ + bias of the row's expert.

    `x` is (rows, K) and `w` is (E, 2N, K). Returns (rows, N), and with `return_preact` also the
    pre-activation (rows, 2N).
    """
    constants = DEFAULT_CONSTANTS
    if not (glu_alpha is linear_offset is clamp is None):
        constants = read_constants(activation, glu_alpha, linear_offset, clamp)
    names = ("out", "preact") if return_preact else ("out",)
    options = (activation, layout, names, ep, None if config is None else config_text(config))
    results = call_with_gradients(
        "glu", (x, w, offsets, None, bias, alpha, prob, gather), out, options, constants
    )
    return tuple(results) if return_preact else results[0]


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
    return call_with_gradients("plain", inputs, out, _plain_options(ep, config), DEFAULT_CONSTANTS)[0]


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
    ep: int = 1,
    config: Config | None = None,
) -> Any:
    """The gradient (rows, 2N) of a GLU's pre-activation, when that of its result is alpha · dy·w.

    `dy` is (rows, K) and `w` is (E, K, N), the weights of the product that follows. After the gradient come
    those that are asked for: `prob`'s in float32, `bias`'s, and the forward result, recomputed.
    """
    refuse_gradients("grouped_gemm_dglu", dy, w, preact, alpha, prob)
    constants = DEFAULT_CONSTANTS
    if not (glu_alpha is linear_offset is clamp is None):
        constants = read_constants(activation, glu_alpha, linear_offset, clamp)
    names = ("out",) + ("dprob",) * bool(return_dprob) + ("act",) * bool(return_act)
    options = (activation, layout, names, ep, None if config is None else config_text(config))
    results = call("dglu", (dy, w, offsets, preact, None, alpha, prob, gather), None, options, constants)
    if return_dbias:
        place = 2 if return_dprob else 1
        results = [*results[:place], group_sums(results[0], offsets, ep), *results[place:]]
    return tuple(results) if len(results) > 1 else results[0]


def grouped_gemm_wgrad(
    x: Tensor, dy: Tensor, offsets: Tensor, *, ep: int = 1, config: Config | None = None
) -> Tensor:
    """dyᵀ·x over each expert's rows, as (E, N, K), for `x` (rows, K) and `dy` (rows, N)."""
    refuse_gradients("grouped_gemm_wgrad", x, dy)
    return call("wgrad", (x, dy, offsets, *(None,) * 5), None, _plain_options(ep, config), DEFAULT_CONSTANTS)[
        0
    ]


def gemm(a: Tensor, b: Tensor, *, out: Tensor | None = None, config: Config | None = None) -> Tensor:
    """a·b, for `a` (rows, K) and `b` (K, N)."""
    refuse_gradients("gemm", a, b, out)
    return call("dense", (a, b, *(None,) * 6), out, _plain_options(1, config), DEFAULT_CONSTANTS)[0]
