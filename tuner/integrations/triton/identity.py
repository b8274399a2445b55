"""A Triton kernel's identity: its code and that of all that it calls, and the constants that they read.

Comments, line numbers and the list of configs are no part of it.
"""

import inspect
import re
import textwrap
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from triton.runtime import Autotuner, Heuristics

from tuner.live.naming import storable
from tuner.spec.outline import digest, outline

# What in a kernel's text shows that it rounds to a type. A product of float32 is made in TF32 by default,
# whose steps are those of float16.
_ROUNDING = {
    "dot": torch.float16,
    "dot_scaled": torch.bfloat16,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
}
_HOOKS = ("pre_hook", "post_hook")


def is_jit(value: Any) -> bool:
    """Whether it is a `@triton.jit` function or a `constexpr_function`, in the interpreter too."""
    kinds = {kind.__name__ for kind in type(value).__mro__}
    return bool(kinds & {"JITCallable", "InterpretedFunction"}) and hasattr(value, "fn")


def is_interpreted(jit: Any) -> bool:
    """Whether Triton's interpreter runs this `@triton.jit` function, so that nothing is compiled."""
    return not hasattr(jit, "device_caches")


def jit_of(kernel: Any) -> Any:
    """The function inside all of a kernel's decorators, which may be a library's own."""
    while not is_jit(kernel):
        kernel = kernel.fn
    return kernel


class Identity:
    """`digest` is the identity, and `precisions` are the types that the kernel's text rounds to."""

    def __init__(self, kernel: Any) -> None:
        self._parts: list[str] = []
        self._seen: dict[int, Any] = {}
        self._words: set[str] = set()
        self._package = jit_of(kernel).fn.__module__.partition(".")[0]
        self._add(kernel)
        self.digest = digest(" ".join(self._parts).encode())
        self.precisions = [dtype for word, dtype in _ROUNDING.items() if word in self._words]

    def _add(self, value: Any) -> None:
        if type(value).__name__ == "constexpr":
            value = value.value
        if isinstance(value, tuple | list):
            for item in value:
                self._add(item)
        elif not (callable(value) or hasattr(value, "fn")):
            self._parts.append(repr(storable(value)))
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            self._add_code(value)

    def _add_code(self, value: Any) -> None:
        module = getattr(value.fn if is_jit(value) else value, "__module__", None) or ""
        if isinstance(value, Autotuner):
            hooks = [getattr(value, name) for name in _HOOKS if getattr(value, f"user_defined_{name}")]
            own = {config.pre_hook for config in value.configs if isinstance(config.pre_hook, FunctionType)}
            self._parts += sorted({_bytecode_digest(hook.__code__) for hook in own})
            self._add([*hooks, value.fn])
        elif isinstance(value, Heuristics):
            self._add([*value.values.items(), value.fn])
        elif module.partition(".")[0] == "triton":  # The toolchain stands for these.
            self._parts.append(str(storable(value)))
        elif is_jit(value):
            self._add_jit(value)
        elif isinstance(value, FunctionType) and module.partition(".")[0] == self._package:
            self._parts.append(_bytecode_digest(value.__code__))
            self._add(
                [one for name in value.__code__.co_names if callable(one := value.__globals__.get(name))]
            )
        elif isinstance(value, type):  # A kernel may call the methods of an aggregate.
            self._add([member for _, member in sorted(vars(value).items()) if is_jit(member)])
        elif hasattr(value, "fn"):
            self._add(value.fn)

    def _add_jit(self, jit: Any) -> None:
        function = jit.fn
        source = getattr(jit, "src", None) or textwrap.dedent(inspect.getsource(function))
        start = re.search(r"^def\s", source, re.MULTILINE)
        scope = (
            function.__globals__ | inspect.getclosurevars(function).nonlocals
            if function.__closure__
            else function.__globals__
        )
        local = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
        for statement in outline(source[start.start() if start else 0 :].encode()).statements:
            self._parts.append(statement.digest)
            self._words |= statement.attributes
            for name, *attributes in sorted(statement.uses):
                if name in scope and name not in local:
                    self._add(_resolved(scope[name], attributes))


def _resolved(value: Any, attributes: list[str]) -> Any:
    """What a dotted name stands for, as far as it leads through modules and classes."""
    for attribute in attributes:
        if not isinstance(value, ModuleType | type) or getattr(value, "__name__", "").startswith("triton."):
            break
        value = getattr(value, attribute, None)
    return None if isinstance(value, ModuleType) else value


def _bytecode_digest(code: CodeType) -> str:
    """For hooks and heuristics, of which Python keeps no source."""
    constants = [
        _bytecode_digest(one) if isinstance(one, CodeType) else storable(one) for one in code.co_consts
    ]
    return digest(code.co_code + repr((constants, code.co_names)).encode())
