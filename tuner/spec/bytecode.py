"""Notices a source file whose text is not the code that Python runs under its name."""

import ast
import math
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import cache_from_source
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any


def has_stale_cache(path: str, text: bytes) -> bool:
    """Whether Python takes other code from `__pycache__`, as after an edit that kept the size and time."""
    with suppress(OSError, SyntaxError, ValueError, ImportError, EOFError):
        loader = SourceFileLoader("", path)
        if os.path.getctime(path) >= os.path.getmtime(cache_from_source(path)):
            return loader.get_data(path) == text and loader.get_code("") != loader.source_to_code(text, path)
    return False


def was_edited_since_import(path: str, text: bytes, namespace: Mapping[str, Any]) -> bool:
    """For a module that was imported unwatched: whether its functions or constants differ from `text`."""
    try:
        if os.path.getctime(path) < _process_start():
            return False
        tree = ast.parse(text)
        written = set(_nested(compile(tree, path, "exec", dont_inherit=True)))
    except (OSError, SyntaxError, ValueError):
        return True
    running = (function.__code__ for function in _functions(namespace.values(), path))
    return not written.issuperset(running) or any(
        repr(namespace[name]) != repr(value) for name, value in _constants(tree) if name in namespace
    )


@cache
def _process_start() -> float:
    """In seconds since the epoch. Where the system does not tell, no file counts as changed since then."""
    with suppress(OSError):
        # After the command's name, the 20th field is the start time, in clock ticks since boot.
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")
    return math.inf


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _functions(values: Iterable[Any], path: str) -> Iterator[FunctionType]:
    """Those of this file among the values, inside their decorators, and in their classes."""
    waiting, seen = list(values), set()
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        if type(value) is FunctionType and value.__code__.co_filename == path:
            yield value
        with suppress(AttributeError):  # This form runs no `__getattr__` of a lazy object.
            members = object.__getattribute__(value, "__dict__")
            names = members if issubclass(type(value), type) else ("__wrapped__", "fn")
            waiting += [members[name] for name in names if name in members]


def _constants(tree: ast.Module) -> Iterator[tuple[str, object]]:
    """The names that are bound once, to a literal that cannot change."""
    names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
    bindings = Counter(name.id for name in names if isinstance(name.ctx, ast.Store))
    for node in tree.body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(target, ast.Name) and bindings[target.id] == 1:
                with suppress(ValueError, TypeError):
                    hash(value := ast.literal_eval(node.value))
                    yield target.id, value
