"""From a call's tensors to its results: the hot path, and the same as an op for `torch.compile`."""

import json
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from tuner.kernels.grouped import signature
from tuner.kernels.grouped.checks import Scaling, call_shape, check_tensors
from tuner.runtime.dispatch import Dispatcher
from tuner.runtime.torch_ops import define
from tuner.spec import registry
from tuner.spec.dtypes import dtype_name, torch_dtype

Inputs = tuple[Any, ...]
"""x, w, offsets, preact, bias, alpha, prob, gather."""
Options = tuple[str | None, str | None, tuple[str, ...], int, str | None]
"""activation, layout, the names of the results, ep, and a forced config as JSON."""

_DISPATCHERS = {kind: Dispatcher(registry.get(name)) for kind, name in signature.NAMES.items()}
_is_compiling = torch.compiler.is_compiling


def call(
    kind: str,
    inputs: Inputs,
    out: Tensor | None,
    options: Options,
    constants: Any,
    scaling: Scaling | None = None,
) -> list[Tensor]:
    if _is_compiling():
        check_tensors(kind, inputs, out, scaling)
        activation, layout, names, ep, forced = options
        rest = (activation, layout, ",".join(names), ep, forced, constants, *(scaling or ()))
        results = _TRACED[kind](*inputs, *rest)
        return results if out is None else [out.copy_(results[0]), *results[1:]]
    try:
        return _run(kind, inputs, out, options, constants, scaling)
    except (AttributeError, IndexError, ValueError):
        # The hot path assumes tensors of the right rank; this names the misfit.
        check_tensors(kind, inputs, out, scaling)
        raise


def _forms(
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


_known_forms = lru_cache(maxsize=4096)(_forms)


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


def _span(tensor: Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def _apart(tensor: Tensor, out: range) -> Tensor:
    """The tensor, or a copy if the output would overwrite it."""
    span = _span(tensor)
    return tensor.clone() if span.start < out.stop and out.start < span.stop else tensor


def _run(
    kind: str, inputs: Inputs, out: Tensor | None, options: Options, constants: Any, scaling: Scaling | None
) -> list[Tensor]:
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

    names = options[2]
    forms = _known_forms(kind, names, rows, x_shape[1], w_shape, offsets_shape, dtype, out_dtype)
    if out is None:
        out = x.new_empty(*forms[0][0]) if scaling is None else x.new_empty(*forms[0][0], dtype=forms[0][1])
    else:
        torch.autograd.graph.increment_version(out)
        written = _span(out)
        x, w = _apart(x, written), _apart(w, written)
    results, more, act, dprob = [out], {}, None, None
    if len(names) > 1:
        results += _allocate(x, forms[1:])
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


def _allocate(x: Tensor, forms: list[tuple[tuple[int, ...], torch.dtype]]) -> list[Tensor]:
    return [x.new_empty(*shape, dtype=dtype) for shape, dtype in forms]


def _run_traced(kind: str, *args: Any) -> list[Tensor]:
    activation, layout, names, ep, forced, constants, *scaling = args[8:]
    options = (activation, layout, tuple(names.split(",")), ep, forced)
    return _run(kind, args[:8], None, options, tuple(constants), tuple(scaling) or None)


def _fake(kind: str, x: Tensor, w: Tensor, offsets: Tensor | None, *args: Any) -> list[Tensor]:
    gather, names, out_dtype = args[4], tuple(args[7].split(",")), args[13] if len(args) > 13 else None
    rows = (x if gather is None else gather).shape[0]
    offsets_shape = None if offsets is None else offsets.shape
    return _allocate(x, _forms(kind, names, rows, x.shape[1], w.shape, offsets_shape, x.dtype, out_dtype))


_TRACED = {
    kind: define(
        f"{name}(Tensor x, Tensor w, Tensor? offsets, Tensor? preact, Tensor? bias, Tensor? alpha, "
        "Tensor? prob, Tensor? gather, str? activation, str? layout, str results, int ep, str? config, "
        "float[] constants, Tensor? x_scale=None, Tensor? w_scale=None, str? out_dtype=None) -> Tensor[]",
        partial(_run_traced, kind),
        partial(_fake, kind),
    )
    for kind, name in signature.NAMES.items()
}
