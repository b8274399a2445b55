"""Compiles the kernels that calls will soon want, in other processes, so that those calls need not wait."""

import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from tuner.runtime import session
from tuner.runtime.kernel_cache import is_whole, object_path
from tuner.spec import settings
from tuner.spec.config import Config
from tuner.spec.device import Device
from tuner.spec.errors import TunerError
from tuner.spec.operator import Operator
from tuner.spec.problem import Problem

_TIMEOUT_S = 600.0
_MOST_WORKERS = 4
"""Every rank of a host may start so many, beside the program that they are meant not to slow."""

_lock = threading.Lock()
_waiting: OrderedDict[Path, tuple[Operator, Config, Problem, Device]] = OrderedDict()
_unfinished: set[Path] = set()
"""The object files that are waiting or being compiled. While there are any, one thread sees to them."""


def compile_ahead(shapes: Iterable[tuple[Operator, Mapping[str, object]]], device: Device) -> None:
    """Choose these shapes' configs now, and compile in this order those of their kernels that are new."""
    if device.is_cpu or not settings.compiles_in_background():
        return
    missing = {}
    for op, shape in shapes:
        with suppress(TunerError):  # The call itself will say what is wrong.
            problem = op.problem(shape)
            config = session.current().choose(op, op.bucket(problem), device).config
            path = _object_of(op, config, problem, device)
            if path and path not in missing and not is_whole(path):
                missing[path] = op, config, problem, device
    with _lock:
        is_idle = not _unfinished
        _waiting.update({path: target for path, target in missing.items() if path not in _unfinished})
        _unfinished.update(missing)
    if missing and is_idle:
        threading.Thread(target=_compile_all, name="tuner-compile", daemon=True).start()


def hurry(op: Operator, config: Config, problem: Problem, device: Device) -> Path | None:
    """If this config's kernel is still to come, make it the next to be compiled, and return its path."""
    if not _unfinished or (path := _object_of(op, config, problem, device)) not in _unfinished:
        return None
    with _lock, suppress(KeyError):
        _waiting.move_to_end(path, last=False)
    return path


def may_stand_in(path: Path) -> bool:
    """Whether a call should do without this kernel for now. A graph would keep the stand-in for good."""
    cuda = sys.modules["torch"].cuda
    return path in _unfinished and not (cuda.is_initialized() and cuda.is_current_stream_capturing())


def _object_of(op: Operator, config: Config, problem: Problem, device: Device) -> Path | None:
    kernel = op.kernel(config, problem, device)
    return object_path(op, kernel, device.arch) if kernel else None


def _compile_all() -> None:
    """A kernel that fails here is compiled again by the call that needs it, which reports the failure."""
    from tuner.measure.compiler import Binary, CompilePool, usable_cores
    from tuner.measure.worker import wait

    running: dict[Path, Binary | None] = {}
    try:
        with CompilePool(_TIMEOUT_S, min(_MOST_WORKERS, max(1, usable_cores() - 1))) as pool:
            while True:
                with _lock:
                    for path in [path for path, binary in running.items() if pool.finished(binary)]:
                        del running[path]
                        _unfinished.discard(path)
                    if not _unfinished:
                        return
                    room = min(len(_waiting), len(pool.workers) - len(running))
                    starting = [_waiting.popitem(last=False) for _ in range(room)]
                for path, target in starting:
                    running[path] = Binary.of(*target)
                    pool.request(running[path])
                wait(pool.workers)
                pool.poll()
    except (TunerError, OSError):
        with _lock:
            _waiting.clear()
            _unfinished.clear()


def _in_child() -> None:
    global _lock
    _lock = threading.Lock()
    _waiting.clear()
    _unfinished.clear()


os.register_at_fork(after_in_child=_in_child)
