"""What goes into the tuning of a bucket and what comes out, as plain data that can cross machines."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from statistics import mode
from typing import TYPE_CHECKING, Any, Protocol

from tuner.measure.failures import Failure, headline
from tuner.measure.protocol import DEFAULT_TIMEOUT_S
from tuner.spec.config import Config, to_json
from tuner.spec.device import Device
from tuner.spec.errors import InputError
from tuner.spec.keys import key_to_json
from tuner.spec.operator import Operator
from tuner.spec.problem import Problem
from tuner.spec.records import Key, Outcome, Provenance, Trial, Winner

if TYPE_CHECKING:
    from tuner.search.optuna_strategy import GivenSampler

MOST_RELATED = 3
"""How many other buckets' trials a search starts from."""
_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}


@dataclass(frozen=True)
class Options:
    sampler: "str | GivenSampler" = "auto"
    trials: int | None = None
    """The most trials for each bucket, stored ones included. None lets the sampler decide when to stop."""
    budget: float | None = None
    """Seconds for all buckets together."""
    timeout: float = DEFAULT_TIMEOUT_S
    seed: int = 0
    leaders_only: bool = False
    """Time only the leading configs of a stale winner's final."""
    most_open: int = 32
    """How many buckets are tuned at once. With fewer, more of them start from a finished neighbour."""

    @property
    def exhaustive(self) -> bool:
        """Whether the sampler goes through a list of configs to its end."""
        return self.sampler == "grid" if isinstance(self.sampler, str) else self.sampler.exhaustive

    @property
    def reopens(self) -> bool:
        """Whether a bucket is searched further although an earlier search ran to its end."""
        return bool(self.trials) or self.exhaustive or not isinstance(self.sampler, str)


@dataclass(frozen=True)
class History:
    """All that the database knows of one bucket on one model of device."""

    trials: Sequence[Trial] = ()
    standing: Winner | None = None
    related: Sequence[Sequence[Trial]] = ()
    """The trials of other buckets and devices, the most alike first."""


@dataclass(frozen=True)
class Job:
    """One bucket of an operator to tune on one model of device, at this problem."""

    op: Operator
    problem: Problem
    device: Device
    history: History = History()

    @property
    def key(self) -> Key:
        return key_for(self.op, self.problem, self.device)


class Status(StrEnum):
    TUNED = "tuned"
    """A new config stands."""
    CONFIRMED = "confirmed"
    """The standing winner held its place in a new final."""
    UNCHANGED = "unchanged"
    """There was nothing to measure."""
    OUT_OF_TIME = "out of time"
    BUSY = "device busy"
    FAILED = "failed"
    PLANNED = "planned"
    """A dry run has listed it."""


@dataclass(frozen=True)
class Result:
    """How a bucket's tuning ended."""

    key: Key
    problem: Problem
    status: Status
    winner: Winner | None = None
    trials: int = 0
    """How many trials this sweep ran."""
    failures: int = 0
    error: str | None = None
    """Why there is no winner."""
    cause: str | None = None
    """The commonest cause among the failures."""
    disproved: bool = False
    """Whether the winner that stood before has failed, with no config to replace it."""

    def to_json(self) -> dict[str, Any]:
        winner = self.winner
        return {
            **key_to_json(self.key),
            "problem": dict(self.problem),
            "status": self.status.value,
            **{
                name: getattr(winner, name, None)
                for name in ("config", "time_us", "heuristic_us", "floor_us", "revision")
            },
            "trials": self.trials,
            "failures": self.failures,
            "cause": self.cause,
            "error": self.error,
        }


@dataclass(frozen=True)
class Measured:
    key: Key
    trial: Trial


@dataclass(frozen=True)
class Usage:
    """Where the time went."""

    device_seconds: dict[str, float] = field(default_factory=dict)
    """By activity, summed over the devices."""
    compile_seconds: float = 0.0
    """Summed over the compiling processes, which run beside the devices."""
    compiled: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        ours, theirs = self.device_seconds, other.device_seconds
        return Usage(
            {name: ours.get(name, 0) + theirs.get(name, 0) for name in {**ours, **theirs}},
            self.compile_seconds + other.compile_seconds,
            self.compiled + other.compiled,
        )


Event = Measured | Result | Usage
Planner = Callable[[Device], list[Job]]
"""A sweep's jobs for one model of device."""


class Backend(Protocol):
    """Where jobs run."""

    devices: list[Device]
    """One entry for each device, so a model may repeat."""

    def tune(self, jobs: Sequence[Job], options: Options) -> Iterator[Event]:
        """Every trial as it ends, a result for every job, and the time used."""


def key_for(op: Operator, problem: Problem, device: Device) -> Key:
    return Key(op.name, op.version, device.arch, device.name, op.bucket(problem))


def trial_of(config: Config, problem: Problem, provenance: Provenance, outcome: float | Failure) -> Trial:
    """The record of a time, or of a failure at whichever problem of the bucket it struck."""
    if not isinstance(outcome, Failure):
        return Trial(to_json(config), dict(problem), Outcome.OK, provenance, round(outcome, 3))
    where = outcome.blame.problem if outcome.blame else problem
    return Trial(to_json(config), dict(where), outcome.outcome, provenance, error=outcome.error.strip())


def commonest_cause(trials: Sequence[Trial]) -> str:
    """One line on why most of these failed."""
    outcomes = [trial.outcome for trial in trials if trial.outcome != Outcome.OK]
    outcome = mode(outcomes)
    cause = mode(headline(trial.error or "") for trial in trials if trial.outcome == outcome)
    return f"{outcome.value} in {outcomes.count(outcome)} of {len(trials)}: {cause}"


def read_seconds(name: str, given: float | str) -> float:
    """A duration such as 90, `90s`, `1.5m` or `2h`."""
    match = re.fullmatch(r"(?P<count>\d{1,9}(\.\d*)?|\.\d+) *(?P<unit>[a-z]*)", str(given).strip().lower())
    if not match or match["unit"] not in _UNIT_SECONDS or not float(match["count"]):
        raise InputError(f"{name} {given!r:.60} is not a duration: give one above zero, like 90s, 5m or 2h")
    return float(match["count"]) * _UNIT_SECONDS[match["unit"]]
