"""What a lookup answers, and what dispatch notes when a bucket has no winner of its own."""

from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from tuner.spec.config import Config, to_json
from tuner.spec.keys import key_from_json, key_to_json
from tuner.spec.problem import Bucket
from tuner.spec.records import Key

Source = Literal["tuned", "nearest", "heuristic"]
MAX_MISSES = 10_000
"""What a process, a cache folder or a database keeps. Those with the least at stake go first."""
MISS_BATCH = 500
MAX_CALLS = 2**53


class FrozenConfig(dict[str, Any]):
    """A config that many callers share. It is a dict, so that it prints, compares and serialises as one."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a choice's config is read-only: change a copy, made with dict(config)")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenConfig, (dict(self),)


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
    shipped: bool = False
    """Whether that winner came with the package, and so belongs to no revision."""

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

    def to_json(self) -> dict[str, Any]:
        return {
            **key_to_json(self.key),
            "problem": self.problem,
            "calls": self.calls,
            "time_us": self.time_us,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Miss":
        key = key_from_json(data)
        hash(key)  # Refuses a bucket with nested values.
        return cls(key, dict(data["problem"]), int(data["calls"]), float(data["time_us"]))
