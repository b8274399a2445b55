"""Tunes Triton kernels. One that has `@triton.autotune` brings its configs, pruning and hooks along."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from functools import partial
from typing import Any

from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import Autotuner, Heuristics, KernelInterface, OutOfResources, driver

from tuner.runtime.notices import warn_once
from tuner.runtime.tunable import Tunable
from tuner.spec.config import Config, config_key
from tuner.spec.device import Device
from tuner.spec.errors import InputError
from tuner.spec.operator import Launch
from tuner.spec.problem import Bucket, Problem


class PrunedError(InputError):
    """A config that the kernel's own `early_config_prune` rules out for these arguments."""


class TritonTunable(Tunable):
    """Set `function`, and write `launch` in place of `bind`."""

    function: Any
    """The `@triton.jit` function, with any `@triton.autotune` and `@triton.heuristics` around it."""
    compilers = ("triton",)

    def __init_subclass__(cls) -> None:
        modules = [*cls.sources, cls.__module__]
        if hasattr(cls, "function"):
            modules.append(_layers(cls.function)[-1].fn.__module__)
        cls.sources = tuple(dict.fromkeys(modules))

    @abstractmethod
    def launch(self, kernel: Any, *args: Any) -> Any:
        """The host code. `kernel[grid](...)` launches `function`, adding the config as autotune would."""

    def configs(self, bucket: Bucket, device: Device) -> Iterable[Config]:
        if (autotuner := _autotuner(self.function)) is None:
            raise InputError(f"the kernel of {self.name} has no @triton.autotune: define its `configs`")
        return [config for config, _ in _declared(autotuner).values()]

    def bind(self, config: Config, problem: Problem, device: Device, compiled: Any) -> Launch:
        if device.is_cpu and not knobs.runtime.interpret:
            raise InputError(f"{self.name} is a Triton kernel: use a GPU, or set TRITON_INTERPRET=1")

        def others() -> list[Config]:
            return self.ranked(self.bucket(problem), device)

        strict, lenient = _configured(self.function, config), _configured(self.function, config, others)
        return lambda *args, substitute=False: self.launch(lenient if substitute else strict, *args)

    def warmup(self, config: Config, problem: Problem, device: Device) -> Callable[[], None] | None:
        if device.is_cpu or knobs.runtime.interpret:
            return None
        return partial(_compile, self, config, problem, device)

    def _serve(self, launch: Launch, args: tuple[Any, ...]) -> Any:
        return launch(*args, substitute=True)


def _layers(kernel: Any) -> list[Any]:
    """The kernel's decorators from the outside in, and last the `@triton.jit` function."""
    if not isinstance(kernel, KernelInterface):
        raise InputError(f"`function` is {kernel!r:.80}: give a @triton.jit function")
    return [kernel, *_layers(kernel.fn)] if isinstance(kernel, Autotuner | Heuristics) else [kernel]


def _autotuner(kernel: Any) -> Any:
    return next((layer for layer in _layers(kernel) if isinstance(layer, Autotuner)), None)


def _storable(value: Any) -> Any:
    """A knob's value, or the name of one that JSON cannot hold, such as `tl.float16`."""
    if isinstance(value, tuple | list):
        return tuple(map(_storable, value))
    if value is None or isinstance(value, int | float | str | Enum):
        return value
    return getattr(value, "__name__", None) or str(value)


def _config(original: Any) -> Config:
    return {knob: _storable(value) for knob, value in original.all_kwargs().items()}


def _declared(autotuner: Any) -> dict[str, tuple[Config, Any]]:
    """Each `triton.Config` with the config that stands for it, by the latter's key."""
    pairs = [(_config(original), original) for original in autotuner.configs]
    return {config_key(config): (config, original) for config, original in pairs}


def _configured(
    function: Any, config: Config, others: Callable[[], list[Config]] = list, innermost: Any = None
) -> Any:
    """A copy of the kernel's decorators, with one config in the autotuner's place or else around them all."""
    *decorators, kernel = _layers(function)
    kernel = innermost or kernel
    for decorator in reversed(decorators):
        if isinstance(decorator, Autotuner):
            kernel = _Fixed(kernel, decorator, config, others)
        else:
            inner, kernel = kernel, copy.copy(decorator)
            kernel.fn = inner
    return kernel if _autotuner(function) else _Fixed(kernel, None, config, others)


class _Fixed(KernelInterface):
    """Launches with one config. Where that is pruned or too big for the GPU, the first of `others` that fits.

    Both faults show before the kernel starts, and autotune passes over such configs too.
    """

    def __init__(self, fn: Any, autotuner: Any, config: Config, others: Callable[[], list[Config]]) -> None:
        self._fn, self._autotuner, self._config, self._others = fn, autotuner, config, others
        self._prune = autotuner and autotuner.early_config_prune
        self._fitting: dict[tuple[Any, ...], Launch] = {}

    def run(self, *args: Any, **kwargs: Any) -> Any:
        key: tuple[Any, ...] = ()
        if self._prune:
            named = self._named(args, kwargs)
            key = tuple(named.get(name) for name in self._autotuner.keys)
        if run := self._fitting.get(key):
            return run(*args, **kwargs)
        faults: list[Exception] = []
        for config in self._choices():
            try:
                run = self._runner(config, args, kwargs)
                result = run(*args, **kwargs)
            except (PrunedError, OutOfResources) as fault:
                faults.append(fault)
                continue
            self._fitting[key] = run
            if faults:
                warn_once("substitute", f"a Triton config does not fit ({faults[0]}). Using the next one.")
            return result
        raise faults[0]

    def _choices(self) -> Iterator[Config]:
        yield self._config
        yield from (config for config in self._others() if config != self._config)

    def _named(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {**dict(zip(self._autotuner.arg_names, args, strict=False)), **kwargs}

    def _runner(self, config: Config, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Launch:
        declared = _declared(self._autotuner) if self._autotuner else {}
        if (key := config_key(config)) not in declared:
            return partial(self._fn.run, **config)
        original = declared[key][1]
        if self._prune:
            kept = self._prune(list(self._autotuner.configs), self._named(args, {}), **kwargs)
            if key not in [config_key(_config(one)) for one in kept]:
                raise PrunedError(f"the kernel's early_config_prune rules out {key}")
        settings = original.all_kwargs()

        def hooked(*args: Any, **kwargs: Any) -> Any:
            original.pre_hook(self._named(args, {**kwargs, **settings}))
            return self._fn.run(*args, **kwargs, **settings)

        return hooked if original.pre_hook else partial(self._fn.run, **settings)


class _Recorder(KernelInterface):
    """Stands in for the `@triton.jit` function, and notes its launches."""

    def __init__(self) -> None:
        self.launches: list[tuple[tuple[Any, ...], dict[str, Any]]] = []

    def run(self, *args: Any, **kwargs: Any) -> None:
        self.launches.append((args, kwargs))


class _AbsentGpu:
    """As much of a Triton driver as compiling takes. It can launch nothing."""

    def __init__(self, arch: str) -> None:
        self._target = GPUTarget("cuda", int(arch.removeprefix("sm_").rstrip("af")), 32)

    def get_current_target(self) -> Any:
        return self._target

    def get_current_device(self) -> int:
        return int(self._target.arch)  # Triton keeps one target for each device number.

    def get_current_stream(self, device: int) -> int:
        return 0


def _launches(op: TritonTunable, config: Config, problem: Problem) -> list[Any]:
    """What the host code launches for this problem, found by running it on tensors with no memory."""
    from tuner.measure.tensors import MetaTensors

    recorder = _Recorder()
    try:
        case = op.case(problem, op.timed_scenarios[0], MetaTensors())
        op.launch(_configured(op.function, config, innermost=recorder), *case.args.values())
    except PrunedError as error:
        raise PrunedError(f"{error} at {dict(problem)}") from None
    except Exception:
        pass  # It needs real tensors. The measuring worker compiles what is missing, and judges any error.
    return recorder.launches


def _compile(op: TritonTunable, config: Config, problem: Problem, device: Device) -> None:
    """Fill Triton's disk cache. This replaces Triton's driver, so it is only for the compile pool."""
    driver.set_active(_AbsentGpu(device.arch))
    if (autotuner := _autotuner(op.function)) and autotuner.early_config_prune:
        for edge in (op.bucket(problem).lower, op.bucket(problem).upper):
            _launches(op, config, edge)
    for args, kwargs in _launches(op, config, problem):
        needed = _layers(op.function)[-1].run(*args, **{**kwargs, "warmup": True}).metadata.shared
        if needed > device.smem_bytes:
            raise OutOfResources(needed, device.smem_bytes, "shared memory")
