"""A compile pool whose workers are forks of this process.

They have the program's kernels as it loaded them, even those of a script or a notebook, and import nothing.
They never touch the GPU. The pool ends when it has been idle for a while, as it holds the program's memory.
"""

import gc
import io
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from tuner.live import turns
from tuner.measure.compiler import CompilePool, usable_cores
from tuner.measure.forkserver import ForkServer, answer_requests
from tuner.runtime.notices import warn_once

_COMPILE_S, _IDLE_S, _POLL_S = 600.0, 5.0, 0.05
_MANY_CORES = 8
_BY_VALUE = (type(None), bool, int, float, str, bytes, tuple, list, dict)

expected: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""Objects that later jobs may refer to, by id. Workers that were forked without one must be replaced."""
_wanted: dict[int, Any] = {}
"""The objects that the jobs made since the last `started` refer to."""
_inherited: dict[int, Any] = {}
"""The objects that the running pool was forked with. A worker finds its copies here."""
_running: "_Running | None" = None


def job(function: Callable[..., object], *args: Any) -> Callable[[], object]:
    """A module's function with its arguments, of which all but plain data are the worker's own copies."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(args)
    return partial(_run_job, function, buffer.getvalue())


def current() -> CompilePool | None:
    """The pool, if it is running. The caller must have the process's turn."""
    return _running.pool if _running else None


def started() -> CompilePool | None:
    """A pool that can run every job made so far, or None if the system refuses. It needs the turn."""
    global _running
    if _running and not _wanted.keys() <= _inherited.keys():
        close()
    if not _running:
        _inherited.update({**expected, **_wanted})
        try:
            _running = _Running()
        except OSError as error:
            warn_once("fork", f"cannot start the compile pool ({error}). Compiling one config at a time.")
    _wanted.clear()
    return current()


def close() -> None:
    global _running
    running, _running = _running, None
    _inherited.clear()
    if running:
        running.close()


class _Running:
    def __init__(self) -> None:
        self._server = ForkServer(_Fork)
        cores = usable_cores()  # Where there are many, one is left to the thread that times.
        self.pool = CompilePool(_COMPILE_S, cores - 1 if cores >= _MANY_CORES else cores, self._server)
        threading.Thread(target=self._tend, name="tuner-compile", daemon=True).start()

    def close(self) -> None:
        self._server.close()  # This ends all of the workers at once.
        self.pool.close()

    def _tend(self) -> None:
        """Keep the workers fed while the program runs on, and end them once nothing is left."""
        last_used = time.monotonic()
        while _running is self:
            time.sleep(_POLL_S)
            with turns.in_process(wait=False) as mine:
                try:
                    if mine and _running is self:
                        self.pool.poll()
                except Exception:  # The program compiles for itself what is missing.
                    return close()
                if not mine or any(worker.busy for worker in self.pool.workers):
                    last_used = time.monotonic()
                elif _running is self and time.monotonic() - last_used > _IDLE_S:
                    close()
        return None


class _Fork:
    """The fork server's process."""

    def __init__(self, descriptor: int) -> None:
        # Python warns of a fork in a process that has threads.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self._pid = os.fork()
        self._status: int | None = None
        if not self._pid:
            try:
                _detach(descriptor)
                answer_requests(descriptor)
            finally:
                os._exit(1)

    def poll(self) -> int | None:
        return self._status

    def kill(self) -> None:
        with suppress(OSError):
            os.kill(self._pid, signal.SIGKILL)

    def wait(self) -> int:
        with suppress(OSError):
            os.waitpid(self._pid, 0)
        self._status = 0
        return 0


def _detach(kept: int) -> None:
    """Let go of the program's files, terminal and signal handlers, and run none of its finalisers."""
    gc.freeze()
    os.setsid()
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    sys.settrace(None)
    sys.setprofile(None)
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in {0, 1, 2, *map(int, os.listdir("/dev/fd"))} - {kept, nothing}:
        os.dup2(nothing, descriptor)  # Closing would free a number that the program's objects still hold.
    sys.stdout = sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115


class _Pickler(pickle.Pickler):
    """Sends plain data by value, and anything else as its id, which is the same in a fork."""

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in _BY_VALUE:
            return None
        _wanted[id(value)] = value
        return id(value)


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, address: int) -> Any:
        return _inherited[address]


def _run_job(function: Callable[..., object], args: bytes) -> None:
    function(*_Unpickler(io.BytesIO(args)).load())


def _after_fork() -> None:
    global _running
    _running = None


os.register_at_fork(after_in_child=_after_fork)
