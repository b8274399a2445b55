"""Lets one thread tune at a time, and one process of a host tune each kernel.

Whoever has a turn may be waiting for the waiter, as inside a collective. So a wait lasts only while the
holder shows progress, and a waiter that gives up goes on without the turn.
"""

import faulthandler
import fcntl
import json
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from tuner.spec.settings import cache_dir

STALLED_S = 20.0
_POLL_S = 0.02
_STOPS = (signal.SIGTERM, signal.SIGHUP)

_lock = threading.RLock()
_progress = 0


@contextmanager
def in_process(wait: bool = True) -> Iterator[bool]:
    """This process's turn, which also guards its compile pool. Yields whether it was had."""
    lock = _lock
    acquire = partial(lock.acquire, blocking=False)
    mine = acquire() or (wait and _await(acquire, lambda: _progress))
    try:
        yield mine
    finally:
        if mine:
            lock.release()


class HostTurn:
    """A kernel's turn on this host. Its file also names the config that is running, in case that is fatal.

    Without the turn, or without a folder to write in, it does nothing.
    """

    def __init__(self, name: str) -> None:
        self._path, self._file = cache_dir() / "turns" / name, -1
        self._watched: list[signal.Signals] = []
        self.interrupted: Any = None
        """The note of a trial that its process did not outlive."""

    def __enter__(self) -> "HostTurn":
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
            if self._acquire() or _await(self._acquire, lambda: os.fstat(self._file).st_mtime_ns):
                self.interrupted = self._fatal_trial()
                self._watched = [one for one in _STOPS if signal.getsignal(one) == signal.SIG_DFL]
                for number in self._watched:  # A handler in Python would not run while a kernel hangs.
                    faulthandler.register(number, self._file, all_threads=False, chain=True)
                return self
        self.__exit__()
        return self

    def __exit__(self, *exception: object) -> None:
        while self._watched:
            faulthandler.unregister(self._watched.pop())
        file, self._file = self._file, -1
        if file >= 0:
            os.close(file)

    def show_progress(self) -> None:
        global _progress
        _progress += 1
        with suppress(OSError):
            os.utime(self._file)

    def note(self, trial: Any) -> None:
        """Say what runs next, or None once it is over."""
        with suppress(OSError):
            os.ftruncate(self._file, 0)
            if trial is not None:
                os.write(self._file, f"{json.dumps([time.time(), trial])}\n".encode())

    def _fatal_trial(self) -> Any:
        """A process that was told to stop has left a traceback after its note. Then only a hang counts."""
        note, _, traceback = os.pread(self._file, 1 << 20, 0).partition(b"\n")
        with suppress(ValueError, TypeError):
            begun, trial = json.loads(note)
            if not traceback or os.fstat(self._file).st_mtime - begun > STALLED_S:
                return trial
        return None

    def _acquire(self) -> bool:
        try:  # Unlike `flock`, this lock does not pass to a forked child, and so ends with its holder.
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        return True


def _await(acquire: Callable[[], bool], progress: Callable[[], int]) -> bool:
    """Keep trying to acquire, until `progress` has stayed the same for `STALLED_S`."""
    seen, since = progress(), time.monotonic()
    while time.monotonic() - since < STALLED_S:
        time.sleep(_POLL_S)
        if acquire():
            return True
        if seen != (now := progress()):
            seen, since = now, time.monotonic()
    return False


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
