"""Compiles Triton kernels in the pool: a miss's configs, and what an earlier run went on to launch.

It all rests on one place, where Triton has specialised a launch and is about to compile it. Workers only fill
Triton's disk cache, under keys that they work out themselves, so whatever they get wrong is never loaded.
"""

import hashlib
import inspect
import json
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import Any

import triton
import triton.language as tl
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.runtime import JITFunction, driver
from triton.runtime.cache import get_cache_key, get_cache_manager

from tuner.integrations.triton.decorators import does_not_fit
from tuner.live import pool, turns
from tuner.live.naming import function_name
from tuner.live.signals import ignoring_errors
from tuner.measure.compiler import Binary
from tuner.spec.entry import Entry
from tuner.spec.evidence import Evidence

_WINNERS_AHEAD = 32
"""A stored winner starts the compiles of this many that followed it in its run."""
_MOST_LAUNCHES = 32
"""A winner is stored with about this many of the kernels that came before it."""
_COMPILE_PARAMETERS = ["key", "signature", "device", "constexprs", "options", "attrs"]
_DTYPES = {str(value): value for value in vars(tl).values() if isinstance(value, tl.dtype)}

_thread = threading.local()
_launched: list["Specialization"] = []
"""What the program has compiled or loaded since the last winner was stored."""
_recorded: set[str] = set()
"""The digests of the specialisations that have been stored with a winner."""
_looked_ahead: set[str] = set()
"""The stored launches, as JSON, that `compile_ahead` has dealt with."""


@dataclass(frozen=True)
class Specialization:
    """All that one binary of a kernel is compiled from."""

    jit: Any
    device: int
    signature: dict[str, Any]
    constants: dict[tuple[int, ...], Any]
    attributes: dict[tuple[int, ...], Any]
    options: dict[str, Any]

    @cached_property
    def digest(self) -> str:
        """The name of its folder in Triton's cache."""
        backend = self._backend
        key = get_cache_key(
            self._source(), backend, backend.parse_options(self.options), get_cache_invalidating_env_vars()
        )
        return hashlib.sha256(key.encode()).hexdigest()

    def binary(self, with_launcher: bool = True) -> Binary | None:
        """What the pool must compile, unless Triton's cache has it.

        Triton 3.6 builds a launcher from C, which a kernel's configs share. `with_launcher` starts it now.
        """
        if get_cache_manager(self.digest).get_group(f"{self.jit.__name__[:150]}.json"):
            return None
        _, _, target, _, _ = self.jit.device_caches[self.device]
        data = self.device, self.signature, self.constants, self.attributes, self.options
        return Binary.of_warmup(
            [self.digest],
            pool.job(_compile, tuple(vars(target).values()), with_launcher, self.jit, *data),
            "triton",
        )

    def to_json(self) -> dict[str, Any] | None:
        """None if it has a constant that JSON cannot hold."""
        try:
            constants = [[path, _encoded(value)] for path, value in self.constants.items()]
            defaults = vars(self._backend.parse_options({}))
            options = {name: one for name, one in _numbers(self.options).items() if one != defaults.get(name)}
            data = {
                "kernel": function_name(self.jit.fn),
                "types": list(self.signature.values()),
                "constants": constants,
                "attributes": _grouped(self.attributes),
                "options": options,
            }
            return json.loads(json.dumps(data, allow_nan=False))
        except (TypeError, ValueError):
            return None

    @classmethod
    def from_json(cls, data: dict[str, Any], jit: Any, device: int) -> "Specialization":
        return cls(
            jit,
            device,
            dict(zip(jit.arg_names, map(_decoded, data["types"]), strict=True)),
            {tuple(path): _decoded(value) for path, value in data["constants"]},
            dict(sorted((tuple(path), value) for value, paths in data["attributes"] for path in paths)),
            _numbers(data["options"]),
        )

    @property
    def _backend(self) -> Any:
        _, _, _, backend, _ = self.jit.device_caches[self.device]
        return backend

    def _source(self) -> Any:
        return self.jit.ASTSource(self.jit, self.signature, self.constants, self.attributes)


def install(existing: Iterable[Any]) -> None:
    """Watch every compile from now on, and keep track of every kernel."""
    create, compile_ = JITFunction.__init__, JITFunction._do_compile

    @wraps(create)
    def __init__(jit: Any, *args: Any, **kwargs: Any) -> None:
        create(jit, *args, **kwargs)
        pool.expected[id(jit)] = jit

    @wraps(compile_)
    def _do_compile(
        jit: Any,
        key: Any,
        signature: Any,
        device: Any,
        constants: Any,
        options: Any,
        attrs: Any,
        *more: Any,
        **named: Any,
    ) -> Any:
        wanted = Specialization(jit, device, signature, constants, attrs, dict(vars(options)))
        if (probed := getattr(_thread, "probed", None)) is not None:
            probed.append(wanted)
            return None
        if not getattr(_thread, "tuning", False):
            _await_pool(wanted)
            _launched[:] = [*_launched[-_MOST_LAUNCHES:], wanted]
        return compile_(jit, key, signature, device, constants, options, attrs, *more, **named)

    JITFunction.__init__ = __init__
    # Should a later Triton change this method, configs still compile, but one at a time.
    if list(inspect.signature(compile_).parameters)[1:7] == _COMPILE_PARAMETERS:
        JITFunction._do_compile = _do_compile
    kernels = (one for one in existing if issubclass(type(one), JITFunction))
    pool.expected.update({id(one): one for one in (*kernels, *_DTYPES.values())})


def probe(launch: Callable[[], object]) -> Specialization | None:
    """What this warm-up launch would compile, without compiling it. None if the process has it already."""
    probed = _thread.probed = []
    try:
        launch()
    finally:
        _thread.probed = None
    return probed[0] if probed else None


@contextmanager
def trials() -> Iterator[None]:
    """What is compiled inside is no launch of the program's own."""
    before, _thread.tuning = getattr(_thread, "tuning", False), True
    try:
        yield
    finally:
        _thread.tuning = before


def launches_up_to(winner: Specialization | None) -> list[Any]:
    """What to store with a winner: the kernels that came since the last one, and then its own."""
    launched, _launched[:] = [*_launched, *filter(None, [winner])], []
    new = {one.digest: one for one in launched if one.digest not in _recorded}
    _recorded.update(new)
    return list(filter(None, map(Specialization.to_json, new.values())))


def compile_ahead(entry: Entry, others: Iterable[Entry]) -> None:
    """Start on the kernels that followed this winner in the run that tuned it, if they are imported."""
    here = Evidence.read(entry.live)
    if not here.run:
        return
    same_run = (
        one.live for one in others if one.live and here.run in one.live and one.toolchain == entry.toolchain
    )
    later = sorted((one for one in map(Evidence.read, same_run) if one.at >= here.at), key=lambda one: one.at)
    stored = {json.dumps(data): data for one in later[:_WINNERS_AHEAD] for data in one.launches}
    if not stored.keys() - _looked_ahead:
        return
    with turns.in_process(wait=False) as mine:
        binaries = list(filter(None, _binaries(stored))) if mine else []
        if binaries and (running := pool.started()):
            with ignoring_errors():  # The program compiles for itself what is missing.
                for binary in binaries:
                    running.request(binary)


def _binaries(stored: dict[str, Any]) -> Iterator[Binary | None]:
    """What must be compiled for the stored launches that are new, and whose kernels are imported."""
    kernels = {
        function_name(one.fn): one for one in list(pool.expected.values()) if isinstance(one, JITFunction)
    }
    for text, data in stored.items():
        with ignoring_errors():  # The row may be of another version of the kernel, or anything at all.
            if text not in _looked_ahead and (jit := kernels.get(data["kernel"])) is not None:
                _looked_ahead.add(text)
                yield Specialization.from_json(data, jit, driver.active.get_current_device()).binary()


def _await_pool(wanted: Specialization) -> None:
    """If the pool is compiling this very kernel, that will be done sooner than a compile begun now."""
    with turns.in_process(wait=False) as mine, ignoring_errors():
        if mine and (running := pool.current()):
            binary = Binary.of_warmup([wanted.digest], object, "triton")
            if running.has(binary):
                running.finish(binary)


def _compile(target: tuple[Any, ...], with_launcher: bool, jit: Any, device: int, *data: Any) -> None:
    """Runs in a worker. Other failures than a config's own may be the fork's, so the program tries again."""
    gpu, wanted = triton.backends.compiler.GPUTarget(*target), Specialization(jit, device, *data)
    active = driver.active
    active.get_current_target, active.get_current_device = lambda: gpu, lambda: device
    jit.device_caches[device]  # This also gives the kernel its `ASTSource`.

    def build_launcher(metadata: Any) -> None:
        with ignoring_errors():  # Without the kernel's metadata it fails, but only after the build.
            active.launcher_cls(wanted._source(), metadata)

    early = threading.Thread(target=build_launcher, args=[None])
    if with_launcher:
        early.start()
    try:
        kernel = triton.compile(wanted._source(), gpu, wanted.options)
    except Exception as error:
        if does_not_fit(error):
            raise
    else:
        if with_launcher:
            early.join()
        build_launcher(kernel.metadata)


def _numbers(options: dict[str, Any]) -> dict[str, Any]:
    """Text could name a file or a flag of the assembler, so none is taken from a stored row."""
    return {name: value for name, value in options.items() if isinstance(value, int)}


def _grouped(attributes: dict[tuple[int, ...], Any]) -> list[Any]:
    """Each distinct value, with the arguments that have it."""
    values = {repr(value): value for value in attributes.values()}.values()
    return [[value, [path for path, its in attributes.items() if its == value]] for value in values]


def _encoded(value: Any) -> Any:
    if isinstance(value, tl.dtype):
        return {"dtype": str(value)}
    if type(value) is tuple:
        return list(map(_encoded, value))
    if type(value) in (type(None), bool, int, float, str):
        return value
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")


def _decoded(data: Any) -> Any:
    if isinstance(data, dict):
        return _DTYPES[data["dtype"]]
    return tuple(map(_decoded, data)) if isinstance(data, list) else data
