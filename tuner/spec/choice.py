"""What a lookup answers, and what dispatch notes when a bucket has no winner of its own."""

from dataclasses import dataclass
from typing import Any, Literal

from tuner.spec.config import Config, to_json
from tuner.spec.problem import Bucket
from tuner.spec.records import Key

Source = Literal["tuned", "nearest", "heuristic"]


@dataclass(frozen=True)
class Choice:
    config: Config
    source: Source
    bucket: Bucket
    """The bucket of the problem that was asked for."""
    time_us: float | None
    """The winner's time where it was tuned; None for the heuristic."""
    revision: int
    """The revision that was consulted: pin it to get this answer again."""
    stale: bool = False
    origin: Key | None = None
    """The key of the winner that answered."""

    def to_json(self) -> dict[str, Any]:
        return {
            "config": to_json(self.config),
            "source": self.source,
            "bucket": self.bucket.to_json(),
            "time_us": self.time_us,
            "revision": self.revision,
            "stale": self.stale,
        }


@dataclass(frozen=True)
class Miss:
    key: Key
    problem: dict[str, Any]
    """A problem of the bucket that was really called."""
    calls: int
    time_us: float
    """An estimate for one call."""

    @property
    def at_stake_us(self) -> float:
        return self.calls * self.time_us
