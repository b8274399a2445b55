"""A pointwise function as text, such as `mul x0 2.0;add t0 x1`: its key, and what every implementation runs.

Each step is an operation on inputs (x0, x1, ...), earlier steps (t0, t1, ...) and numbers. The last step is
the result. Comparisons give 1 or 0. Only the operations listed here exist, so any text is safe to read.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_float
from functools import lru_cache
from math import inf, isfinite
from typing import Any

from tuner.kernels.rows.variants import DTYPES
from tuner.spec.errors import InputError

MATH = ("abs", "ceil", "cos", "erf", "exp", "floor", "log", "log1p", "rsqrt", "sin", "sqrt", "tanh")
COMPARISONS = ("lt", "le", "eq")
ARITY = {
    **dict.fromkeys((*MATH, "neg", "positive"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "pow", "maximum", "minimum", *COMPARISONS), 2),
    "where": 3,
}
MAX_LENGTH = 1500
MAX_INPUTS = 64
ACCESSES = ("dense", "offset", "sliced", "strided", "scattered")
"""How an input lies in memory, from the fastest to read:

- `dense`: as the output does, starting on 16 bytes.
- `offset`: as the output does, starting anywhere.
- `sliced`: in contiguous runs of whole, aligned vectors.
- `strided`: with any strides, where the last dimension is at least a vector long or the only one.
- `scattered`: with any strides.
"""

_TERM = re.compile(r"([xt])(0|[1-9][0-9]{0,3})")
Term = tuple[str, int] | float
"""An input or an earlier step, as its letter and its number, or else a constant."""


@lru_cache(maxsize=1024)
def parse(text: str) -> list[tuple[str, list[Term]]]:
    if len(text) > MAX_LENGTH:
        raise InputError(f"fn is {len(text)} characters as text, over the limit of {MAX_LENGTH}: split it")
    steps: list[tuple[str, list[Term]]] = []
    for step in text.split(";"):
        name, *words = step.split() or [""]
        if ARITY.get(name) != len(words):
            raise InputError(
                f"{step!r:.60} is not a step of fn: write steps like 'mul x0 2.0;add t0 x1', "
                f"from {', '.join(ARITY)}"
            )
        steps.append((name, [_term(word, len(steps)) for word in words]))
    return steps


def _term(word: str, steps: int) -> Term:
    match = _TERM.fullmatch(word)
    if match and int(match[2]) < (MAX_INPUTS if match[1] == "x" else steps):
        return match[1], int(match[2])
    try:
        value = float(word)
    except ValueError:
        raise InputError(
            f"{word!r:.60} in fn is not an input (x0 to x{MAX_INPUTS - 1}), an earlier step or a number"
        ) from None
    # As in PyTorch's arithmetic, a number beyond float32 counts as infinite.
    return value if isfinite(c_float(value).value) else value * inf


def canonical(text: str) -> str:
    """The one spelling that tracing gives, so that a typed function and a call share their key."""
    return ";".join(
        " ".join(
            [name, *(repr(term) if isinstance(term, float) else f"{term[0]}{term[1]}" for term in terms)]
        )
        for name, terms in parse(text)
    )


def arity(text: str) -> int:
    terms = [term for _, terms in parse(text) for term in terms if isinstance(term, tuple)]
    return 1 + max((number for kind, number in terms if kind == "x"), default=0)


def evaluate(
    text: str,
    inputs: Sequence[Any],
    functions: Mapping[str, Callable[..., Any]],
    constant: Callable[[float], Any],
) -> Any:
    values: dict[str, list[Any]] = {"x": list(inputs), "t": []}
    for name, terms in parse(text):
        arguments = [
            constant(term) if isinstance(term, float) else values[term[0]][term[1]] for term in terms
        ]
        values["t"].append(functions[name](*arguments))
    return values["t"][-1]


def operands(inputs: str) -> list[tuple[str, str]]:
    """The dtype and access of each input, from text such as `bf16:dense fp32:strided`."""
    pairs = [word.partition(":")[::2] for word in inputs.split()]
    known = all(dtype in DTYPES and access in ACCESSES for dtype, access in pairs)
    if not (known and 0 < len(pairs) <= MAX_INPUTS):
        raise InputError(
            f"inputs={inputs!r:.60} is not allowed: give up to {MAX_INPUTS} words like bf16:dense, "
            f"each ending in one of {', '.join(ACCESSES)}"
        )
    return pairs
