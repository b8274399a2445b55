"""Finds what a function can change without being given it: what it is bound to, and what its code names."""

import dis
import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch

from tuner.live.arguments import walk
from tuner.live.foreign import is_array

Rewind = Callable[[], object]
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_STATEFUL = (torch.Tensor, torch.nn.Module, np.ndarray, *_GENERATORS)
# A named object counts if state is among this many of its nearest parts. The rest may be a whole data set.
_NEAREST = 1000


def reachable(
    function: Any, arguments: Mapping[str, Any], module: str
) -> tuple[dict[str, Any], list[Rewind]]:
    """The objects by name, and what gives each variable that the code assigns its present value again.

    It follows callable arguments too, and the functions of `module` that they name. A named object with no
    tensor in it is left out, as it is more likely a log or a cache of kernels.
    """
    found: dict[str, Any] = {}
    rewinds: list[Rewind] = []
    queue = [("the function", function, True), *((name, one, True) for name, one in arguments.items())]
    seen: set[int] = set()
    for path, value, is_given in queue:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if path not in arguments and not inspect.isroutine(value) and (is_given or _holds_state(value)):
            found[path] = value
        if callable(value):
            queue += [(f"{path}.{name}", one, is_given) for name, one in _bound(value, module)]
        if isinstance(value, FunctionType) and (is_given or value.__module__ == module):
            assigned = set(_operands(value.__code__, "STORE_GLOBAL", "STORE_DEREF"))
            for name, one, assign in _named(value):
                queue.append((f"{path}.{name}", one, False))
                if name in assigned and _holds_state(one):
                    rewinds.append(partial(assign, one))
    return found, rewinds


def _bound(function: Any, module: str) -> Iterator[tuple[object, Any]]:
    """What a wrapper, partial, method or callable object hands on to its code, and that code."""
    if isinstance(function, partial):
        yield from [("func", function.func), *enumerate(function.args), *function.keywords.items()]
    elif inspect.isroutine(function):
        for name in ("__self__", "__func__", "__wrapped__"):
            yield name.strip("_"), getattr(function, name, None)
    elif type(function).__module__ == module and not isinstance(function, torch.nn.Module):
        yield from [("self", getattr(function, "__dict__", None)), ("func", type(function).__call__)]


def _named(function: FunctionType) -> Iterator[tuple[str, Any, Callable[[Any], None]]]:
    """Each outer variable's name, value and setter."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is still empty.
            yield name, cell.cell_contents, partial(setattr, cell, "cell_contents")
    scope = function.__globals__
    for name in dict.fromkeys(_operands(function.__code__, "LOAD_GLOBAL")):
        if name in scope:
            yield name, scope[name], partial(scope.__setitem__, name)


def _operands(code: CodeType, *instructions: str) -> Iterator[str]:
    """The names that these instructions take, also in its inner functions and comprehensions."""
    yield from (one.argval for one in dis.get_instructions(code) if one.opname in instructions)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _operands(inner, *instructions)


def _holds_state(value: Any) -> bool:
    parts = (one for _, one in islice(walk({"": value}), _NEAREST))
    return any(isinstance(one, _STATEFUL) or is_array(one) for one in parts)
