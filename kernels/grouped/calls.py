"""From a call's tensors to its results: the hot path, and the same as an op for `torch.compile`."""

import json
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from tuner.kernels.grouped import signature
from tuner.kernels.grouped.checks import call_shape, check_tensors
from tuner.runtime.dispatch import Dispatcher
from tuner.runtime.torch_ops import define
from tuner.spec import registry

Inputs = tuple[Any, ...]
"""x, w, offsets, preact, bias, alpha, prob, gather."""
Options = tuple[str | None, str | None, tuple[str, ...], int, str | None]
"""activation, layout, the names of the results, ep, and a forced config as JSON."""

_DISPATCHERS = {kind: Dispatcher(registry.get(name)) for kind, name in signature.NAMES.items()}
_is_compiling = torch.compiler.is_compiling


def call(kind: str, inputs: Inputs, out: Tensor | None, options: Options, constants: Any) -> list[Tensor]:
    if _is_compiling():
        check_tensors(kind, inputs, out)
        activation, layout, names, ep, forced = options
        results = _TRACED[kind](*inputs, activation, layout, ",".join(names), ep, forced, constants)
        return results if out is None else [out.copy_(results[0]), *results[1:]]
    try:
        return _run(kind, inputs, out, options, constants)
    except (AttributeError, IndexError, ValueError):
        check_tensors(
            kind, inputs, out
        )  # The hot path assumes tensors of the right rank; this names the misfit.
        raise


def _result_shapes(
    kind: str, names: tuple[str, ...], rows: int, k: int, w_shape: Any, offsets_shape: Any
) -> list[tuple[int, ...]]:
    sizes = dict(zip(signature.SHAPES[kind]["w"], w_shape, strict=True)) | {"rows": rows, "K": k}
    sizes |= {"2N": 2 * sizes["N"]} if "N" in sizes else {"N": sizes["2N"] // 2}
    if offsets_shape is not None:
        sizes["E"] = offsets_shape[0]
    return [tuple(sizes[label] for label in signature.SHAPES[kind][name]) for name in names]


_known_result_shapes = lru_cache(maxsize=4096)(_result_shapes)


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


def _run(kind: str, inputs: Inputs, out: Tensor | None, options: Options, constants: Any) -> list[Tensor]:
    x, w, offsets, preact, bias, alpha, prob, gather = inputs
    x_shape, w_shape = x.shape, w.shape
    offsets_shape = None if offsets is None else offsets.shape
    rows = x_shape[0] if gather is None else gather.shape[0]
    optional = None
    if not (preact is bias is alpha is prob is gather is out is None):
        optional = (
            _fit(bias),
            _fit(alpha),
            _fit(prob, rows),
            _fit(gather, rows),
            _fit(preact, rows),
            _fit(out, rows),
        )
    key = (
        (rows - 1).bit_length() if rows else None, options, optional,
        x_shape[0] > 0, x_shape[1], x.stride(), x.dtype, x.device, x.data_ptr() & 15,
        (w_shape[0] == rows, w_shape[1]) if kind == "wgrad" else w_shape,
        w.stride(), w.dtype, w.device, w.data_ptr() & 15,
        None if offsets is None else (offsets_shape, offsets.stride(), offsets.dtype, offsets.device),
    )  # fmt: skip
    dispatcher = _DISPATCHERS[kind]
    launch = dispatcher.launches.get(key)
    if launch is None:
        forced = None if options[4] is None else json.loads(options[4])
        launch = dispatcher.plan(key, call_shape(kind, inputs, out, *options[:4]), x.device, forced)

    names = options[2]
    shapes = _known_result_shapes(kind, names, rows, x_shape[1], w_shape, offsets_shape)
    if out is None:
        out = x.new_empty(*shapes[0])
    else:
        torch.autograd.graph.increment_version(out)
        written = _span(out)
        x, w = _apart(x, written), _apart(w, written)
    results, act, dprob = [out], None, None
    if len(names) > 1:
        more = _allocate(x, names[1:], shapes[1:])
        results += more.values()
        preact, act, dprob = more.get("preact", preact), more.get("act"), more.get("dprob")
    if rows:
        launch(x, w, offsets, out, preact, bias, alpha, prob, gather, constants, act, dprob)
    elif kind == "wgrad":
        out.zero_()
    return results


def _allocate(x: Tensor, names: tuple[str, ...], shapes: list[tuple[int, ...]]) -> dict[str, Tensor]:
    return {
        name: x.new_empty(*shape, dtype=torch.float32 if name == "dprob" else x.dtype)
        for name, shape in zip(names, shapes, strict=True)
    }


def _run_traced(kind: str, *args: Any) -> list[Tensor]:
    activation, layout, names, ep, forced, constants = args[8:]
    return _run(
        kind, args[:8], None, (activation, layout, tuple(names.split(",")), ep, forced), tuple(constants)
    )


def _fake(kind: str, x: Tensor, w: Tensor, offsets: Tensor | None, *args: Any) -> list[Tensor]:
    gather, names = args[4], tuple(args[7].split(","))
    rows, offsets_shape = (
        (x if gather is None else gather).shape[0],
        None if offsets is None else offsets.shape,
    )
    return list(
        _allocate(x, names, _result_shapes(kind, names, rows, x.shape[1], w.shape, offsets_shape)).values()
    )


_TRACED = {
    kind: define(
        f"{name}(Tensor x, Tensor w, Tensor? offsets, Tensor? preact, Tensor? bias, Tensor? alpha, "
        "Tensor? prob, Tensor? gather, str? activation, str? layout, str results, int ep, str? config, "
        "float[] constants) -> Tensor[]",
        partial(_run_traced, kind),
        partial(_fake, kind),
    )
    for kind, name in signature.NAMES.items()
}
