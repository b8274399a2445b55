"""From a checked call to its launch. This runs once for all calls that differ only in their addresses."""

from functools import partial
from math import prod
from typing import Any

from torch import Tensor

from tuner.kernels.common.copies import through_copies
from tuner.kernels.rows import geometry
from tuner.kernels.rows.operators import ROPE, Reduction
from tuner.kernels.rows.signature import ROPE_SIGNATURE, reduction_signature
from tuner.runtime.function import Function, dispatched
from tuner.spec.errors import InputError
from tuner.spec.implementation import Launch
from tuner.spec.signature import LEADING, Facts, Signature


def reduction_function(op: Reduction) -> Function:
    signature = reduction_signature(op.name, op.variant)
    return Function(signature, partial(_prepare, op, signature), screen=_screen)


def _screen(call: Any) -> None:
    if isinstance(call.x, Tensor) and call.x.dim() == 0:
        raise InputError("input has no dimensions: give it at least one")
    if (scale := getattr(call, "scale", None)) is not None and scale.numel() != 1:
        raise InputError(f"scale has shape {tuple(scale.shape)}: give a number, or a tensor of one value")


def _prepare(op: Reduction, signature: Signature, call: Any, facts: Facts) -> Launch:
    x, out, residual = call.x, getattr(call, "out", call.x), getattr(call, "residual", None)
    if not x.numel():
        return lambda args: None
    weights = [getattr(call, name) for name in op.variant.weight_names]
    out = x.new_empty(x.shape, device="meta") if out is None else out
    alignment = geometry.row_alignment(out, x, residual, weights)
    shape = {"rows": prod(facts[LEADING]), "cols": facts["cols"], "dtype": facts["x.dtype"]}
    shape["alignment"] = alignment or "aligned"
    if weights:
        shape["weight_dtype"] = facts["weight.dtype"]
    if op.variant.quant:
        shape["out_dtype"] = facts["out.dtype"]
    launch = dispatched(op, shape, x.device, call.config, memo=[])
    return launch if alignment else through_copies(launch, signature, call)


def _prepare_rope(call: Any, facts: Facts) -> Launch:
    tensors = call.x, call.cos, call.sin
    if not (call.x.numel() and call.cos.numel()):
        return lambda args: args.out.copy_(args.x)
    has_gaps = any(tensor.shape[-1] > 1 and tensor.stride(-1) != 1 for tensor in tensors)
    shape = {
        "rows": facts["tokens"] * facts["heads"],
        "cols": facts["dim"],
        "dtype": facts["x.dtype"],
        "rotated": facts["rotated"],
        "interleaved": call.interleaved,
        "table_dtype": facts["cos.dtype"],
        "align": 8 if has_gaps else geometry.rope_align(*tensors),
    }
    launch = dispatched(ROPE, shape, call.x.device, call.config, memo=[])
    return through_copies(launch, ROPE_SIGNATURE, call) if has_gaps else launch


ROPE_FUNCTION = Function(ROPE_SIGNATURE, _prepare_rope)
