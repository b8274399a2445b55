"""One call of a kernel that has configs, as the live tuner sees it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from tuner.live.naming import storable
from tuner.measure.compiler import Binary
from tuner.runtime.devices import describe
from tuner.spec.config import Config, config_key, to_json
from tuner.spec.device import Device
from tuner.spec.entry import Entry
from tuner.spec.labels import value_text
from tuner.spec.operator import Operator
from tuner.spec.outline import digest
from tuner.spec.problem import Bucket, Value
from tuner.spec.provenance import provenance
from tuner.spec.records import Key

_LONGEST_VALUE, _LONGEST_BUCKET = 200, 1000
_SHORT_DTYPES = (("torch.", ""), ("bfloat", "bf"), ("float", "fp"))


class LiveOperator(Operator):
    """As much of an operator as choosing among stored winners takes. Its inputs come only from real calls."""

    fields = ()

    def __init__(self, name: str, code: str, compilers: tuple[str, ...], configs: Iterable[Config]) -> None:
        self.name, self.compilers, self._code = name, compilers, code
        self.by_key = {config_key(config): config for config in configs}

    def source_hash(self) -> str:
        return self._code

    def configs(self, bucket: Bucket, device: Device) -> list[Config]:
        return list(self.by_key.values())

    def _needs_a_call(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{self.name} is tuned only on the arguments of a real call")

    case = reference = bind = _needs_a_call


@dataclass(frozen=True)
class LiveChoice:
    keys: list[str]
    """The keys of the configs to run, of which the first that fits counts. A winner comes alone."""
    time_us: float = 0.0
    """The winner's time, where it was tuned."""
    stored: bool = False
    """Whether it is a winner from before this call, which has therefore never run on these arguments."""
    lasting: bool = True
    """Whether later calls may keep it. It is false if this call could not be tuned but a later one can."""
    blanks: Sequence[str] = ()
    """If the winner was tuned on a warm-up, the inputs that later calls must `Watch`."""


class Call(ABC):
    """`arguments` holds, by name, everything that a run may write to."""

    restores_itself = False
    """Whether it may run many times without copies of its arguments, because its own autotuner would."""
    scratch: Sequence[str] = ()
    """The arguments that some configs may use as scratch space, and others leave alone."""
    precisions: Sequence[torch.dtype] = ()
    """The types that it rounds to inside, beyond those of its arguments."""

    def __init__(
        self,
        op: LiveOperator,
        arguments: Mapping[str, Any],
        tuning_key: Mapping[str, Any],
        dtypes: Iterable[object],
        where: torch.device,
    ) -> None:
        self.op, self.arguments, self.where = op, arguments, where
        self.device = describe(where)
        self.key = Key(op.name, op.version, self.device.arch, self.device.name, _bucket(tuning_key, dtypes))

    @abstractmethod
    def run(self, config: Config, inspect: Callable[[Any], None] | None = None) -> None:
        """Run a trial. `inspect` is called with what the kernel returned, while its results are in place."""

    def rehearse(self, run: Callable[[], object]) -> None:
        """Learn what a trial changes beside memory. `run` runs one, from the saved state of the memory."""
        return None

    @property
    def forgets_builds(self) -> bool:
        """Whether a checked run drops what earlier runs have built, so that their configs must run again."""
        return False

    def prepare(self) -> None:
        """Do what must come before each run, and is no part of its time."""
        return None

    def finish(self) -> None:
        """Undo whatever the trials have changed beside the arguments."""
        return None

    def go_without_copies(self) -> None:
        """From now on, nothing but the call itself undoes what a run writes."""
        return None

    def binary(self, config: Config) -> Binary | None:
        """What the pool can compile for this config, unless it is compiled already."""
        return None

    def launches(self, winner: Config) -> list[Any]:
        """JSON data that is stored with the winner, from which another machine can compile ahead."""
        return []

    def served(self, entry: Entry, others: Iterable[Entry]) -> None:
        """Hear which stored winner answers this call, and which others came with it."""
        return None

    @property
    def kernel_digest(self) -> str:
        return _digest(repr((self.op.name, provenance(self.op), self.device.name)))

    @cached_property
    def config_digests(self) -> dict[str, str]:
        """A few characters for each config's key, by which a winner remembers the configs that it has met."""
        return {key: _digest(key)[:6] for key in self.op.by_key}


def _bucket(tuning_key: Mapping[str, Any], dtypes: Iterable[object]) -> Bucket:
    """A size is a range of one value, so that keys which differ only in their sizes are neighbours."""
    types = "/".join(map(str, dtypes))
    for long, short in _SHORT_DTYPES:
        types = types.replace(long, short)
    fields = {name: _field(value) for name, value in tuning_key.items()}
    bucket = Bucket.from_json(fields | {"_dtypes" if "dtypes" in fields else "dtypes": _field(types)})
    return bucket if len(bucket.key) <= _LONGEST_BUCKET else Bucket((("key", _digest(bucket.key)),), ())


def _field(given: Any) -> Value | list[int]:
    value = to_json({"value": storable(given)})["value"]
    if isinstance(value, bool):
        return value
    if isinstance(value, int) and abs(value) < 2**63:
        return [value, value] if value >= 0 else value
    text = value_text(value).replace(",", ";")  # A comma would end the field where a shape is typed.
    return text if len(text) <= _LONGEST_VALUE else _digest(text)


def _digest(text: str) -> str:
    return digest(text.encode(errors="replace"))
