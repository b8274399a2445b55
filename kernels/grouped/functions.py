"""The grouped GEMM family as users call it.

`x` is sorted by expert, and `offsets` is int32 (E,): where each expert's rows end. Rows past the last offset
come out as zero. With `gather` (rows,), row i reads x[gather[i]]. `config` forces a config. `ep` says
that about one row in `ep` belongs to a group, as under expert parallelism: it only chooses the config.

Operands in e4m3 come with `x_scale` (rows, ⌈K/128⌉) and `w_scale`, one for each 128 × 128 block of `w`. The
result is then bf16, or `out_dtype`. In e4m3 it is followed by its scales. Last come, if asked for, the copy
quantised down the columns with its scales, and each expert's largest magnitude.

`format` names one of the other formats. With `x_scale` both operands have it, and a result in it is followed
by its scales. Without, only the weights do, which are then packed along their last dimension.
In 16 bits, `w` may be a list with one tensor for each expert.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuner.kernels import repacking
from tuner.kernels.formats import FOR_WEIGHTS, REPACKED, ROW_FORMATS, require_whole_runs
from tuner.kernels.grouped.calls import as_stored, product, read_constants, read_out_dtype
from tuner.kernels.grouped.gradients import DGLU, GLU, PLAIN, WGRAD, WGRAD_GATHERING, group_sums, products_on
from tuner.kernels.grouped.kinds import WITH_WEIGHTS
from tuner.runtime.lists import LISTS
from tuner.spec.config import Config
from tuner.spec.dtypes import dtype_name
from tuner.spec.errors import InputError

DENSE = product("dense", "bf16")
GLU_FP8, QUANT, DGLU_FP8 = (product(kind, "e4m3") for kind in ("glu", "quant", "dglu"))
_SCALED = {kind: product(kind, "scaled") for kind in ("glu", "quant", "dglu", "dense")}
Weights = Tensor | Sequence[Tensor]


def _further_forms(kind: str, x: Tensor, w: Any, format: str | None, **given: Any) -> Any:
    """A call that names a format or lists its weights. Of `given`, None and False stand for left out."""
    given = {name: value for name, value in given.items() if value is not None and value is not False}
    if format is None and isinstance(w, LISTS):
        function, w, case = getattr(products_on(w, format), kind), list(w), "a list of weights"
    elif not isinstance(format, str):
        raise InputError(
            f"format is {format!r:.60}, but w_scale and w_zero need one: give {' or '.join(FOR_WEIGHTS)}"
        )
    elif kind in WITH_WEIGHTS and "x_scale" not in given:
        function, w = getattr(products_on(w, format), kind), as_stored(w, format)
        case = "4-bit weights and 16-bit activations"
    else:
        function, x, w, case = _SCALED[kind], as_stored(x, format, rank=2), as_stored(w, format), format
        given["out_dtype"] = read_out_dtype(given.get("out_dtype"), given.get("out"), format)
    if format is not None:
        given |= {
            name: as_stored(given[name], format) for name in ("x_scale", "w_scale", "out") if name in given
        }
        given["format"] = format
    for name in given:
        if name not in function.parameters:
            raise InputError(f"{name} does not go with {case}: leave it out")
    return function.run(x, w, **given)


def repack(w: Tensor, format: str, *, undo: bool = False) -> Tensor:
    """4-bit weights (E, rows, K/2) with their bits in the order that Hopper widens fastest.

    The result is uint16 (E, rows, K/4). It takes the place of `w`, of which nothing is kept, and goes with
    the same `format`, scales and zero points. With `undo` it turns back into a checkpoint's bytes.
    """
    if format not in FOR_WEIGHTS:
        raise InputError(f"format is {format!r:.60}: give {' or '.join(FOR_WEIGHTS)}")
    form, w = ROW_FORMATS[format], as_stored(w, format)
    if not isinstance(w, Tensor) or w.dim() != 3 or dtype_name(w.dtype) not in (form.storage, REPACKED):
        given = f"{w.dtype} of shape {tuple(w.shape)}" if isinstance(w, Tensor) else f"a {type(w).__name__}"
        raise InputError(f"w is {given}: give the values of all experts. In {format} {form.summary}")
    require_whole_runs("K", 2 * w.shape[-1] * w.itemsize)
    if (dtype_name(w.dtype) == REPACKED) != undo:
        return w
    return (repacking.restored if undo else repacking.repacked)(w, form.element)


def grouped_gemm_glu(
    x: Tensor,
    w: Weights,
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
    format: str | None = None,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    w_zero: Tensor | None = None,
    out_dtype: torch.dtype | str | None = None,
    return_columnwise: bool = False,
    return_amax: bool = False,
    ep: int = 1,
    config: Config | None = None,
) -> Any:
    """prob · f(gate, up), where gate and up split alpha · x·wᵀ + bias of the row's expert.

    `x` is (rows, K) and `w` is (E, 2N, K). Returns (rows, N), and with `return_preact` also the
    pre-activation (rows, 2N). The activation `relu2` has no gate, and with it N stands for 2N.
    """
    constants = read_constants(activation, glu_alpha, linear_offset, clamp)
    if format is not None or w_zero is not None or isinstance(w, LISTS):
        return _further_forms(
            "glu", x, w, format, offsets=offsets, gather=gather, bias=bias, alpha=alpha, prob=prob, out=out,
            x_scale=x_scale, w_scale=w_scale, w_zero=w_zero, activation=activation, layout=layout, ep=ep,
            constants=constants, out_dtype=out_dtype, return_preact=bool(return_preact), config=config,
            return_columnwise=bool(return_columnwise), return_amax=bool(return_amax),
        )  # fmt: skip
    if x_scale is w_scale is out_dtype is None and not (return_columnwise or return_amax):
        return GLU.run(
            x, w, offsets, gather, bias, alpha, prob, activation, layout, constants, ep, bool(return_preact),
            config, out,
        )  # fmt: skip
    return GLU_FP8.run(
        x, w, offsets, gather, x_scale, w_scale, bias, alpha, prob, activation, layout, constants,
        ep=ep, out_dtype=read_out_dtype(out_dtype, out), return_preact=bool(return_preact),
        return_columnwise=bool(return_columnwise), return_amax=bool(return_amax), config=config, out=out,
    )  # fmt: skip


def grouped_gemm(
    x: Tensor,
    w: Weights,
    offsets: Tensor,
    *,
    bias: Tensor | None = None,
    alpha: Tensor | None = None,
    prob: Tensor | None = None,
    gather: Tensor | None = None,
    out: Tensor | None = None,
    format: str | None = None,
    w_scale: Tensor | None = None,
    w_zero: Tensor | None = None,
    ep: int = 1,
    config: Config | None = None,
) -> Tensor:
    """prob · (alpha · x·wᵀ + bias) with the row's expert. `x` is (rows, K) and `w` is (E, N, K)."""
    if format is w_scale is w_zero is None and not isinstance(w, LISTS):
        return PLAIN.run(x, w, offsets, gather, bias, alpha, prob, ep, config, out)
    return _further_forms(
        "plain", x, w, format, offsets=offsets, gather=gather, bias=bias, alpha=alpha, prob=prob, out=out,
        w_scale=w_scale, w_zero=w_zero, ep=ep, config=config,
    )  # fmt: skip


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
    format: str | None = None,
    out_dtype: torch.dtype | str | None = None,
    return_columnwise: bool = False,
    return_amax: bool = False,
    ep: int = 1,
    config: Config | None = None,
) -> Any:
    """`grouped_gemm` on block-scaled operands, in e4m3 or in `format`. `prob` is a scale for each row."""
    if format is not None:
        return _further_forms(
            "quant", x, w, format, offsets=offsets, gather=gather, bias=bias, alpha=alpha, prob=prob, out=out,
            x_scale=x_scale, w_scale=w_scale, out_dtype=out_dtype, ep=ep, config=config,
            return_columnwise=bool(return_columnwise), return_amax=bool(return_amax),
        )  # fmt: skip
    return QUANT.run(
        x, w, offsets, gather, x_scale, w_scale, bias, alpha, prob, ep=ep, config=config, out=out,
        out_dtype=read_out_dtype(out_dtype, out),
        return_columnwise=bool(return_columnwise), return_amax=bool(return_amax),
    )  # fmt: skip


def grouped_gemm_dglu(
    dy: Tensor,
    w: Weights,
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
    format: str | None = None,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    w_zero: Tensor | None = None,
    out_dtype: torch.dtype | str | None = None,
    return_columnwise: bool = False,
    return_amax: bool = False,
    ep: int = 1,
    config: Config | None = None,
) -> Any:
    """The gradient (rows, 2N) of a GLU's pre-activation, when that of its result is alpha · dy·w.

    `dy` is (rows, K) and `w` is (E, K, N), the weights of the product that follows. After the gradient come
    those that are asked for: `prob`'s in float32, `bias`'s, and the forward result, recomputed.
    """
    constants = read_constants(activation, glu_alpha, linear_offset, clamp)
    if return_dbias and out_dtype not in (None, torch.bfloat16, torch.float16):
        raise InputError("return_dbias sums the gradient, so that must be 16-bit: leave out out_dtype")
    if format is not None or w_zero is not None or isinstance(w, LISTS):
        made = _further_forms(
            "dglu", dy, w, format, offsets=offsets, gather=gather, preact=preact, alpha=alpha, prob=prob,
            x_scale=x_scale, w_scale=w_scale, w_zero=w_zero, activation=activation, layout=layout, ep=ep,
            constants=constants, out_dtype=out_dtype, return_dprob=bool(return_dprob), config=config,
            return_act=bool(return_act), return_columnwise=bool(return_columnwise),
            return_amax=bool(return_amax),
        )  # fmt: skip
    elif x_scale is w_scale is out_dtype is None and not (return_columnwise or return_amax):
        made = DGLU.run(
            dy, w, offsets, gather, preact, alpha, prob, activation, layout, constants,
            ep=ep, return_dprob=bool(return_dprob), return_act=bool(return_act), config=config,
        )  # fmt: skip
    else:
        made = DGLU_FP8.run(
            dy, w, offsets, gather, x_scale, w_scale, preact, alpha, prob, activation, layout, constants,
            ep=ep, out_dtype=read_out_dtype(out_dtype, None), return_dprob=bool(return_dprob), config=config,
            return_act=bool(return_act), return_columnwise=bool(return_columnwise),
            return_amax=bool(return_amax),
        )  # fmt: skip
    if not return_dbias:
        return made
    made, place = made if isinstance(made, tuple) else (made,), 2 if return_dprob else 1
    return *made[:place], group_sums(made[0], offsets, ep), *made[place:]


def grouped_gemm_wgrad(
    x: Tensor,
    dy: Tensor,
    offsets: Tensor,
    *,
    gather: Tensor | None = None,
    dy_gather: Tensor | None = None,
    ep: int = 1,
    config: Config | None = None,
) -> Tensor:
    """dyᵀ·x over each expert's rows, as (E, N, K), for `x` (rows, K) and `dy` (rows, N).

    `dy_gather` picks the rows of `dy`, as `gather` picks those of `x`. A call takes at most one of them.
    """
    if gather is dy_gather is None:
        return WGRAD.run(x, dy, offsets, ep=ep, config=config)
    if gather is not None and dy_gather is not None:
        raise InputError("gather and dy_gather are both given: leave one out, and index its operand first")
    gathered, index = ("dy", dy_gather) if gather is None else ("x", gather)
    return WGRAD_GATHERING[gathered].run(x, dy, offsets, index, ep=ep, config=config)


def gemm(
    a: Tensor,
    b: Tensor,
    *,
    out: Tensor | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    config: Config | None = None,
) -> Tensor:
    """a·b, for `a` (rows, K) and `b` (K, N). In int8 they have float32 scales (rows, 1) and (1, N)."""
    if a_scale is b_scale is out_dtype is None:
        return DENSE.run(a, b, config=config, out=out)
    if a_scale is None or b_scale is None:
        raise InputError(
            "a_scale, b_scale and out_dtype are for int8: give both scales, or none of the three"
        )
    return _further_forms(
        "dense", a, b, "int8", x_scale=a_scale, w_scale=b_scale, out=out, out_dtype=out_dtype, config=config
    )
