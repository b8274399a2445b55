"""The ways in which a measurement goes wrong."""

from dataclasses import dataclass

from tuner.spec.errors import TunerError
from tuner.spec.records import Outcome


class WrongResultError(TunerError):
    """A launch's output differs from the reference."""


class TrespassError(WrongResultError):
    """A launch changed memory that is not its output, so nothing else in its process can be trusted."""


class DeviceBusyError(TunerError):
    """Another process is loading the GPU, so timings mean nothing."""


@dataclass(frozen=True)
class Blame:
    """The candidate that a worker is running, by its position in the request, and on which problem."""

    index: int
    problem: dict[str, object]


@dataclass(frozen=True)
class Failure:
    """What a worker gave in place of a result."""

    outcome: Outcome
    error: str
    blame: Blame | None = None
    busy: bool = False
    """The device was at fault, and not the code."""
