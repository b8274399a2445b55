"""Compiles kernels into the cache on all CPU cores, each binary once."""

import hashlib
import os
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from tuner.measure import child
from tuner.measure.failures import Failure
from tuner.measure.worker import Worker, wait
from tuner.runtime.kernel_cache import compile_kernel, is_whole, object_path
from tuner.spec.config import Config, config_key
from tuner.spec.device import Device
from tuner.spec.errors import StorageError
from tuner.spec.operator import CuteKernel, Operator
from tuner.spec.problem import Problem
from tuner.spec.records import Outcome
from tuner.spec.settings import cache_dir


@dataclass(frozen=True)
class Binary:
    """An object file that the cache has or could have, or a warm-up, whose path is only its name."""

    path: Path
    op: Operator = field(compare=False)
    kernel: CuteKernel | Callable[[], None] = field(compare=False)
    arch: str = field(compare=False)

    @classmethod
    def of(cls, op: Operator, config: Config, problem: Problem, device: Device) -> Self | None:
        """What this config needs, or None if it needs no compiling."""
        if kernel := op.kernel(config, problem, device):
            return cls(object_path(op, kernel, device.arch), op, kernel, device.arch)
        if warmup := op.warmup(config, problem, device):
            task = (op.name, config_key(config), config_key(problem), device.name)
            name = hashlib.sha256(repr(task).encode()).hexdigest()[:32]
            return cls(cache_dir() / "kernels" / device.arch / name, op, warmup, device.arch)
        return None


class CompilePool:
    """Requests are served in order. The owner calls `poll` to move them along."""

    def __init__(self, timeout: float, size: int | None = None) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self.workers = [Worker(background=True) for _ in range(size or max(1, min(cores - 1, 64)))]
        self.compiled = 0
        self._timeout = timeout
        self._queue: deque[Binary] = deque()
        self._running: dict[Worker, Binary] = {}
        self._wanted: dict[Binary, bool] = {}
        self._results: dict[Binary | None, Failure | None] = {None: None}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self.workers:
            worker.close()

    @property
    def hungry(self) -> bool:
        """Whether a worker is idle, or soon will be."""
        return len(self._queue) + len(self._running) <= len(self.workers)

    def has(self, binary: Binary | None) -> bool:
        """Whether the binary exists or is on its way, so that using it costs no further compile."""
        if binary is None:
            return True
        if binary not in self._wanted:
            self._wanted[binary] = is_whole(binary.path)
            if self._wanted[binary]:
                self._results[binary] = None
        return self._wanted[binary]

    def request(self, binary: Binary | None) -> None:
        if binary and not self.has(binary):
            self._wanted[binary] = True
            self._queue.append(binary)
            self.poll()

    def keep_only(self, binaries: set[Binary | None]) -> None:
        """Drop the queued requests for anything else."""
        self._wanted.update({binary: False for binary in self._queue if binary not in binaries})
        self._queue = deque(binary for binary in self._queue if binary in binaries)

    def settled(self, binary: Binary | None) -> bool:
        return binary in self._results

    def failure(self, binary: Binary | None) -> Failure | None:
        return self._results.get(binary)

    def poll(self) -> None:
        for worker in self.workers:
            if worker.busy and (reply := worker.poll()):
                self._settle(self._running.pop(worker), reply.value)
            if self._queue and not worker.busy:
                self._running[worker] = self._queue.popleft()
                worker.send(f"{__name__}:compile_binary", self._running[worker], self._timeout)

    def finish(self, binary: Binary | None) -> Failure | None:
        """Compile the binary now, and wait for it."""
        self.request(binary)
        while not self.settled(binary):
            wait(self.workers)
            self.poll()
        return self.failure(binary)

    def _settle(self, binary: Binary, failure: Failure | None) -> None:
        if failure and failure.fault == "disk":
            raise StorageError(f"cannot write {binary.path}: {failure.error}")
        if failure and failure.outcome == Outcome.CRASH:
            failure = replace(failure, outcome=Outcome.COMPILE_ERROR)
        self._results[binary] = failure
        self.compiled += 1


def compile_binary(binary: Binary, timeout: float) -> None:
    child.enter("compiling", timeout)
    if not isinstance(binary.kernel, CuteKernel):
        binary.kernel()
        return
    compile_kernel(binary.op, binary.kernel, binary.arch)
