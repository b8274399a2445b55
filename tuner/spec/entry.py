"""Winners and trials without their evidence: what a snapshot holds of them."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from tuner.spec import export
from tuner.spec.keys import read_key
from tuner.spec.records import Key, Outcome, Provenance

FAILURES = (Outcome.WRONG_RESULT.value, Outcome.CRASH.value)
"""The outcomes that dispatch must know of. The others cost no result and no process."""
Family = tuple[str, int, str, str]
"""An operator, its version, an architecture and a bucket's exact fields. Its winners are neighbours."""

LAUNCH_US = 3.9
"""The least that a call on a GPU has been timed at, on an H100 or an H200."""


def with_launch(floor_us: float | None) -> float | None:
    """A stored floor counts only memory and arithmetic, which a small call's launch far exceeds."""
    return None if floor_us is None else max(floor_us, LAUNCH_US)


class Entry(NamedTuple):
    """Bucket and config stay canonical JSON text until they are needed, so that entries load fast."""

    op: str
    version: int
    arch: str
    gpu: str
    exact: str
    ranges: str
    config: str
    source_hash: str
    toolchain: str
    time_us: float
    heuristic_us: float | None
    floor_us: float | None
    measured_at: float = 0.0
    live: str | None = None

    @property
    def key(self) -> Key:
        return read_key(self.op, self.version, self.arch, self.gpu, self.exact, self.ranges)

    @property
    def family(self) -> Family:
        return self.op, self.version, self.arch, self.exact

    @property
    def provenance(self) -> Provenance:
        return Provenance(self.source_hash, self.toolchain)

    @property
    def gain(self) -> float | None:
        """How many times faster than the heuristic's choice it was."""
        return self.heuristic_us / self.time_us if self.heuristic_us and self.time_us else None

    @property
    def floor_with_launch_us(self) -> float | None:
        return with_launch(self.floor_us)

    @property
    def over_floor(self) -> float | None:
        return self.time_us / floor_us if (floor_us := self.floor_with_launch_us) else None

    def to_json(self) -> dict[str, Any]:
        return json.loads(export.item_writer(self._fields)(self))


class TrialEntry(NamedTuple):
    """A trial that failed, or one of the same config that may clear that failure."""

    op: str
    version: int
    arch: str
    gpu: str
    exact: str
    ranges: str
    config: str
    source_hash: str
    toolchain: str
    measured_at: float
    problem: str
    outcome: str

    @property
    def family(self) -> Family:
        return self.op, self.version, self.arch, self.exact

    @property
    def provenance(self) -> Provenance:
        return Provenance(self.source_hash, self.toolchain)

    @property
    def is_wrong(self) -> bool:
        return self.outcome == Outcome.WRONG_RESULT

    def disproves(self, winner: Entry) -> bool:
        """For a winner of its family. A crash may be the machine's doing, so it counts for less."""
        if (self.ranges, self.config, self.source_hash) != (winner.ranges, winner.config, winner.source_hash):
            return False
        alike = (self.gpu, self.toolchain) == (winner.gpu, winner.toolchain)
        return self.is_wrong or (alike and self.measured_at > winner.measured_at)


def failures_by_family(trials: Iterable[TrialEntry]) -> dict[Family, list[TrialEntry]]:
    """The failures that hold: those after which the same code has not passed at the same problem."""
    latest: dict[tuple[object, ...], TrialEntry] = {}
    for trial in sorted(trials, key=lambda trial: trial.measured_at):
        case = trial.family, trial.gpu, trial.config, trial.source_hash, trial.problem
        if trial.outcome in FAILURES:
            latest[case, trial.outcome] = trial
        elif trial.outcome == Outcome.OK:
            for outcome in FAILURES:
                latest.pop((case, outcome), None)
    families: dict[Family, list[TrialEntry]] = {}
    for trial in sorted(latest.values()):
        families.setdefault(trial.family, []).append(trial)
    return families
