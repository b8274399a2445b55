"""What a winner that was tuned on live arguments carries beside its config: the JSON of `Winner.live`."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self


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
    def read(cls, stored: str | dict[str, Any] | None) -> Self:
        """Whatever is missing or has another type than here, as from another release, takes its default."""
        data = json.loads(stored) if isinstance(stored, str) else stored or {}
        kept = {name: data[name] for name, one in vars(cls()).items() if type(data.get(name)) is type(one)}
        for name in ("configs", "blanks"):
            kept[name] = list(map(str, kept.get(name, ())))
        return cls(**kept)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def unmet(self, digests: Mapping[str, str]) -> list[str]:
        """The keys of those configs that were added since, given each key's digest."""
        met = set(self.configs)
        return [key for key, digest in digests.items() if digest not in met] if met else []
