"""Launches an autotuner's kernel with the config that it has settled on, in as little host time as can be."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

from triton import knobs
from triton.compiler import CompiledKernel
from triton.runtime import JITFunction, driver

from tuner.integrations.triton.decorators import named

Launcher = Callable[[int, tuple[Any, ...], dict[str, Any], tuple[Any, ...]], Any]
"""It takes the current device, the arguments and keywords of `Autotuner.run`, and the values of both."""
_UNKNOWN: tuple[Any, Any] = (None, None)
_NO_HOOKS = (None, None, None)
"""The metadata that a launch's hooks get, and the hooks for its start and its end."""


def run_with(autotuner: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The end of Triton's own `Autotuner.run`."""
    if config.pre_hook is not None:
        config.pre_hook(named(autotuner, args, {**kwargs, **config.all_kwargs()}))
    return autotuner.fn.run(*args, **kwargs, **config.all_kwargs())


def launcher(autotuner: Any, config: Any, names: list[str]) -> Launcher:
    """For launches that pass the arguments of these names, in this order."""
    if config.pre_hook is None and _can_launch_directly(autotuner.fn, config, names):
        return _direct(autotuner, config, names)
    return lambda device, args, kwargs, values: run_with(autotuner, config, args, kwargs)


def _can_launch_directly(jit: Any, config: Any, names: list[str]) -> bool:
    """Not if a library, a profiler or a test has wrapped `run`, nor if Triton would refuse the arguments."""
    run = getattr(jit.run, "__func__", None)
    if not (isinstance(jit, JITFunction) and run and run.__globals__["__name__"] == JITFunction.__module__):
        return False
    given, parameters = [*names, *config.all_kwargs()], jit.signature.parameters.values()
    return (
        knobs.runtime.add_stages_inspection_hook is None
        and {"grid", "warmup"} <= set(names)
        and len(set(given)) == len(given)
        and len(parameters) > 1
        and all(one.kind == one.POSITIONAL_OR_KEYWORD for one in parameters)
        and all(one.name in given or one.default is not one.empty for one in parameters)
    )


def _direct(autotuner: Any, config: Any, names: list[str]) -> Launcher:
    """Triton's binder still specialises every launch, but gets its arguments by position, which is quicker.

    The first launch of each specialisation goes through Triton, and the later ones straight to that binary.
    """
    jit, runtime, compilation, missing = autotuner.fn, knobs.runtime, knobs.compilation, object()
    defaults = {name: one.default for name, one in jit.signature.parameters.items()}
    settings = {name: value for name, value in (defaults | config.all_kwargs()).items() if name not in names}
    setting_values, everything = tuple(settings.values()), [*names, *settings]
    in_order = itemgetter(*map(everything.index, jit.arg_names))
    options = itemgetter(*(at for at, name in enumerate(names) if name not in (*defaults, "grid")))
    current_stream, first_kwargs = driver.active.get_current_stream, dict(config.kwargs)
    kernels: dict[tuple[Any, ...], tuple[Any, Any]] = {}

    def launch(device: int, args: tuple[Any, ...], kwargs: dict[str, Any], values: tuple[Any, ...]) -> Any:
        if config.kwargs != first_kwargs or autotuner.fn is not jit:  # Some pruners change configs in place.
            return run_with(autotuner, config, args, kwargs)
        compiled, _, _, _, bind = jit.device_caches[device]
        ordered = in_order(values + setting_values)
        bound, specialization, _ = bind(*ordered)
        key = runtime.debug, compilation.instrumentation_mode, options(values), *specialization
        try:
            cache, kernel = kernels.get(key, _UNKNOWN)
        except TypeError:  # An option such as `extern_libs` cannot be hashed.
            return run_with(autotuner, config, args, kwargs)
        # Triton launches a new specialisation, one whose cache was cleared or replaced, and any with hooks.
        if cache is not compiled or not compiled or jit.pre_run_hooks:
            kernel = run_with(autotuner, config, args, kwargs)
            if isinstance(kernel, CompiledKernel) and not kwargs["warmup"]:
                kernels[key] = compiled, kernel
            return kernel
        for (name, _), (value, scope) in jit.used_global_vals.items():
            if scope.get(name, missing) != value:
                return run_with(autotuner, config, args, kwargs)  # Triton raises, as a global has changed.
        grid, stream = kwargs["grid"], current_stream(device)
        x, y, z = (*(grid(bound) if callable(grid) else grid), 1, 1)[:3]
        enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
        if getattr(enter, "calls", True) or getattr(leave, "calls", True):  # A profiler is listening.
            kernel[x, y, z](*ordered, stream=stream)
        else:
            kernel.run(x, y, z, stream, kernel.function, kernel.packed_metadata, *_NO_HOOKS, *ordered)
        return kernel

    return launch
