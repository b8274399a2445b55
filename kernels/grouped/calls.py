"""Runs a call eagerly, or as an op while `torch.compile` traces."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tuner.kernels.grouped import signature
from tuner.kernels.grouped.checks import Scaling, check_tensors
from tuner.kernels.grouped.eager import Inputs, Options, allocate, result_forms, run
from tuner.runtime.torch_ops import define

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
        return run(kind, inputs, out, options, constants, scaling)
    except (AttributeError, IndexError, ValueError):
        # The hot path assumes tensors of the right rank; this names the misfit.
        check_tensors(kind, inputs, out, scaling)
        raise


def _run_traced(kind: str, *args: Any) -> list[Tensor]:
    activation, layout, names, ep, forced, constants, *scaling = args[8:]
    options = (activation, layout, tuple(names.split(",")), ep, forced)
    return run(kind, args[:8], None, options, tuple(constants), tuple(scaling) or None)


def _fake(kind: str, x: Tensor, w: Tensor, offsets: Tensor | None, *args: Any) -> list[Tensor]:
    gather, names, out_dtype = args[4], tuple(args[7].split(",")), args[13] if len(args) > 13 else None
    rows = (x if gather is None else gather).shape[0]
    offsets_shape = None if offsets is None else offsets.shape
    return allocate(
        x, result_forms(kind, names, rows, x.shape[1], w.shape, offsets_shape, x.dtype, out_dtype)
    )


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
