"""Finds operators by name."""

import os
import sys
from functools import cache
from pkgutil import resolve_name

from tuner.spec import loaded
from tuner.spec.errors import InputError, UnknownOperatorError
from tuner.spec.operator import Operator

_BUILT_IN = {
    "grouped_gemm_glu": "tuner.kernels.grouped.operators:GROUPED_GEMM_GLU",
    "grouped_gemm": "tuner.kernels.grouped.operators:GROUPED_GEMM",
    "grouped_gemm_quant": "tuner.kernels.grouped.operators:GROUPED_GEMM_QUANT",
    "grouped_gemm_dglu": "tuner.kernels.grouped.operators:GROUPED_GEMM_DGLU",
    "grouped_gemm_wgrad": "tuner.kernels.grouped.operators:GROUPED_GEMM_WGRAD",
    "gemm": "tuner.kernels.grouped.operators:GEMM",
    "rmsnorm": "tuner.kernels.rows.operators:RMSNORM",
    "gemma_rmsnorm": "tuner.kernels.rows.operators:GEMMA_RMSNORM",
    "fused_add_rmsnorm": "tuner.kernels.rows.operators:FUSED_ADD_RMSNORM",
    "gemma_fused_add_rmsnorm": "tuner.kernels.rows.operators:GEMMA_FUSED_ADD_RMSNORM",
    "rmsnorm_quant": "tuner.kernels.rows.operators:RMSNORM_QUANT",
    "fused_add_rmsnorm_quant": "tuner.kernels.rows.operators:FUSED_ADD_RMSNORM_QUANT",
    "layernorm": "tuner.kernels.rows.operators:LAYERNORM",
    "softmax": "tuner.kernels.rows.operators:SOFTMAX",
    "rope": "tuner.kernels.rows.operators:ROPE",
    "elementwise": "tuner.kernels.rows.operators:ELEMENTWISE",
    "quantize_fp8": "tuner.kernels.fp8.operators:QUANTIZE_FP8",
    "quantize": "tuner.kernels.quantise.operators:QUANTIZE",
    "rmsnorm_fp4quant": "tuner.kernels.quantise.operators:RMSNORM_FP4QUANT",
    "add_rmsnorm_fp4quant": "tuner.kernels.quantise.operators:ADD_RMSNORM_FP4QUANT",
    "moe_sort": "tuner.kernels.moe.operators:MOE_SORT",
    "moe_combine": "tuner.kernels.moe.operators:MOE_COMBINE",
}
_loaded: dict[str, Operator] = {}


def register(op: Operator) -> Operator:
    """Make `op` known to this process under its name, which no other operator may have."""
    _refuse_built_in_name(op)
    known = _loaded.get(op.name, op)
    if not _is_same_declaration(type(known), type(op)):
        first, second = (f"{type(one).__module__}.{type(one).__qualname__}" for one in (known, op))
        raise InputError(f"{second} is named {op.name!r}, as {first} already is: give it another name")
    _loaded[op.name] = op
    return op


def _refuse_built_in_name(op: Operator) -> None:
    if op.name in _BUILT_IN and op is not resolve_name(_BUILT_IN[op.name]):
        raise InputError(f"{op.name!r} is the name of a built-in operator: give {type(op).__name__} another")


def _is_same_declaration(first: type, second: type) -> bool:
    """It is the same after a reload, and for a file that both runs as a script and is imported."""
    ours, theirs = loaded.declaring(first), loaded.declaring(second)
    is_same_file = bool(ours.path) and os.path.realpath(ours.path) == os.path.realpath(theirs.path)
    return first.__qualname__ == second.__qualname__ and (ours.name == theirs.name or is_same_file)


def names() -> list[str]:
    return sorted({*_BUILT_IN, *_loaded, *installed()})


def get(name: str) -> Operator:
    """A built-in or registered operator. It imports nothing that `name` chooses, so any text is safe here."""
    if name not in _loaded:
        if name not in _BUILT_IN:
            raise UnknownOperatorError(f"unknown operator {name!r:.80}: choose from {', '.join(names())}")
        register(resolve_name(_BUILT_IN[name]))
    return _loaded[name]


def find(name: str) -> Operator | None:
    """As `get`, but None for an unknown name."""
    return get(name) if name in _loaded or name in _BUILT_IN else None


@cache
def installed() -> dict[str, str]:
    """The operators that other packages declare, as entry points of the group `tuner.operators`."""
    from importlib.metadata import entry_points

    return {point.name: point.value for point in entry_points(group="tuner.operators")}


def load(reference: str | Operator) -> Operator:
    """By name, installed operators too, or as `package.module:object`. Only for the local user's text."""
    if isinstance(reference, Operator):
        _refuse_built_in_name(reference)
        return reference
    if not isinstance(reference, str):
        raise InputError(
            f"{reference!r:.80} is not an operator: give its name, or an instance of tuner.Operator"
        )
    if ":" not in reference:
        if find(reference) or reference not in installed():
            return get(reference)
        reference = installed()[reference]
    elif _is_here(reference) and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # As `python -m tuner` has it, so that a file here can be named.
    try:
        op = resolve_name(reference)
    except (ImportError, AttributeError, ValueError) as error:
        raise UnknownOperatorError(f"cannot import the operator {reference}: {error}") from error
    if not isinstance(op, Operator):
        raise InputError(
            f"{reference} is a {type(op).__name__}: name an instance of tuner.Operator. To make one of a "
            "kernel, subclass tuner.Tunable, or for Triton tuner.integrations.triton.TritonTunable"
        )
    return register(op)


def _is_here(reference: str) -> bool:
    top = reference.partition(":")[0].partition(".")[0]
    return os.path.isdir(top) or os.path.isfile(f"{top}.py")
