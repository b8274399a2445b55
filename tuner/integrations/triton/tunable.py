"""Makes an operator of a Triton kernel. Its `@triton.autotune` brings configs, pruning and hooks along."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial, wraps
from typing import Any

from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import KernelInterface, OutOfResources, driver

from tuner.integrations.triton.decorators import autotuner_of, by_key, config_of, layers, named, replaced
from tuner.integrations.triton.fixed import PrunedError, fixed, pruned
from tuner.runtime import session
from tuner.runtime.resolution import heuristic_order
from tuner.runtime.tunable import Tunable
from tuner.spec.config import Config
from tuner.spec.device import Device
from tuner.spec.errors import InputError, SetupError
from tuner.spec.operator import Case, Launch, Tensors
from tuner.spec.problem import Bucket, Problem

Launches = list[tuple[tuple[Any, ...], dict[str, Any]]]


class TritonTunable(Tunable):
    """Set `function`, and write `launch` in place of `bind`."""

    function: Any
    """The `@triton.jit` function, with any `@triton.autotune` and `@triton.heuristics` around it."""
    compilers = ("triton",)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        modules = [*cls.sources, cls.__module__]
        if hasattr(cls, "function"):
            modules.append(layers(cls.function)[-1].fn.__module__)
        cls.sources = tuple(dict.fromkeys(modules))
        if "case" in vars(cls):
            cls.case = _restoring(cls.case)  # type: ignore[method-assign]

    @abstractmethod
    def launch(self, kernel: Any, *args: Any) -> Any:
        """The host code. `kernel[grid](...)` launches `function`, adding the config as autotune would."""

    def configs(self, bucket: Bucket, device: Device) -> Iterable[Config]:
        if (autotuner := autotuner_of(self.function)) is None:
            raise InputError(f"the kernel of {self.name} has no @triton.autotune: define its `configs`")
        originals = list(autotuner.configs)
        if autotuner.early_config_prune and bucket:  # It may make configs of its own.
            for args, kwargs in _launches(self, autotuner, _meta_args(self, bucket.upper)):
                with suppress(Exception):  # It needs real tensors, and has its say at the launch.
                    originals += pruned(autotuner, args, kwargs).values()
        return [config_of(original) for original in by_key(originals).values()]

    def bind(self, config: Config, problem: Problem, device: Device, compiled: Any) -> Launch:
        if device.is_cpu and not knobs.runtime.interpret:
            raise SetupError(f"{self.name} is a Triton kernel: use a GPU, or set TRITON_INTERPRET=1")

        def alternatives() -> list[Config]:
            snapshot = session.current().snapshot(device.arch, device.name)
            return heuristic_order(snapshot, self, self.bucket(problem), device)

        # A trial or a forced config must fail where it does not fit, whereas dispatch may take another.
        zeroed: set[tuple[Any, ...]] = set()
        strict = fixed(self.function, config, zeroed)
        lenient = fixed(self.function, config, self._zeroed, alternatives)

        def launch(*args: Any, substitute: bool = False) -> Any:
            if substitute:
                return self.launch(lenient, *args)
            zeroed.clear()  # As in Triton, every trial starts with `reset_to_zero`.
            return self.launch(strict, *args)

        return launch

    def warmup(self, config: Config, problem: Problem, device: Device) -> Callable[[], None] | None:
        if device.is_cpu or knobs.runtime.interpret:
            return None
        return partial(_compile, self, config, problem, device)

    def _serve(self, launch: Launch, args: tuple[Any, ...]) -> Any:
        return launch(*args, substitute=True)

    @cached_property
    def _zeroed(self) -> set[tuple[Any, ...]]:
        return set()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_zeroed"}


def _restoring(make_case: Callable[..., Case]) -> Callable[..., Case]:
    """Adds to a case's `in_place` the arguments that reach the kernel under a name in `restore_value`."""

    @wraps(make_case)
    def case(op: TritonTunable, problem: Problem, scenario: str, tensors: Tensors) -> Case:
        made, autotuner = make_case(op, problem, scenario, tensors), autotuner_of(op.function)
        if not (autotuner and autotuner.restore_value):
            return made
        import torch

        meta = {
            name: torch.empty_like(value, device="meta") if isinstance(value, torch.Tensor) else value
            for name, value in made.args.items()
        }
        launches = [named(autotuner, *launch) for launch in _launches(op, autotuner, meta)]
        # Host code that needs real tensors launches nothing here, and then the names must be the same.
        given = [launch.get(name) for launch in launches or [meta] for name in autotuner.restore_value]
        memory = [value.untyped_storage() for value in given if isinstance(value, torch.Tensor)]
        restored = [
            name
            for name, value in meta.items()
            if isinstance(value, torch.Tensor) and value.untyped_storage() in memory
        ]
        # Seeded inputs are shared between cases, so one that is changed needs a place of its own.
        own = {
            name: tensors.output(value.shape, value.dtype).copy_(value)
            for name, value in made.args.items()
            if name in restored and name not in made.outputs and value.is_contiguous()
        }
        return replace(made, args=made.args | own, in_place=tuple(dict.fromkeys([*made.in_place, *restored])))

    return case


class _Recorder(KernelInterface):
    """Stands in for a layer of a kernel, and records its launches."""

    def __init__(self, layer: Any) -> None:
        self.fn, self.arg_names = layer.fn, layer.arg_names
        self.launches: Launches = []

    def run(self, *args: Any, **kwargs: Any) -> None:
        self.launches.append((args, kwargs))


class AbsentGpu:
    """As much of a Triton driver as compiling takes. It can launch nothing."""

    def __init__(self, arch: str) -> None:
        if arch.startswith("gfx"):  # AMD's data centre GPUs, the gfx9 family, have waves of 64 threads.
            self._target = GPUTarget("hip", arch, warp_size=64 if arch.startswith("gfx9") else 32)
        else:
            self._target = GPUTarget("cuda", int(arch.removeprefix("sm_").rstrip("af")), warp_size=32)

    def get_current_target(self) -> Any:
        return self._target

    def get_current_device(self) -> Any:
        return self._target.arch  # Triton keeps one target for each device.

    def get_current_stream(self, device: Any) -> int:
        return 0


def _meta_args(op: TritonTunable, problem: Problem) -> Mapping[str, Any] | None:
    """The arguments of the problem's case as tensors with no memory, or None if it needs real ones."""
    from tuner.measure.tensors import MetaTensors

    with suppress(Exception):
        return op.case(problem, op.timed_scenarios[0], MetaTensors()).args
    return None


def _launches(
    op: TritonTunable, layer: Any, args: Mapping[str, Any] | None, config: Config | None = None
) -> Launches:
    """What reaches one layer of the kernel when the host code runs on `meta` tensors."""
    recorder = _Recorder(layer)
    kernel = replaced(op.function, layer, lambda _: recorder)
    try:
        if args is not None:
            op.launch(kernel if config is None else fixed(kernel, config, set()), *args.values())
    except PrunedError:
        raise
    except Exception:
        pass  # It needs real tensors. The measuring worker compiles what is missing, and judges any error.
    return recorder.launches


def _compile(op: TritonTunable, config: Config, problem: Problem, device: Device) -> None:
    """Fill Triton's disk cache. This replaces Triton's driver, so it is only for the compile pool."""
    driver.set_active(AbsentGpu(device.arch))
    jit, autotuner = layers(op.function)[-1], autotuner_of(op.function)

    def launches_at(point: Problem) -> Launches:
        try:
            return _launches(op, jit, _meta_args(op, point), config)
        except PrunedError as error:
            raise PrunedError(f"{error} at {dict(point)}") from None

    if autotuner and autotuner.early_config_prune:
        launches_at(op.bucket(problem).lower)
        launches_at(op.bucket(problem).upper)
    for args, kwargs in launches_at(problem):
        needed = jit.run(*args, **{**kwargs, "warmup": True}).metadata.shared
        if needed > device.smem_bytes:
            raise OutOfResources(needed, device.smem_bytes, "shared memory")
