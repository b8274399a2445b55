"""The ways in which a measurement goes wrong."""

import errno
import re
import signal
import traceback
from dataclasses import dataclass
from typing import Literal

from tuner.spec.errors import SetupError, StorageError, TunerError
from tuner.spec.problem import Problem
from tuner.spec.records import Outcome

_OUT_OF_MEMORY = re.compile("out.?of.?memory|allocate memory|alloc_failed|bad_alloc", re.IGNORECASE)


class BuildError(TunerError):
    """A config could not be made into a launch, for the reason in `__cause__`."""


class DoesNotFitError(TunerError):
    """A config compiled, and needs more than the device has. Its worker is none the worse for that."""


class WrongResultError(TunerError):
    """A launch's output differs from the reference."""


class StrayWriteError(WrongResultError):
    """A launch changed memory that is not its output, so nothing else in its process can be trusted."""


class DeviceBusyError(TunerError):
    """Another process is loading the GPU, so timings mean nothing."""


@dataclass(frozen=True)
class Blame:
    """The candidate that a worker is running, by its position in the request, and on which problem."""

    index: int
    problem: Problem


@dataclass(frozen=True)
class Failure:
    """What a worker gave in place of a result."""

    outcome: Outcome
    error: str
    """One line that names the cause, and then the details."""
    blame: Blame | None = None
    fault: Literal["code", "device", "disk"] = "code"
    """Only a fault of the code says anything about a config."""

    @classmethod
    def of_exception(cls, error: BaseException, blame: Blame | None) -> "Failure":
        if isinstance(error, DeviceBusyError):
            return cls(Outcome.CRASH, str(error), fault="device")
        if isinstance(error, WrongResultError):
            return cls(Outcome.WRONG_RESULT, str(error), blame)
        outcome = Outcome.CRASH
        if isinstance(error, BuildError) and error.__cause__:
            outcome, error = Outcome.COMPILE_ERROR, error.__cause__
        if isinstance(error, StorageError) or getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT):
            return cls(outcome, str(error), fault="disk")
        if isinstance(error, SetupError):  # A stored failure would outlast the user's remedy.
            return cls(outcome, str(error), blame=None)
        summary = f"{type(error).__name__}: {headline(str(error))}"
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(summary):
            return cls(Outcome.OUT_OF_MEMORY, summary, blame)
        return cls(outcome, f"{summary}\n{''.join(traceback.format_exception(error))}", blame)

    @classmethod
    def of_exit(cls, code: int, output: str, blame: Blame | None) -> "Failure":
        if code == -signal.SIGKILL:  # The signal with which the system reclaims memory.
            return cls(Outcome.OUT_OF_MEMORY, "the system killed the worker", blame)
        how = f"exit status {code}" if code >= 0 else signal.strsignal(-code)
        return cls(Outcome.CRASH, f"the worker died: {how}\n{output}", blame)


def headline(error: str) -> str:
    return error.strip().partition("\n")[0][:300]
