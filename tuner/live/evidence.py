"""What a winner that was tuned on live arguments carries beside its config: the JSON of `Winner.live`."""

import json
import os
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from tuner.live.call import Call
from tuner.live.command import RUN_VARIABLE
from tuner.live.warm_up import has_values

_OWN_RUN = os.urandom(8).hex()
_MOST_CONFIGS, _MOST_BLANKS, _MOST_LAUNCH_CHARS = 500, 50, 10_000


@dataclass(frozen=True)
class Evidence:
    verified: bool = False
    remark: str = ""
    """Why it is unverified, or which outputs had no majority."""
    configs: list[str] = field(default_factory=list)
    """Digests of the configs that it was chosen from. It is empty if they were too many to list."""
    run: str = ""
    """An id of the run that tuned it, which the processes under one `tuner run` share."""
    at: float = 0.0
    """When it was tuned, which puts the winners of a run in order."""
    launches: list[Any] = field(default_factory=list)
    """The kernels that the run compiled since its previous winner, this one last."""
    blanks: list[str] = field(default_factory=list)
    """If it was tuned on a warm-up, the `blank_inputs`. A call with values in one of them is tuned afresh."""

    @classmethod
    def now(
        cls, verified: bool, remark: str, configs: set[str], launches: list[Any], blanks: list[str]
    ) -> Self:
        while len(json.dumps(launches)) > _MOST_LAUNCH_CHARS:
            launches = launches[1:]
        listed = sorted(configs) if len(configs) <= _MOST_CONFIGS else []
        run = os.environ.get(RUN_VARIABLE, _OWN_RUN)[:32]
        return cls(
            verified, remark[:500], listed, run, round(time.time(), 3), launches, blanks[:_MOST_BLANKS]
        )

    @classmethod
    def read(cls, stored: str | dict[str, Any] | None) -> Self:
        """Whatever is missing or has another type than here, as from another release, takes its default."""
        data = json.loads(stored) if isinstance(stored, str) else stored or {}
        kept = {name: data[name] for name, one in asdict(cls()).items() if type(data.get(name)) is type(one)}
        kept["blanks"] = list(map(str, kept.get("blanks", ())))
        return cls(**kept)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def covers(self, call: Call) -> bool:
        """Whether this call has nothing new to show: no further config, and no values in place of blanks."""
        return not self.unmet(call.config_digests) and not has_values(call.arguments, self.blanks)

    def unmet(self, digests: Mapping[str, str]) -> list[str]:
        """The keys of those configs that were added since, given each key's digest."""
        met = set(map(str, self.configs))
        return [key for key, digest in digests.items() if digest not in met] if met else []
