"""A process that runs untrusted candidates. It is killed at a deadline, and replaced when it fails."""

import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from multiprocessing import connection
from typing import Any, Self

from tuner.measure import forkserver
from tuner.measure.child import Reply, Stage
from tuner.measure.failures import Failure
from tuner.spec.errors import StorageError, TunerError
from tuner.spec.records import Outcome

SETUP_S = 900.0
"""The deadline of work that is no candidate's, such as starting CUDA or computing a reference."""
_LOG_TAIL_BYTES = 4000


class Worker:
    """Runs one request at a time. A `background` worker only compiles, and yields the CPU to the others."""

    def __init__(self, *, background: bool = False, server: forkserver.ForkServer | None = None) -> None:
        self._background, self._given_server = background, server
        self._resources = ExitStack()
        self._pid = 0
        self._stage: Stage | None = None
        self.requests = 0
        """How many the present process has been sent."""
        self.seconds: dict[str, float] = defaultdict(float)
        """The time spent so far in each stage."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def busy(self) -> bool:
        return self._stage is not None

    @property
    def deadline(self) -> float:
        assert self._stage
        return self._stage.start + self._stage.seconds

    def fileno(self) -> int:
        return self._channel.fileno()

    def send(self, function: str, *args: Any) -> None:
        """Start `module:function` on these arguments."""
        start = time.monotonic()
        if self._pid and self._channel.poll():  # It died while idle.
            self.close()
        if not self._pid:
            self._start()
        self._log.truncate(0)
        self._log.seek(0)
        self._channel.send((function, args))
        self.requests += 1
        self._stage = Stage("starting", SETUP_S, blame=None, start=start)

    def poll(self) -> Reply | None:
        """The reply, if the request is over: one that died or ran out of time holds a `Failure`."""
        assert self._stage
        blame = self._stage.blame
        try:
            while self._channel.poll():
                message = self._channel.recv()
                if isinstance(message, Reply):
                    return self._finish(message)
                self.seconds[self._stage.name] += message.start - self._stage.start
                self._stage, blame = message, message.blame
        except (EOFError, OSError):
            output = self._output()
            return self._fail(Failure.of_exit(self._kill(), output, blame))
        if time.monotonic() < self.deadline:
            return None
        error = f"no answer after {self._stage.seconds:.3g} s of {self._stage.name}\n{self._output()}"
        return self._fail(Failure(Outcome.TIMEOUT, error, blame))

    def call(self, function: str, *args: Any) -> Any:
        """`send`, and wait for the function's result or a `Failure`."""
        self.send(function, *args)
        while not (reply := self.poll()):
            wait([self])
        return reply.value

    def close(self) -> None:
        """End the process, whatever it is doing. The next request starts another."""
        self._stage, self.requests = None, 0
        with self._resources, suppress(TunerError):
            self._kill()

    def _start(self) -> None:
        try:
            self._log = self._resources.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        except OSError as error:
            raise StorageError(
                f"cannot make a temporary file ({error}): free some space, or set TMPDIR"
            ) from None
        self._channel, theirs = connection.Pipe()
        self._resources.enter_context(self._channel)
        self._server = self._given_server or forkserver.server(compiling=self._background)
        with theirs:
            self._pid = self._server.fork(theirs.fileno(), self._log.fileno())
        niceness = 10 if self._background else 0
        self._channel.send((dict(os.environ), sys.path, os.getcwd(), niceness))

    def _finish(self, reply: Reply) -> Reply:
        assert self._stage
        self.seconds[self._stage.name] += reply.end - self._stage.start
        self._stage = None
        if reply.restart:
            self.close()
        return reply

    def _fail(self, failure: Failure) -> Reply:
        return self._finish(Reply(failure, restart=True, end=time.monotonic()))

    def _kill(self) -> int:
        pid, self._pid = self._pid, 0
        return self._server.end(pid) if pid else 0

    def _output(self) -> str:
        start = max(0, os.fstat(self._log.fileno()).st_size - _LOG_TAIL_BYTES)
        return os.pread(self._log.fileno(), _LOG_TAIL_BYTES, start).decode(errors="replace")


def wait(workers: Iterable[Worker], longest: float = 0.25) -> None:
    """Sleep until a busy worker has news or reaches its deadline."""
    if busy := [worker for worker in workers if worker.busy]:
        pause = min(longest, *(worker.deadline - time.monotonic() for worker in busy))
        connection.wait([worker.fileno() for worker in busy], max(pause, 0))
