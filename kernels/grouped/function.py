"""`grouped_gemm_glu` as users call it."""

import json
from typing import Any

import torch
from torch import Tensor

from tuner.kernels.grouped.checks import call_shape, check_tensors, read_constants
from tuner.kernels.grouped.fields import DEFAULT_CONSTANTS
from tuner.kernels.grouped.glu import GROUPED_GEMM_GLU
from tuner.runtime.dispatch import Dispatcher
from tuner.runtime.torch_ops import define, refuse_gradients
from tuner.spec.config import Config, config_key

_DISPATCHER = Dispatcher(GROUPED_GEMM_GLU)
_LAUNCHES = _DISPATCHER.launches
_is_compiling = torch.compiler.is_compiling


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
    config: Config | None = None,
) -> Any:
    """prob · f(gate, up) for each row, where gate and up split alpha · x·wᵀ + bias of the row's expert.

    `x` is (rows, K), sorted by expert, or any (tokens, K) that `gather` (rows,) indexes. `w` is (E, 2N, K).
    `offsets` is int32 (E,): where each expert's rows end. Rows past the last offset come out as zero.
    Returns (rows, N), and with `return_preact` also the pre-activation (rows, 2N). `config` forces a config.
    """
    constants = DEFAULT_CONSTANTS
    if glu_alpha is not None or linear_offset is not None or clamp is not None:
        constants = read_constants(activation, glu_alpha, linear_offset, clamp)
    forced = None if config is None else _config_text(config)
    args = (x, w, offsets, bias, alpha, prob, gather, out, activation, layout, bool(return_preact))
    if _is_compiling():
        check_tensors(*args[:8])
        refuse_gradients("grouped_gemm_glu", x, w, bias, alpha, prob, out)
        result, *preact = _TRACED(*args[:7], *args[8:], constants, forced)
        result = result if out is None else out.copy_(result)
        return (result, preact[0]) if return_preact else result
    try:
        return _run(*args, constants, forced)
    except (AttributeError, IndexError):
        check_tensors(*args[:8])  # The hot path assumes tensors of the right rank; this names the misfit.
        raise


@torch.compiler.assume_constant_result
def _config_text(config: Config) -> str:
    return config_key(config)


def _kind(tensor: Tensor | None, shape: tuple[int, ...]) -> object:
    return None if tensor is None else (tensor.shape == shape, tensor.dtype, tensor.device)


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Whether two matrices of 16-bit elements span some of the same memory."""
    starts = a.data_ptr(), b.data_ptr()
    spans = [2 * ((m.shape[0] - 1) * m.stride(0) + (m.shape[1] - 1) * m.stride(1) + 1) for m in (a, b)]
    return starts[0] < starts[1] + spans[1] and starts[1] < starts[0] + spans[0]


def _run(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    alpha: Tensor | None,
    prob: Tensor | None,
    gather: Tensor | None,
    out: Tensor | None,
    activation: str,
    layout: str,
    return_preact: bool,
    constants: Any,
    forced: str | None,
) -> Any:
    refuse_gradients("grouped_gemm_glu", x, w, bias, alpha, prob, out)
    x_shape, w_shape = x.shape, w.shape
    rows, n = x_shape[0] if gather is None else gather.shape[0], w_shape[1] >> 1
    options = None
    if bias is not None or alpha is not None or prob is not None or gather is not None or out is not None:
        options = (
            _kind(bias, w_shape[:2]),
            _kind(alpha, w_shape[:1]),
            _kind(prob, (rows,)),
            _kind(gather, (rows,)),
            None if out is None else (_kind(out, (rows, n)), out.stride(), out.data_ptr() & 15),
        )
    signature = (
        (rows - 1).bit_length() if rows else None,
        x_shape[0] > 0, x_shape[1], x.stride(), x.dtype, x.device, x.data_ptr() & 15,
        w_shape, w.stride(), w.dtype, w.device, w.data_ptr() & 15,
        offsets.shape, offsets.stride(), offsets.dtype, offsets.device,
        activation, layout, return_preact, options, forced,
    )  # fmt: skip
    launch = _LAUNCHES.get(signature)
    if launch is None:
        shape = call_shape(x, w, offsets, bias, alpha, prob, gather, out)
        shape |= {"activation": activation, "layout": layout, "preact": return_preact}
        launch = _DISPATCHER.plan(signature, shape, x.device, None if forced is None else json.loads(forced))

    result = x.new_empty(rows, n) if out is None else out
    preact = x.new_empty(rows, 2 * n) if return_preact else None
    if rows:
        if out is not None:
            torch.autograd.graph.increment_version(out)
            if _overlap(x, out):
                x = x.clone()
        launch(x, w, offsets, result, preact, bias, alpha, prob, gather, constants)
    return (result, preact) if return_preact else result


def _run_traced(*args: Any) -> list[Tensor]:
    results = _run(*args[:7], None, *args[7:10], tuple(args[10]), args[11])  # type: ignore[call-arg]
    return list(results) if isinstance(results, tuple) else [results]


def _fake(x: Tensor, w: Tensor, *args: Any) -> list[Tensor]:
    gather, return_preact = args[4], args[7]
    rows = (x if gather is None else gather).shape[0]
    return [x.new_empty(rows, w.shape[1] // halves) for halves in ((2, 1) if return_preact else (2,))]


_TRACED = define(
    "grouped_gemm_glu(Tensor x, Tensor w, Tensor offsets, Tensor? bias, Tensor? alpha, Tensor? prob, "
    "Tensor? gather, str activation, str layout, bool return_preact, float[] constants, str? config) "
    "-> Tensor[]",
    _run_traced,
    _fake,
)
