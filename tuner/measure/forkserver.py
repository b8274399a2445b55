"""A process that imports the heavy libraries once, forks workers from itself, and outlives none of them.

The standard library's fork server runs the caller's main script again in each child, and leaves a hung
child behind when its parent is killed. This one ends every worker as soon as its owner's socket closes.

Importing torch takes as long as a compile, so the first compiles start from a light server that lacks it.
"""

import atexit
import gc
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection, wait
from typing import Protocol

from tuner.spec.errors import TunerError

# None of these starts CUDA, which a forked child could not use again.
_MEASURING = ("tuner.measure.tasks",)
_COMPILING = ("tuner.measure.compiler", "cutlass.cute", "cutlass.pipeline", "cutlass.utils", "tvm_ffi")
_FORK = 0
_MESSAGE_BYTES = 8
_lock = threading.Lock()
_servers: "dict[tuple[int, bool], ForkServer]" = {}
"""By the owner's process id, and by whether the server is the light one."""


class Process(Protocol):
    """As much of `subprocess.Popen` as a server's owner needs."""

    def poll(self) -> int | None: ...
    def kill(self) -> None: ...
    def wait(self) -> int: ...


class ForkServer:
    """Creating one returns at once, while it imports. A request is `_FORK`, or a worker to end.

    `start` makes the process, which runs `answer_requests` on the descriptor that it is given.
    """

    def __init__(self, start: Callable[[int], Process]) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self.process = start(theirs.fileno())
        self._owner, self._used = os.getpid(), False
        self._unanswered = 1  # The server also sends one message when its imports are done.
        atexit.register(self.close)

    @property
    def ready(self) -> bool:
        """Whether a request would be served without waiting for the imports."""
        return self._used or bool(wait([self._socket], 0))

    def fork(self, channel: int, log: int) -> int:
        """Start a worker that talks on the descriptor `channel` and prints to `log`. Returns its id."""
        pid = self._request(_FORK, [channel, log])
        self._used = True
        return pid

    def end(self, pid: int) -> int:
        """Kill a worker and whatever it started. Returns its exit code, which is negative for a signal."""
        return self._request(pid, [])

    def close(self) -> None:
        atexit.unregister(self.close)
        if self._owner != os.getpid():
            return
        # Closing alone would not reach the server while a forked child has the socket.
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        if not self._used:
            self.process.kill()
        self.process.wait()

    def _request(self, number: int, descriptors: list[int]) -> int:
        with _lock, suppress(OSError):
            socket.send_fds(self._socket, [_encode(number)], descriptors)
            self._unanswered += 1
            while answer := self._socket.recv(_MESSAGE_BYTES, socket.MSG_WAITALL):
                self._unanswered -= 1
                if not self._unanswered:  # Any before it answer requests that Ctrl-C broke off.
                    return _decode(answer)
        raise TunerError("the process that starts workers has died: see its output above, and run this again")


def server(*, compiling: bool = False) -> ForkServer:
    """This process's fork server for such workers. Call this early, to let its imports overlap other work."""
    with _lock:
        full = _servers.get((os.getpid(), False))
        light = compiling and not (full and full.ready)
        key = os.getpid(), light
        if key not in _servers or _servers[key].process.poll() is not None:
            _servers[key] = ForkServer(partial(_spawn, light))
        return _servers[key]


def _spawn(light: bool, descriptor: int) -> Process:
    code = (
        f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve({descriptor}, {light})"
    )
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, sys.path)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=[descriptor],
        start_new_session=True,  # Ctrl-C is for the owner to handle.
    )


def serve(descriptor: int, light: bool) -> None:
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Lets an import ask for GPUs without starting CUDA.
    # On a shared CPU, OpenMP's long spin waits make each small operation cost a whole time slice.
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    _preload(light)
    answer_requests(descriptor)


def answer_requests(descriptor: int) -> None:
    """Fork and end workers until the owner's socket closes, and then exit."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # An owner that ignores it, as Ray may, passes that on.
    control = socket.socket(fileno=descriptor)
    workers: set[int] = set()
    try:
        control.sendall(_encode(0))
        while True:
            request, descriptors, _, _ = socket.recv_fds(control, _MESSAGE_BYTES, maxfds=2)
            if not request:
                break
            if (pid := _decode(request)) == _FORK:
                workers.add(answer := _fork(control, *descriptors))
            else:
                workers.remove(pid)
                _kill(pid)
                answer = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            control.sendall(_encode(answer))
    except ConnectionError:
        pass
    finally:
        for pid in workers:
            _kill(pid)
        for pid in workers:
            os.waitpid(pid, 0)
    os._exit(0)  # Unloading the libraries would take half a second.


def _preload(light: bool) -> None:
    # Imports make little garbage, and a worker that scanned their objects would copy every page they lie on.
    gc.disable()
    if light:  # TVM-FFI imports torch if it can, and does without if it cannot.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    for module in _COMPILING if light else _MEASURING + _COMPILING:
        with suppress(ImportError):
            import_module(module)
    if not sys.modules.get("torch"):
        sys.modules.pop("torch", None)
    gc.freeze()
    gc.enable()


def _fork(control: socket.socket, channel: int, log: int) -> int:
    if pid := os.fork():
        with suppress(OSError):
            os.setpgid(pid, pid)
        os.close(channel)
        os.close(log)
        return pid
    try:
        control.close()
        os.set_inheritable(channel, False)
        os.dup2(log, 1)
        os.dup2(log, 2)
        import_module("tuner.measure.child").serve(Connection(channel))
    finally:
        os._exit(1)


def _kill(pid: int) -> None:
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)


def _encode(number: int) -> bytes:
    return number.to_bytes(_MESSAGE_BYTES, signed=True)


def _decode(data: bytes) -> int:
    return int.from_bytes(data, signed=True)
