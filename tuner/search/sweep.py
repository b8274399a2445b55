"""A sweep from end to end: choose the buckets, tune them, and store each result as it arrives."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any

from tuner.db.store import Store
from tuner.search.jobs import Backend, Event, Job, Options, Planner, Result, Status, Usage, key_for
from tuner.search.persistence import load_history, save
from tuner.search.request import Request, by_bucket
from tuner.search.wanted import pull, settle, unshared
from tuner.search.workload import Target
from tuner.spec.device import Device
from tuner.spec.provenance import check_unedited, source_hashes
from tuner.spec.records import Key

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """What a sweep is about to do."""

    devices: Sequence[Device]
    buckets: int


@dataclass(frozen=True)
class Report:
    devices: Sequence[Device]
    results: Sequence[Result]
    seconds: float
    startup_seconds: float
    usage: Usage

    @property
    def ok(self) -> bool:
        """Whether every bucket has a winner, or was only listed."""
        return all(result.winner or result.status is Status.PLANNED for result in self.results)

    def to_json(self) -> dict[str, Any]:
        return {
            "devices": [{"arch": device.arch, "gpu": device.name} for device in self.devices],
            "results": [result.to_json() for result in self.results],
            "seconds": self.seconds,
            "startup_seconds": self.startup_seconds,
            **asdict(self.usage),
        }


def dry_run(request: Request, device: Device, db: str | None, start: float) -> Report:
    """The buckets that `run` would take up. It measures nothing and writes nothing."""
    with ExitStack() as stack:
        store = stack.enter_context(Store(db, "read")) if request.misses or request.stale else None
        recorded = request.from_service(request.missed(store), device) if store else {}
        problems = by_bucket(request.targets(store, recorded, device), device)
    results = [Result(key, problem, Status.PLANNED) for key, (_, problem) in problems.items()]
    seconds = time.monotonic() - start
    return Report([device], results, seconds, seconds, Usage())


def run(
    request: Request,
    options: Options,
    open_backend: Callable[[Planner], AbstractContextManager[Backend]],
    db: str | None,
    progress: Callable[[Plan | Event], None],
    start: float,
) -> Report:
    """Tune the buckets that are asked for, missed or stale. The report counts its time from `start`."""
    with ExitStack() as stack:
        store = stack.enter_context(Store(db))
        missed = request.missed(store)
        # This maps each pulled key to today's, as an earlier release may have drawn its buckets otherwise.
        pulled: dict[Key, Key] = {}

        @cache
        def jobs_for(device: Device) -> list[Job]:
            pull(store, recorded := request.from_service(missed, device))
            pulled.update({key: key_for(*target, device) for key, target in recorded.items()})
            # Once pulled, stale winners are found in the database, with the problems that they won at.
            return jobs_of(store, request.targets(store, {} if request.stale else recorded, device), device)

        backend = stack.enter_context(open_backend(jobs_for))
        devices = backend.devices
        jobs = [job for device in dict.fromkeys(devices) for job in jobs_for(device)]
        if elsewhere := {key.gpu for key, _ in missed} - {device.name for device in devices}:
            _log.warning("there are also misses for %a: sweep there too", sorted(elsewhere))
        startup_seconds = time.monotonic() - start
        progress(Plan(devices, len(jobs)))
        results, usage = save_all(store, jobs, backend.tune(jobs, options), progress)
        if request.misses or request.stale:
            tuned = {result.key for result in results if result.winner}
            tuned |= {stored for stored, key in pulled.items() if key in tuned}
            message = settle(store, tuned, [*pulled, *(result.key for result in results)])
        else:
            message = unshared(store) if results else None
        if message:
            _log.warning("%s", message)
    return Report(devices, results, time.monotonic() - start, startup_seconds, usage)


def jobs_of(store: Store, targets: Sequence[Target], device: Device) -> list[Job]:
    return [
        Job(op, problem, device, load_history(store, key, source_hashes(op)))
        for key, (op, problem) in by_bucket(targets, device).items()
    ]


def save_all(
    store: Store, jobs: Sequence[Job], events: Iterable[Event], progress: Callable[[Event], None]
) -> tuple[list[Result], Usage]:
    """Store each event as it arrives. Returns a result for each job, in order, and the time used."""
    standing = {job.key: job.history.standing for job in jobs}
    operators = {job.key: job.op for job in jobs}
    results, usage = {}, Usage()
    for event in events:
        if isinstance(event, Usage):
            usage += event
        else:
            for implementation in operators[event.key].implementations:
                check_unedited(implementation)
            event = save(store, event, standing[event.key])
            if isinstance(event, Result):
                results[event.key] = event
        progress(event)
    return [results[key] for key in standing], usage
