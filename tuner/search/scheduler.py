"""Keeps the compile pool and the devices of one machine busy with many buckets at once.

It is one thread, and knows no database: jobs go in, and events come out as they happen.
"""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from tuner.measure import forkserver
from tuner.measure.compiler import CompilePool
from tuner.measure.failures import Failure
from tuner.measure.protocol import TASKS, Subject, Timings
from tuner.measure.worker import Worker, wait
from tuner.search.jobs import Event, Job, Measured, Options, Result, Status, Usage
from tuner.search.tuning import BATCH, FinalStep, TrialStep, Tuning, tuning_for
from tuner.spec.device import Device
from tuner.spec.errors import InputError, StorageError
from tuner.spec.keys import distance
from tuner.spec.records import Key, Outcome, Trial

# A bucket has at most this many proposals waiting for their binaries or their trials.
_LONGEST_QUEUE = 16
# A final takes about this many seconds, which each bucket keeps back from its share of a budget.
_FINAL_S = 0.7
# A finished bucket guides the open ones whose sizes are at most this many doublings from its own.
_RELATED_DISTANCE = 4


@dataclass(eq=False)
class _OpenJob:
    job: Job
    tuning: Tuning
    trials_until: float
    prepared: bool = False
    """Whether a worker has been asked for anything of this job, and so has made its inputs."""
    unattributed_failures: int = 0
    """How many failures no one candidate could be blamed for."""


@dataclass(frozen=True)
class _Request:
    """What a worker is doing. Without a step, it only makes the job's inputs."""

    owner: _OpenJob
    subject: Subject
    step: TrialStep | FinalStep | None
    in_new_worker: bool


@dataclass(eq=False)
class Runner:
    """A device, its name in PyTorch, and the worker that measures on it."""

    where: str
    device: Device
    worker: Worker = field(default_factory=Worker)
    request: _Request | None = None


def tune(
    jobs: Sequence[Job], runners: Sequence[Runner], options: Options, pool: CompilePool
) -> Iterator[Event]:
    """Every trial as it ends, a result for every job, and last the time used."""
    return _Scheduler(jobs, runners, options, pool).run()


def compile_ahead(jobs: Sequence[Job], options: Options, pool: CompilePool) -> None:
    """Compile what these jobs begin with, until a measuring worker can start.

    Most of the pool stays idle, or it would slow that start by more than it gains.
    """
    server, queue = forkserver.server(), deque(jobs[: options.most_open])
    while not server.ready and ((busy := sum(worker.busy for worker in pool.workers)) or queue):
        if queue and busy <= len(pool.workers) // 4:
            with suppress(InputError):
                tuning_for(queue.popleft(), options, pool)  # A new tuning requests its first binaries.
        else:
            wait(pool.workers, longest=0.01)
        pool.poll()


class _Scheduler:
    def __init__(self, jobs: Sequence[Job], runners: Sequence[Runner], options: Options, pool: CompilePool):
        self._queue, self._runners, self._options, self._pool = deque(jobs), list(runners), options, pool
        self._open: list[_OpenJob] = []
        self._most_open = max(options.most_open, len(runners))
        self._finished: dict[Key, Sequence[Trial]] = {}
        self._events: list[Event] = []
        self._deadline = time.monotonic() + (options.budget or math.inf)
        self._unusable: dict[Device, str] = {}
        """The models of device that have no runner left, each with the reason."""

    def run(self) -> Iterator[Event]:
        start, runners = time.monotonic(), list(self._runners)
        for runner in runners:
            runner.worker.seconds.clear()
        while self._queue or self._open:
            self._admit()
            self._pool.poll()
            for runner in list(self._runners):
                if runner.request and (reply := runner.worker.poll()):
                    self._receive(runner, reply.value)
            self._enforce_budget()
            # A GPU works while this process stores and samples. On a CPU that would disturb the timing.
            self._dispatch([runner for runner in self._runners if not runner.device.is_cpu])
            yield from self._drain()
            self._dispatch(self._runners)
            more_to_do = self._feed_pool() or bool(self._events)
            yield from self._drain()
            if not more_to_do:
                wait([*self._pool.workers, *(runner.worker for runner in self._runners)])
        usage = sum((Usage(dict(runner.worker.seconds)) for runner in runners), Usage())
        idle = len(runners) * (time.monotonic() - start) - sum(usage.device_seconds.values())
        compiling = sum(worker.seconds["compiling"] for worker in self._pool.workers)
        yield usage + Usage({"waiting": max(idle, 0)}, compiling, self._pool.compiled)

    def _drain(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def _admit(self) -> None:
        """Open one more job if there is room, and close those whose model of device has no runner left."""
        if self._queue and len(self._open) < self._most_open:
            trials_until = self._trials_deadline()
            job = self._queue.popleft()
            try:
                tuning = tuning_for(job, self._options, self._pool)
                self._open.append(_OpenJob(job, tuning, trials_until))
                self._guide(tuning, self._finished)
            except InputError as refusal:
                self._events.append(Result(job.key, job.problem, Status.FAILED, error=str(refusal)))
        for one in list(self._open) if self._unusable else ():
            if error := self._unusable.get(one.job.device):
                self._close(one, one.tuning.fail(error, Status.BUSY))

    def _trials_deadline(self) -> float:
        """When a job that opens now must end its trials, to leave time for the finals and the later jobs."""
        now, unfinished = time.monotonic(), len(self._queue) + len(self._open)
        share_s = max(0, self._deadline - now) * min(1, self._most_open / unfinished)
        finals_s = _FINAL_S * min(unfinished, self._most_open) / max(1, len(self._runners))
        return now + max(share_s / 2, share_s - finals_s)

    def _enforce_budget(self) -> None:
        """Cut short the trials of the jobs that are late. A final always runs to its end."""
        now = time.monotonic()
        for runner in self._runners:
            if runner.request and not isinstance(runner.request.step, FinalStep) and now > self._deadline:
                runner.worker.close()
                runner.request = None
        late = [one.tuning for one in self._open if now > one.trials_until]
        for tuning in late:
            if tuning.log.best_us or now > self._deadline:
                tuning.interrupt()
        if late:
            needed = [[*one.tuning.exploration.queue, *one.tuning.incumbents()] for one in self._open]
            self._pool.keep_only({candidate.binary for candidates in needed for candidate in candidates})

    def _dispatch(self, runners: Sequence[Runner]) -> None:
        for runner in runners:
            taken = [other.request.owner for other in self._runners if other.request]
            free = [one for one in self._open if one.job.device == runner.device and one not in taken]
            if self._options.budget:  # The jobs take turns, or the last ones would get no time.
                free.sort(key=lambda one: len(one.tuning.log.trials))
            if runner.request or any(self._advance(runner, one) for one in free):
                continue
            # Every job waits for the compiler, so this is the time to make inputs.
            if unprepared := next((one for one in free if one in self._open and not one.prepared), None):
                self._send(runner, unprepared, None)

    def _advance(self, runner: Runner, owner: _OpenJob) -> bool:
        """Start the job's next trial or its final, and say whether there was one to start."""
        step = owner.tuning.advance()
        if isinstance(step, Result):
            self._close(owner, step)
        elif isinstance(step, Measured):
            self._events.append(step)
        elif step:
            self._send(runner, owner, step)
        return runner.request is not None

    def _send(self, runner: Runner, owner: _OpenJob, step: TrialStep | FinalStep | None) -> None:
        worker = runner.worker
        subject = Subject(owner.job.op, owner.job.problem, runner.where, self._options.timeout)
        if isinstance(step, TrialStep):
            worker.send(f"{TASKS}:trial", subject, step.candidate.config, owner.tuning.log.best_us)
        elif isinstance(step, FinalStep):
            configs, prove_all = [one.config for one in step.finalists], owner.unattributed_failures > 0
            worker.send(f"{TASKS}:final", subject, configs, step.incumbents, prove_all)
        else:
            worker.send(f"{TASKS}:prepare", subject)
        runner.request = _Request(owner, subject, step, in_new_worker=worker.requests == 1)
        owner.prepared = True

    def _feed_pool(self) -> bool:
        """Propose ahead, so that neither the compiler nor a device waits. True if there may be more to do."""
        tunings = [one.tuning for one in self._open if one.tuning.compiles]
        on_gpus = [one.request.owner.tuning for one in self._runners if one.request and not one.device.is_cpu]
        depth = min(_LONGEST_QUEUE, max(BATCH, 2 * len(self._pool.workers) // max(1, len(tunings))))
        # A queue of one holds only the trial that is running, so its GPU would be idle next.
        short = [tuning for tuning in on_gpus if _queued(tuning) == 1]
        if self._pool.needs_work:
            short += sorted((tuning for tuning in tunings if _queued(tuning) < depth), key=_queued)
        if fed := next((tuning for tuning in short if tuning.searching), None):
            fed.propose(max(1, min(BATCH, depth - _queued(fed))))
        return bool(fed or (self._queue and len(self._open) < self._most_open))

    def _receive(self, runner: Runner, value: object) -> None:
        request, runner.request = runner.request, None
        assert request
        tuning, step = request.owner.tuning, request.step
        if isinstance(value, Failure):
            self._handle_failure(runner, request, value)
        elif isinstance(step, TrialStep) and isinstance(value, float):
            self._events.append(tuning.record(step.candidate, value))
        elif isinstance(step, FinalStep) and isinstance(value, Timings):
            points = request.subject.timed_points[: len(value.samples[0])]  # The rest did not fit in memory.
            self._close(request.owner, *tuning.finish(step, points, value))

    def _handle_failure(self, runner: Runner, request: _Request, failure: Failure) -> None:
        owner, step = request.owner, request.step
        if failure.fault == "disk":
            raise StorageError(f"a worker cannot write to the disk: {failure.error}")
        if failure.fault == "device":
            self._runners.remove(runner)
            if not any(other.device == runner.device for other in self._runners):
                self._unusable[runner.device] = failure.error
        elif failure.outcome == Outcome.OUT_OF_MEMORY and not request.in_new_worker:
            pass  # Earlier work may have held the memory, so the step runs again in the new worker.
        elif failure.blame and step:
            culprit = step.candidate if isinstance(step, TrialStep) else step.finalists[failure.blame.index]
            self._events.append(owner.tuning.record(culprit, failure))
        else:
            owner.unattributed_failures += 1
            if owner.unattributed_failures > 1:
                error = f"{failure.outcome.value} that no one config caused: {failure.error.strip()}"
                self._close(owner, owner.tuning.fail(error))

    def _close(self, owner: _OpenJob, *last_events: Event) -> None:
        self._open.remove(owner)
        self._events += last_events
        self._finished[owner.tuning.key] = owner.tuning.log.trials
        for other in self._open:
            self._guide(other.tuning, [owner.tuning.key])

    def _guide(self, tuning: Tuning, finished: Iterable[Key]) -> None:
        """Hand a tuning the trials of those of these buckets that are close to its own, the nearest first."""
        own = tuning.key
        alike = [key for key in finished if (key.op, key.bucket.exact) == (own.op, own.bucket.exact)]
        away = {key: distance(key.bucket.ranges, own.bucket.ranges) for key in alike}
        close = sorted((key for key in alike if away[key] <= _RELATED_DISTANCE), key=away.__getitem__)
        tuning.exploration.related[:0] = [self._finished[key] for key in close]


def _queued(tuning: Tuning) -> int:
    return len(tuning.exploration.queue)
