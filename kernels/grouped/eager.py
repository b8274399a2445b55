"""The hot path: from an eager call's tensors to its results."""

import json
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from tuner.kernels.grouped import signature
from tuner.kernels.grouped.checks import Scaling, call_shape
from tuner.kernels.rows.geometry import span
from tuner.runtime.dispatch import Dispatcher
from tuner.runtime.torch_ops import empty
from tuner.spec import registry
from tuner.spec.dtypes import dtype_name, torch_dtype

Inputs = tuple[Any, ...]
"""x, w, offsets, preact, bias, alpha, prob, gather."""
Options = tuple[str | None, str | None, tuple[str, ...], int, str | None]
"""activation, layout, the names of the results, ep, and a forced config as JSON."""

_DISPATCHERS = {kind: Dispatcher(registry.get(name)) for kind, name in signature.NAMES.items()}


def result_forms(
    kind: str,
    names: tuple[str, ...],
    rows: int,
    k: int,
    w_shape: Any,
    offsets_shape: Any,
    dtype: torch.dtype,
    out_dtype: str | None,
) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The shape and the type of each result."""
    known = dict(zip(signature.SHAPES[kind]["w"], w_shape, strict=True)) | {"rows": rows, "K": k}
    sizes = signature.derived(known if offsets_shape is None else known | {"E": offsets_shape[0]})
    return [
        (
            tuple(sizes[label] for label in signature.SHAPES[kind][name]),
            torch_dtype(signature.element_type(name, dtype_name(dtype), out_dtype)),
        )
        for name in names
    ]


_known_forms = lru_cache(maxsize=4096)(result_forms)


def _fit(tensor: Tensor | None, rows: int | None = None) -> object:
    """What decides whether an optional argument fits. Its rows, if it has any, need only match."""
    if tensor is None:
        return None
    shape = tensor.shape
    if rows is None:
        return shape, tensor.dtype, tensor.device
    return (
        shape[0] == rows,
        shape[-1] if len(shape) > 1 else 0,
        tensor.stride(),
        tensor.dtype,
        tensor.device,
        tensor.data_ptr() & 15,
    )


def _apart(tensor: Tensor, out: Tensor) -> Tensor:
    """The tensor, or a copy if the output would overwrite it."""
    return tensor.clone() if -span(tensor) < tensor.data_ptr() - out.data_ptr() < span(out) else tensor


def run(
    kind: str, inputs: Inputs, out: Tensor | None, options: Options, constants: Any, scaling: Scaling | None
) -> list[Tensor]:
    """Empty `constants` stand for the defaults, which a compiled call then need not guard."""
    x, w, offsets, preact, bias, alpha, prob, gather = inputs
    x_shape, w_shape, dtype = x.shape, w.shape, x.dtype
    offsets_shape = None if offsets is None else offsets.shape
    rows = x_shape[0] if gather is None else gather.shape[0]
    optional = scaled = out_dtype = None
    if not (preact is bias is alpha is prob is gather is out is None):
        optional = (
            _fit(bias),
            _fit(alpha),
            _fit(prob, rows),
            _fit(gather, rows),
            _fit(preact, rows),
            _fit(out, rows),
        )
    if scaling is not None:
        x_scale, w_scale, out_dtype = scaling
        tokens, depth = x_scale.shape
        scaled = (tokens == x_shape[0], depth, x_scale.dtype, x_scale.device, _fit(w_scale), out_dtype)
    key = (
        (rows - 1).bit_length() if rows else None, options, optional, scaled,
        x_shape[0] > 0, x_shape[1], x.stride(), dtype, x.device, x.data_ptr() & 15,
        (w_shape[0] == rows, w_shape[1]) if kind == "wgrad" else w_shape,
        w.stride(), w.dtype, w.device, w.data_ptr() & 15,
        None if offsets is None else (offsets_shape, offsets.stride(), offsets.dtype, offsets.device),
    )  # fmt: skip
    dispatcher = _DISPATCHERS[kind]
    launch = dispatcher.launches.get(key)
    if launch is None:
        forced = None if options[4] is None else json.loads(options[4])
        shape = call_shape(kind, inputs, out, *options[:4], scaling)
        launch = dispatcher.plan(key, shape, x.device, forced)

    names, constants = options[2], constants or signature.DEFAULT_CONSTANTS
    forms = _known_forms(kind, names, rows, x_shape[1], w_shape, offsets_shape, dtype, out_dtype)
    if out is None:
        out = empty(x, *forms[0])
    else:
        torch.autograd.graph.increment_version(out)
        x, w = _apart(x, out), _apart(w, out)
    results, more, act, dprob = [out], {}, None, None
    if len(names) > 1:
        results += allocate(x, forms[1:])
        more = dict(zip(names, results, strict=True))
        preact, act, dprob = more.get("preact", preact), more.get("act"), more.get("dprob")
    if not rows:
        for name, result in zip(names, results, strict=True):
            result.fill_(name == "column_scale")
    elif scaling is None:
        launch(x, w, offsets, out, preact, bias, alpha, prob, gather, constants, act, dprob)
    else:
        fp8 = (x_scale, w_scale, *map(more.get, signature.FP8_RESULTS))
        launch(x, w, offsets, out, preact, bias, alpha, prob, gather, constants, act, dprob, *fp8)
    return results


def allocate(x: Tensor, forms: list[tuple[tuple[int, ...], torch.dtype]]) -> list[Tensor]:
    return [empty(x, *form) for form in forms]
