"""Which buckets a sweep takes up: those that are asked for, missed or stale."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

from tuner.db.store import Store
from tuner.search.jobs import key_for
from tuner.search.wanted import stale_at_service, wanted
from tuner.search.workload import Target, default_targets, named_operator, timeable
from tuner.spec import registry
from tuner.spec.device import Device
from tuner.spec.errors import InputError
from tuner.spec.operator import Operator
from tuner.spec.problem import Problem
from tuner.spec.provenance import provenance
from tuner.spec.records import Key, first_problem

_log = logging.getLogger(__name__)
_NOT_INSTALLED = "it is not installed here, so name it with --op package.module:object"


@dataclass(frozen=True)
class Request:
    """The buckets that a sweep is for."""

    operators: Sequence[Operator]
    """With no problems asked for, their default workloads. They also narrow `misses` and `stale`."""
    asked: Sequence[Target]
    misses: bool = False
    stale: bool = False
    of_model: Callable[[Device], Sequence[Target]] = lambda device: ()
    """Further problems that are asked for, which depend on the device."""

    def _asked_on(self, device: Device) -> list[Target]:
        return [*self.asked, *self.of_model(device)]

    @property
    def _narrowed_to(self) -> Sequence[Operator | None]:
        """None stands for every operator."""
        return self.operators if self.operators else (None,)

    def missed(self, store: Store) -> list[tuple[Key, Problem]]:
        return [(miss.key, miss.problem) for miss in wanted(store)] if self.misses else []

    def from_service(self, missed: Sequence[tuple[Key, Problem]], device: Device) -> dict[Key, Target]:
        """The buckets of which the service, if one is named, may know more than the database."""
        if self.stale:
            only = {key_for(*target, device) for target in self._asked_on(device)}
            keys = [key for op in self._narrowed_to for key in stale_at_service(op, device)]
            missed = [(key, key.bucket.upper) for key in keys if key in only or not only]
        found = (_recorded(missed, op, device) for op in self._narrowed_to)
        return {key: target for targets in found for key, target in targets.items()}

    def targets(self, store: Store | None, recorded: dict[Key, Target], device: Device) -> list[Target]:
        """All the problems to tune on this device. `recorded` are those that `from_service` gave."""
        asked = self._asked_on(device)
        if self.stale and store:
            found = (stale_targets(store, op, asked, device) for op in self._narrowed_to)
            return [*chain(*found), *recorded.values()]
        if asked or self.misses:
            return [*asked, *recorded.values()]
        return [target for op in self.operators for target in default_targets(op, device)]


def _recorded(
    records: Iterable[tuple[Key, Problem]], op: Operator | None, device: Device
) -> dict[Key, Target]:
    """The stored problems that are for this device, and for `op` or else any operator known here."""
    targets, passed_over = {}, {}
    for key, problem in records:
        if (key.arch, key.gpu) != (device.arch, device.name) or (op and key.op != op.name):
            continue
        try:
            owner = op or named_operator(key.op)
            if owner.version == key.version:
                targets[key] = owner, owner.problem(problem)
        except InputError as error:
            is_known = op or key.op in registry.names()
            passed_over[key.op] = ascii(str(error)) if is_known else _NOT_INSTALLED
    for name, cause in passed_over.items():
        _log.warning("passed over buckets of %a: %s", name, cause)
    return targets


def stale_targets(store: Store, op: Operator | None, asked: Sequence[Target], device: Device) -> list[Target]:
    """The device's buckets whose winners are all of other code, each at the problem that it won at.

    If any problems are `asked` for, only their buckets count.
    """
    standing = store.winners(op.name if op else None, device.arch, device.name)
    winners = {winner.key: winner for winner in standing}
    measured = {(winner.key, winner.provenance) for winner in standing}
    tuned_at = [
        (key, first_problem(winner.final.points) or key.bucket.upper) for key, winner in winners.items()
    ]
    only = {key_for(*target, device) for target in asked}
    targets = by_bucket(list(_recorded(tuned_at, op, device).values()), device)
    return [
        (owner, problem)
        for key, (owner, problem) in targets.items()
        if not any((key, provenance(one)) in measured for one in owner.implementations)
        and (not only or key in only)
    ]


def by_bucket(targets: Sequence[Target], device: Device) -> dict[Key, Target]:
    """The first problem that falls into each bucket."""
    first: dict[Key, Target] = {}
    for op, problem in targets:
        first.setdefault(key_for(op, problem, device), (op, timeable(op, problem)))
    return first
