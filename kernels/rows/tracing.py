"""Turns a user's pointwise function into the text of `expression`, by calling it on symbols."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache, partial
from numbers import Real
from types import BuiltinFunctionType
from typing import Any

from tuner.kernels.rows.expression import ARITY, COMPARISONS
from tuner.spec.errors import InputError


def trace(fn: Callable[..., Any], inputs: int) -> str:
    """A Python function runs at every call, so a changed closure or global is never served an old kernel."""
    return (_trace_once if type(fn) is BuiltinFunctionType else _trace)(fn, inputs)


def _trace(fn: Callable[..., Any], inputs: int) -> str:
    steps: list[str] = []
    symbols = [Symbol(steps, f"x{index}") for index in range(inputs)]
    result = fn(*symbols)
    if not steps or not isinstance(result, Symbol) or result.name != f"t{len(steps) - 1}":
        steps.append(f"positive {_word(result)}")
    return ";".join(steps)


_trace_once = lru_cache(maxsize=256)(_trace)


def _word(value: Any) -> str:
    if type(value) is Symbol:
        return value.name
    if isinstance(value, Real):
        return repr(float(value))
    raise InputError(
        f"fn uses or returns a {type(value).__name__}: it may use only its arguments and numbers, "
        "so pass every tensor to elementwise"
    )


def _step(name: str, *terms: Any, boolean: bool = False) -> Symbol:
    words = " ".join(map(_word, terms))
    steps = next(term for term in terms if type(term) is Symbol).steps
    steps.append(f"{name} {words}")
    return Symbol(steps, f"t{len(steps) - 1}", boolean)


def _booleans(*terms: Any) -> bool:
    return all(getattr(term, "boolean", type(term) is bool) for term in terms)


def _logical(name: str, *terms: Any) -> Symbol:
    if not _booleans(*terms):
        raise InputError("fn uses &, | or ~ on a number: use them on comparisons only")
    return _step(name, *terms, boolean=True)


def _add(a: Any, b: Any) -> Symbol:
    return _logical("maximum", a, b) if _booleans(a, b) else _step("add", a, b)


def _closed(name: str, a: Any, b: Any) -> Symbol:
    """An operation that makes a boolean of two booleans, as it does in PyTorch."""
    return _step(name, a, b, boolean=_booleans(a, b))


def _power(a: Any, b: Any) -> Symbol:
    if isinstance(b, int | float) and b in (2, 3):
        return _step("mul", a, a if b == 2 else _step("mul", a, a))
    return _step("pow", a, b)


def _clamp(a: Any, min: Any = None, max: Any = None) -> Symbol:
    a = a if min is None else _step("maximum", a, min)
    return a if max is None else _step("minimum", a, max)


def _sigmoid(a: Any) -> Any:
    return 1 / (1 + _step("exp", -a))


def _gelu(a: Any, approximate: str = "none") -> Any:
    if approximate == "none":
        return 0.5 * a * (1 + _step("erf", a * math.sqrt(0.5)))
    if approximate == "tanh":
        return a * _sigmoid(math.sqrt(8 / math.pi) * (a + 0.044715 * a * a * a))
    raise InputError(f"gelu has no approximate={approximate!r:.60}: give 'none' or 'tanh'")


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(_step, name) for name in ARITY},
    **{name: partial(_step, name, boolean=True) for name in COMPARISONS},
    **{name: partial(_closed, name) for name in ("mul", "maximum", "minimum")},
    "add": _add,
    "where": lambda test, a, b: _step("where", test, a, b, boolean=_booleans(a, b)),
    "gt": lambda a, b: _step("lt", b, a, boolean=True),
    "ge": lambda a, b: _step("le", b, a, boolean=True),
    "ne": lambda a, b: _logical("eq", _step("eq", a, b, boolean=True), False),
    "pow": _power,
    "square": lambda a: _power(a, 2),
    "reciprocal": lambda a: 1 / a,
    "clamp": _clamp,
    "relu": lambda a: _step("maximum", a, 0),
    "sigmoid": _sigmoid,
    "silu": lambda a: a * _sigmoid(a),
    "gelu": _gelu,
    "logical_and": partial(_logical, "mul"),
    "logical_or": partial(_logical, "maximum"),
    "logical_not": lambda a: _logical("eq", a, False),
}


def _apply(name: str, *args: Any, **kwargs: Any) -> Any:
    if name not in _FUNCTIONS:
        raise InputError(f"fn uses {name}, which elementwise lacks: it has {', '.join(sorted(_FUNCTIONS))}")
    if kwargs.get("inplace") is False:
        del kwargs["inplace"]
    try:
        if len(args) == ARITY.get(name, len(args)):
            return _FUNCTIONS[name](*args, **kwargs)
    except TypeError:
        pass
    raise InputError(f"fn calls {name} with options that elementwise lacks: pass only its operands")


def _operators(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    function = _FUNCTIONS[name]
    return (lambda *terms: function(*terms)), (lambda a, b: function(b, a))


def _lacking(name: str) -> Callable[..., Any]:
    """An operator that is refused with the list of functions."""
    return lambda *terms: _apply(name)


class Symbol:
    """Stands for a tensor: it takes Python's operators, PyTorch's functions, and those as methods."""

    __slots__ = ("boolean", "name", "steps")

    def __init__(self, steps: list[str], name: str, boolean: bool = False) -> None:
        self.steps, self.name, self.boolean = steps, name, boolean

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("div")
    __pow__, __rpow__ = _operators("pow")
    __and__, __rand__ = _operators("logical_and")
    __or__, __ror__ = _operators("logical_or")
    __lt__, __gt__ = _operators("lt")
    __le__, __ge__ = _operators("le")
    __eq__, __ne__ = _operators("eq")[0], _operators("ne")[0]
    __neg__, __pos__ = _operators("neg")[0], _operators("positive")[0]
    __abs__, __invert__ = _operators("abs")[0], _operators("logical_not")[0]
    __floordiv__ = __rfloordiv__ = _lacking("//")
    __mod__ = __rmod__ = _lacking("%")
    __xor__ = __rxor__ = _lacking("^")

    def __bool__(self) -> bool:
        raise InputError("fn branches on a value: use torch.where, torch.maximum or torch.minimum")

    def __float__(self) -> float:
        raise InputError("fn turns a value into a Python number: use PyTorch's functions, not those of math")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "where":
            return lambda test, other: _apply(name, test, self, other)
        return partial(_apply, name, self) if name in _FUNCTIONS else _apply(name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _apply(func.__name__, *args, **(kwargs or {}))
