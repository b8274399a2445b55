"""Finds operators by name."""

from pkgutil import resolve_name

from tuner.spec.errors import InputError, UnknownOperatorError
from tuner.spec.operator import Operator

_BUILT_IN = {
    "grouped_gemm_glu": "tuner.kernels.grouped.glu:GROUPED_GEMM_GLU",
}
_loaded: dict[str, Operator] = {}


def register(op: Operator) -> Operator:
    """Make `op` known to this process under its name."""
    _loaded[op.name] = op
    return op


def names() -> list[str]:
    return sorted({*_BUILT_IN, *_loaded})


def get(name: str) -> Operator:
    """A built-in or registered operator. It imports nothing that `name` chooses, so any text is safe here."""
    if name not in _loaded:
        if name not in _BUILT_IN:
            raise UnknownOperatorError(f"unknown operator {name!r:.80}: choose from {', '.join(names())}")
        register(resolve_name(_BUILT_IN[name]))
    return _loaded[name]


def load(reference: str) -> Operator:
    """An operator by name or as `package.module:object`. Only for text that the local user typed."""
    if ":" not in reference:
        return get(reference)
    try:
        op = resolve_name(reference)
    except (ImportError, AttributeError, ValueError) as error:
        raise UnknownOperatorError(f"cannot import the operator {reference}: {error}") from error
    if not isinstance(op, Operator):
        raise InputError(f"{reference} is a {type(op).__name__}: name an instance of tuner.Operator")
    return register(op)
