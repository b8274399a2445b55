"""Spreads a sweep over a Ray cluster: one actor for each GPU, running the same code as a local sweep."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Self

from tuner.measure.compiler import CompilePool
from tuner.measure.failures import headline
from tuner.search.jobs import Event, Job, Measured, Options, Result, Status
from tuner.search.machine import Machine
from tuner.search.scheduler import tune
from tuner.spec.device import Device
from tuner.spec.errors import InputError, TunerError
from tuner.spec.records import Key

try:
    import ray
    from ray.exceptions import RayError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError:
    raise TunerError("--ray needs Ray: install this package's `ray` extra") from None

# A sweep waits this long for its first actor to start, and then this long for the others.
_START_S, _STRAGGLERS_S = 120, 20
# An actor gets at most this many jobs at a time.
_LARGEST_SHARE = 16
_log = logging.getLogger(__name__)


class _Actor:
    def __init__(self, device: str, compilers: int) -> None:
        self._machine, self._compilers = Machine(device), compilers

    def device(self) -> Device:
        return self._machine.runners[0].device

    def tune(self, jobs: Sequence[Job], options: Options) -> Iterator[Event]:
        with CompilePool(2 * options.timeout, self._compilers) as pool:
            # Ray sends values into its generators, and `yield from` would pass them on.
            for event in tune(jobs, self._machine.runners, options, pool):  # noqa: UP028
                yield event


@dataclass(eq=False)
class _Member:
    """An actor that has started, and the stream of events of the jobs that it is running."""

    actor: Any
    device: Device
    stream: Any = None
    jobs: dict[Key, Job] = field(default_factory=dict)
    """Its unfinished jobs, each with the trials that have arrived, so that another member can resume it."""


class Cluster:
    """The GPUs of a cluster, or its nodes' CPUs where it has none or `device` is `cpu`."""

    def __init__(self, address: str, device: str | None = None) -> None:
        if device not in (None, "cpu", "cuda"):
            raise InputError(f"the device {device!r:.60} is not allowed with --ray: give cpu or cuda")
        with ExitStack() as resources:
            if not ray.is_initialized():
                try:
                    ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
                except (OSError, ValueError, RuntimeError) as error:
                    raise TunerError(f"cannot reach Ray at {address}: {headline(str(error))}") from None
                resources.callback(ray.shutdown)
            actors = list(_start_actors(device))
            for actor in actors:
                resources.callback(ray.kill, actor)
            self._members = _await_actors(actors)
            self._resources = resources.pop_all()
        self.devices = [member.device for member in self._members]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def tune(self, jobs: Sequence[Job], options: Options) -> Iterator[Event]:
        queue, deadline = list(jobs), time.monotonic() + (options.budget or math.inf)
        while True:
            for member in self._members:
                if member.stream is None:
                    self._assign(member, queue, options, deadline)
            streams = {member.stream: member for member in self._members if member.stream is not None}
            if not streams:
                return
            for stream in ray.wait(list(streams), timeout=1, fetch_local=False)[0]:
                yield from self._receive(streams[stream], queue)

    def _assign(self, member: _Member, queue: list[Job], options: Options, deadline: float) -> None:
        """Give out several buckets at once, so that compiling overlaps timing, but fewer towards the end."""
        fitting = [job for job in queue if job.device == member.device]
        peers = sum(other.device == member.device for other in self._members)
        share = fitting[: min(_LARGEST_SHARE, math.ceil(len(fitting) / (2 * peers - 1)))]
        if share:
            member.jobs = {job.key: job for job in share}
            queue[:] = [job for job in queue if job.key not in member.jobs]
            if options.budget:
                left = max(deadline - time.monotonic(), 1e-3)
                options = replace(options, budget=left * min(1, peers * len(share) / len(fitting)))
            member.stream = member.actor.tune.remote(share, options)

    def _receive(self, member: _Member, queue: list[Job]) -> Iterator[Event]:
        try:
            event = ray.get(next(member.stream))
        except StopIteration:
            member.stream = None
            return
        except RayError as error:
            cause = getattr(error, "cause", None) or error
            yield from self._remove(member, queue, f"a node was lost: {headline(str(cause))}")
            return
        if isinstance(event, Measured):
            job = member.jobs[event.key]
            history = replace(job.history, trials=[*job.history.trials, event.trial])
            member.jobs[event.key] = replace(job, history=history)
        elif isinstance(event, Result):
            if event.status == Status.BUSY:
                yield from self._remove(member, queue, str(event.error))
                return
            del member.jobs[event.key]
        yield event

    def _remove(self, member: _Member, queue: list[Job], cause: str) -> Iterator[Result]:
        """Hand a member's jobs back. Those that no other member can run have failed."""
        ray.kill(member.actor)
        self._members.remove(member)
        queue[:0] = member.jobs.values()
        if any(other.device == member.device for other in self._members):
            _log.warning("%s; its buckets go to the other devices", cause)
            return
        stranded = [job for job in queue if job.device == member.device]
        queue[:] = [job for job in queue if job.device != member.device]
        yield from (Result(job.key, job.problem, Status.FAILED, error=cause) for job in stranded)


def _start_actors(device: str | None) -> Iterator[Any]:
    nodes = [node for node in ray.nodes() if node["Alive"]]
    on_gpus = device == "cuda" or (device is None and any(node["Resources"].get("GPU") for node in nodes))
    for node in nodes:
        cores, gpus = (int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU"))
        place = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        actor: Any = ray.remote(_Actor)
        if on_gpus:
            for _ in range(gpus):
                options = actor.options(num_gpus=1, num_cpus=0, scheduling_strategy=place)
                yield options.remote("cuda", compilers=max(1, cores // gpus - 1))
        elif cores:
            yield actor.options(num_cpus=cores, scheduling_strategy=place).remote("cpu", compilers=cores)


def _await_actors(actors: Sequence[Any]) -> list[_Member]:
    """The actors that start. One whose device is taken by other work is left out."""
    asked = {actor.device.remote(): actor for actor in actors}
    members: list[_Member] = []
    cause, deadline = "it has no free device of that kind", time.monotonic() + _START_S
    while asked and (ready := ray.wait(list(asked), timeout=max(0, deadline - time.monotonic()))[0]):
        actor = asked.pop(ready[0])
        try:
            members.append(_Member(actor, ray.get(ready[0])))
            deadline = min(deadline, time.monotonic() + _STRAGGLERS_S)
        except RayError as error:
            cause = str(error).strip().splitlines()[-1]
    if not members:
        raise TunerError(f"no worker started on the Ray cluster: {cause}")
    if len(members) < len(actors):
        _log.warning(
            "%d of the cluster's %d devices are left out: %s", len(actors) - len(members), len(actors), cause
        )
    for actor in asked.values():
        ray.kill(actor)
    return members
