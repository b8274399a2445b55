"""`@tuner.autotune` directly on a `@cute.jit` function: it is compiled once for each config, in the pool.

Called by itself, such a function would be traced again at every call.
"""

import atexit
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, get_origin

from torch import Tensor

from tuner.live import pool
from tuner.live.call import LiveOperator
from tuner.live.foreign import cute_types
from tuner.measure.compiler import Binary
from tuner.runtime.kernel_cache import compile_kernel, load_kernel, object_path
from tuner.runtime.tensors import is_plain
from tuner.spec.config import Config
from tuner.spec.device import Device
from tuner.spec.operator import CuteKernel
from tuner.spec.problem import Problem

_ALIGNMENT = 16
_sources: dict[str, tuple[Any, tuple[Any, ...]]] = {}
"""Each binary's function and fake arguments. A worker is given those of its job."""


class CuteOperator(LiveOperator):
    def kernel(self, config: Config, problem: Problem, device: Device) -> None:
        """A binary follows from a call's tensors. Having this method makes CuTe DSL the toolchain."""


def is_jit(function: Any) -> bool:
    return hasattr(function, "_dsl_cls")


def call_signature(values: Iterable[Any]) -> tuple[Any, ...]:
    """All that a binary is compiled for, but for the values of its constants."""
    return tuple(
        [
            (value.dtype, value.device, value.shape, value.stride(), value.data_ptr() % _ALIGNMENT)
            if isinstance(value, Tensor)
            else (type(value), getattr(value, "element_type", None))
            for value in values
        ]
    )


def constants(function: Any) -> set[str]:
    """The names of the parameters that are annotated as `Constexpr`."""
    from cutlass import Constexpr

    parameters = inspect.signature(function, eval_str=True).parameters
    return {
        name for name, one in parameters.items() if Constexpr in (one.annotation, get_origin(one.annotation))
    }


class Compiled:
    """The function with one config, compiled for one call's tensors: their sizes and strides are constants.

    Its binary serves only this process, since the function may read any of the program's variables.
    Raises `TypeError` for a call that it cannot serve, which must then go to the function itself.
    """

    def __init__(
        self,
        op: LiveOperator,
        function: Any,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        knobs: Mapping[str, Any],
        device: Device,
    ) -> None:
        signature, fixed = inspect.signature(function, eval_str=True), constants(function)
        given = [*list(signature.parameters)[: len(args)], *kwargs]
        values = dict(zip(given, (*args, *kwargs.values()), strict=True)) | dict(knobs)
        fakes = []
        self._slots: list[tuple[int | None, Any]] = []
        """For each run-time parameter: where it lies among the call's arguments, or else its value."""
        for name, parameter in signature.parameters.items():
            if parameter.kind > parameter.POSITIONAL_OR_KEYWORD:
                raise TypeError(f"the parameter {name} cannot be passed by position")
            value = values.get(name, parameter.default)
            fakes.append(value if name in fixed else _fake(value, parameter))
            if name not in fixed and value is not parameter.empty:
                self._slots.append((given.index(name), None) if name in given else (None, value))
        self._op, self._arch, self._name = op, device.arch, os.urandom(16).hex()
        self._kernel = CuteKernel.of(f"{__name__}:build", name=self._name)
        _sources[self._name] = function, tuple(fakes)
        self._path = object_path(op, self._kernel, device.arch)
        atexit.register(_remove, self._path, os.getpid())

    def binary(self) -> Binary:
        return Binary(self._path, pool.job(_compile, self._op, self._name, _sources[self._name], self._arch))

    def launch(self, keep_loaded: bool) -> Callable[..., Any]:
        compiled, slots = load_kernel(self._op, self._kernel, self._arch, keep_loaded), self._slots

        def launch(*args: Any, **kwargs: Any) -> Any:
            given = (*args, *kwargs.values())
            return compiled(*[value if position is None else given[position] for position, value in slots])

        return launch


def build(name: str) -> tuple[Any, tuple[Any, ...]]:
    return _sources[name]


def _compile(op: LiveOperator, name: str, source: tuple[Any, tuple[Any, ...]], arch: str) -> None:
    _sources[name] = source
    compile_kernel(op, CuteKernel.of(f"{__name__}:build", name=name), arch)


def _fake(value: Any, parameter: inspect.Parameter) -> Any:
    """What stands for an argument in a compile. A stream that is left out is PyTorch's current one."""
    from cuda.bindings.driver import CUstream
    from cutlass.cute import runtime

    if isinstance(value, CUstream) or (value is parameter.empty and parameter.annotation is CUstream):
        return runtime.make_fake_stream(use_tvm_ffi_env_stream=value is parameter.empty)
    if value is None or type(value) in (bool, int, float):
        return value
    if not (isinstance(value, Tensor) and is_plain(value) and value.is_cuda and value.dtype in cute_types()):
        raise TypeError(f"the argument {parameter.name} is no number, stream or plain GPU tensor")
    address = value.data_ptr() | _ALIGNMENT  # Its lowest set bit is the alignment, up to that limit.
    kind = cute_types()[value.dtype]
    return runtime.make_fake_tensor(
        kind, tuple(value.shape), value.stride(), assumed_align=address & -address
    )


def _remove(path: Path, owner: int) -> None:
    if owner == os.getpid():
        with suppress(OSError):
            path.unlink(missing_ok=True)
            path.with_suffix(".lock").unlink(missing_ok=True)
