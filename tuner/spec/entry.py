"""A winner without its evidence: what a snapshot holds of it."""

import json
from typing import Any, NamedTuple

from tuner.spec.keys import read_key
from tuner.spec.records import Key, Provenance

FORMAT, FORMAT_VERSION = "cutedsl-tuner", 1
"""Name an export. A snapshot is an export without the evidence, so one reader serves both."""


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

    @property
    def key(self) -> Key:
        return read_key(*self[:6])

    @property
    def provenance(self) -> Provenance:
        return Provenance(self.source_hash, self.toolchain)

    @property
    def gain(self) -> float | None:
        """How many times faster than the heuristic's choice it was."""
        return self.heuristic_us / self.time_us if self.heuristic_us and self.time_us else None

    @property
    def over_floor(self) -> float | None:
        return self.time_us / self.floor_us if self.floor_us else None

    def to_json(self) -> dict[str, Any]:
        data = self._asdict()
        data["bucket"] = json.loads(data.pop("exact")) | json.loads(data.pop("ranges"))
        data["config"] = json.loads(self.config)
        return data
