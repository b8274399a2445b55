"""What a service lacks on one model of device, as work for the operators that this process can load."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from tuner.db.workers import Claim
from tuner.runtime.staleness import stale_entries
from tuner.search.jobs import key_for
from tuner.search.remote import Service
from tuner.search.workload import named_operator
from tuner.spec import registry
from tuner.spec.device import Device
from tuner.spec.errors import InputError, UnknownOperatorError
from tuner.spec.keys import key_to_json
from tuner.spec.operator import Operator
from tuner.spec.problem import Problem
from tuner.spec.provenance import provenance
from tuner.spec.records import Key


@dataclass(frozen=True)
class Task:
    op: Operator
    key: Key
    problem: Problem
    stale: bool
    """Whether it renews a stale winner, and does not search."""

    @property
    def claim(self) -> Claim:
        return Claim(**key_to_json(self.key), identity=_identity(self.op))


class Backlog:
    """A name from the service only selects among the operators that are built in, installed or `only`."""

    def __init__(self, service: Service, device: Device, only: Sequence[Operator]) -> None:
        self._service, self._device = service, device
        self._only = {op.name: registry.register(op) for op in only}
        self._operators: dict[str, Operator | str] = {}
        """Each operator that was looked for, or the reason that it cannot be tuned here."""
        self.passed_over: dict[str, str] = {}
        """The operators that the last listing left out, each with the reason."""

    def tasks(self) -> list[Task]:
        """The misses, most time at stake first, and then the stale winners, slowest first."""
        device, self.passed_over = self._device, {}
        misses = sorted(self._service.misses(device.name), key=lambda miss: -miss.at_stake_us)
        snapshot = self._service.snapshot(device.arch, device.name)
        own = [entry for entry in snapshot if entry.gpu == device.name and self._operator(entry.op)]
        stale = sorted(stale_entries(own), key=lambda entry: -entry.time_us)
        found = [
            *(self._task(miss.key, miss.problem, stale=False) for miss in misses),
            *(self._task(entry.key, entry.key.bucket.upper, stale=True) for entry in stale),
        ]
        tasks: dict[Key, Task] = {}
        for task in filter(None, found):
            tasks.setdefault(task.key, task)
        return list(tasks.values())

    def _task(self, key: Key, shape: Problem, stale: bool) -> Task | None:
        is_ours = (key.arch, key.gpu) == (self._device.arch, self._device.name)
        if not (is_ours and (op := self._operator(key.op))):
            return None
        with suppress(InputError):
            today = key_for(op, problem := op.problem(shape), self._device)
            if stale or today == key:  # A client that missed another key would not find the winner.
                return Task(op, today, problem, stale)
        self.passed_over[key.op] = "some of its buckets are of another version or release of it"
        return None

    def _operator(self, name: str) -> Operator | None:
        if name not in self._operators:
            self._operators[name] = self._load(name)
        if isinstance(found := self._operators[name], str):
            self.passed_over[name] = found
            return None
        return found

    def _load(self, name: str) -> Operator | str:
        if self._only:
            return self._only.get(name, "--op leaves it out")
        try:
            return named_operator(name)
        except UnknownOperatorError:
            return "it is not installed here: give its declaration with --op, or tune it in its own program"
        except Exception as error:  # One broken package must not stop the tuning of the others.
            return f"it does not load: {error}"


@cache
def _identity(op: Operator) -> str:
    codes = sorted(repr(provenance(one)) for one in op.implementations)
    return hashlib.sha256("".join(codes).encode()).hexdigest()[:16]
