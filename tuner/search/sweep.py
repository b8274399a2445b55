"""A sweep from end to end: choose the buckets, tune them, and store each result as it arrives."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from typing import Any

from tuner.db.store import Store
from tuner.measure.protocol import DEFAULT_TIMEOUT_S
from tuner.search.jobs import Event, Job, Measured, Options, Result, Status, Usage, key_for, read_seconds
from tuner.search.machine import Machine
from tuner.search.sampler import SAMPLERS
from tuner.search.wanted import settle, wanted
from tuner.search.workload import (
    Shape,
    Target,
    asked_targets,
    default_targets,
    load_operator,
    model_targets,
    named_operator,
    timeable,
)
from tuner.spec import registry
from tuner.spec.device import Device
from tuner.spec.errors import InputError
from tuner.spec.operator import Operator
from tuner.spec.problem import Problem
from tuner.spec.provenance import provenance
from tuner.spec.records import Key

_RELATED = 3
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
        """Whether every bucket has a winner."""
        return all(result.winner for result in self.results)

    def to_json(self) -> dict[str, Any]:
        return {
            "devices": [{"arch": device.arch, "gpu": device.name} for device in self.devices],
            "results": [result.to_json() for result in self.results],
            "seconds": self.seconds,
            "startup_seconds": self.startup_seconds,
            **asdict(self.usage),
        }


def sweep(
    op: str | Operator | None = None,
    shapes: Shape | Iterable[Shape] = (),
    *,
    workload: str | os.PathLike[str] | None = None,
    model: str | os.PathLike[str] | None = None,
    tp: int | None = None,
    ep: int | None = None,
    train: bool = False,
    max_tokens: int | None = None,
    misses: bool = False,
    stale: bool = False,
    trials: int | None = None,
    budget: float | str | None = None,
    sampler: str = "auto",
    timeout: float | str = DEFAULT_TIMEOUT_S,
    seed: int = 0,
    device: str | None = None,
    ray: str | None = None,
    db: str | None = None,
    progress: Callable[[Plan | Event], None] = lambda event: None,
) -> Report:
    """Tune an operator and store the winners: what `tuner sweep` does, with the same options.

    A shape is a mapping or text like `rows=4096,k=2048`. A bucket that ends without a winner raises nothing:
    its result holds the cause, and the report is not `ok`.
    """
    start = time.monotonic()
    options = _options(sampler, trials, budget, timeout, seed, stale)
    operator = None if op is None else load_operator(op)
    asked = asked_targets(operator, shapes, workload)
    asked += model_targets(operator, model, tp=tp, ep=ep, train=train, max_tokens=max_tokens)
    if not (operator or asked or misses or stale):
        raise InputError(
            f"give --op, --model, --workload, --misses or --stale. Operators: {', '.join(registry.names())}"
        )
    if misses and stale:
        raise InputError("--misses and --stale choose different buckets: run one after the other")
    with ExitStack() as stack:
        store = stack.enter_context(Store(db))
        missed = [(miss.key, miss.problem) for miss in wanted(store)] if misses else []
        if ray is None:
            backend: Any = stack.enter_context(Machine(device))
        else:
            from tuner.integrations.ray import Cluster

            backend = stack.enter_context(Cluster(ray, device))
        jobs: list[Job] = []
        for kind in dict.fromkeys(backend.devices):
            if stale:
                targets = _stale(store, operator, asked, kind)
            elif operator and not (asked or misses):
                targets = default_targets(operator, kind)
            else:
                targets = [*asked, *_recorded(missed, operator, kind).values()]
            jobs += _jobs(store, targets, kind)
        if elsewhere := {key.gpu for key, _ in missed} - {kind.name for kind in backend.devices}:
            _log.warning("there are also misses for %a: sweep there too", sorted(elsewhere))
        startup_seconds = time.monotonic() - start
        progress(Plan(backend.devices, len(jobs)))
        events = stack.enter_context(closing(backend.tune(jobs, options)))
        results, usage = _keep(store, jobs, events, progress)
        if misses and (message := settle(store, [result.key for result in results if result.winner])):
            _log.warning("%s", message)
    return Report(backend.devices, results, time.monotonic() - start, startup_seconds, usage)


def _options(
    sampler: str, trials: int | None, budget: float | str | None, timeout: float | str, seed: int, stale: bool
) -> Options:
    if sampler not in SAMPLERS:
        raise InputError(f"unknown sampler {sampler!r:.60}: choose from {', '.join(SAMPLERS)}")
    if trials is not None and not (type(trials) is int and trials > 0):
        raise InputError(f"trials={trials!r:.60} is not allowed: give a whole number above zero")
    if not (type(seed) is int and 0 <= seed < 2**32):
        raise InputError(f"seed={seed!r:.60} is not allowed: give a whole number from 0 to {2**32 - 1}")
    if stale and (trials or sampler != "auto"):
        raise InputError(
            "--stale times only the leading configs: leave it out to search with --trials or --sampler"
        )
    seconds = None if budget is None else read_seconds("the budget", budget)
    return Options(sampler, trials, seconds, read_seconds("the timeout", timeout), seed, stale)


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
            passed_over[key.op] = str(error)
    for name, cause in passed_over.items():
        _log.warning("passed over buckets of %r (name your own operator with --op): %a", name, cause)
    return targets


def _stale(store: Store, op: Operator | None, asked: Sequence[Target], device: Device) -> list[Target]:
    winners = {
        winner.key: winner for winner in store.winners(op.name if op else None, device.arch, device.name)
    }
    tuned_at = [
        (key, winner.final.points[0]["problem"] if winner.final.points else key.bucket.upper)
        for key, winner in winners.items()
    ]
    only = {key_for(*target, device) for target in asked}
    return [
        target
        for key, target in _recorded(tuned_at, op, device).items()
        if winners[key].provenance != provenance(target[0]) and (not only or key in only)
    ]


def _jobs(store: Store, targets: Sequence[Target], device: Device) -> list[Job]:
    """One job for each bucket, at the first problem that falls into it."""
    jobs = {}
    for op, problem in targets:
        key = key_for(op, problem, device)
        if key not in jobs:
            related = [store.trials(other) for other in store.neighbours(key)[:_RELATED]]
            jobs[key] = Job(op, timeable(op, problem), device, store.trials(key), store.winner(key), related)
    return list(jobs.values())


def _keep(
    store: Store, jobs: Sequence[Job], events: Iterable[Event], progress: Callable[[Event], None]
) -> tuple[list[Result], Usage]:
    standing = {job.key: job.standing for job in jobs}
    results, usage = {}, Usage()
    for event in events:
        if isinstance(event, Measured):
            event = Measured(event.key, store.add_trials(event.key, [event.trial])[0])
        elif isinstance(event, Usage):
            usage += event
        else:
            if event.winner and event.status != Status.UNCHANGED:
                if promoted := store.promote(event.winner, standing[event.key]):
                    event = replace(event, winner=promoted)
                else:  # Another sweep got there first, with a config that this one did not beat.
                    event = replace(event, winner=store.winner(event.key), status=Status.UNCHANGED)
            elif event.disproved:
                store.withdraw(event.key, standing[event.key])
            results[event.key] = event
        progress(event)
    return [results[key] for key in standing], usage
