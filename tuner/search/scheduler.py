"""Keeps the compile pool and the devices of one machine busy with many buckets at once.

It is one thread, and knows no database: jobs go in, and events come out as they happen.
"""

import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from tuner.measure import forkserver
from tuner.measure.compiler import CompilePool
from tuner.measure.failures import Failure
from tuner.measure.protocol import TASKS, Subject, Timings
from tuner.measure.worker import Worker, wait
from tuner.search.jobs import Event, Job, Measured, Options, Result, Status, Usage
from tuner.search.tuning import Candidate, Tuning
from tuner.spec.device import Device
from tuner.spec.errors import InputError, StorageError
from tuner.spec.keys import distance
from tuner.spec.records import Outcome

_MOST_OPEN = 32
_BATCH, _WIDEST_BATCH = 4, 16
_FINAL_S = 0.7


@dataclass(eq=False)
class _Entry:
    """An open bucket."""

    tuning: Tuning
    cutoff: float
    prepared: bool = False
    mishaps: int = 0
    """Failures that no candidate could be blamed for."""


@dataclass(frozen=True)
class _Step:
    entry: _Entry
    task: str
    subject: Subject
    candidates: Sequence[Candidate]
    fresh_worker: bool


@dataclass(eq=False)
class Lane:
    """A device and the worker that measures on it."""

    where: str
    device: Device
    worker: Worker = field(default_factory=Worker)
    step: _Step | None = None


def tune(jobs: Sequence[Job], lanes: Sequence[Lane], options: Options, pool: CompilePool) -> Iterator[Event]:
    """Every trial as it ends, a result for every job, and last the time used."""
    return _Scheduler(jobs, lanes, options, pool).run()


def compile_ahead(jobs: Sequence[Job], options: Options, pool: CompilePool) -> None:
    """Compile what these jobs begin with, until a measuring worker can start.

    Most of the pool stays idle, or it would slow that start by more than it gains.
    """
    server, queue = forkserver.server(), deque(jobs[:_MOST_OPEN])
    while not server.ready and ((busy := sum(worker.busy for worker in pool.workers)) or queue):
        if queue and busy <= len(pool.workers) // 4:
            with suppress(InputError):
                Tuning(queue.popleft(), options, pool)
        else:
            wait(pool.workers, longest=0.01)
        pool.poll()


class _Scheduler:
    def __init__(self, jobs: Sequence[Job], lanes: Sequence[Lane], options: Options, pool: CompilePool):
        self._queue, self._lanes, self._options, self._pool = deque(jobs), list(lanes), options, pool
        self._open: list[_Entry] = []
        self._events: list[Event] = []
        self._deadline = time.monotonic() + (options.budget or math.inf)
        self._lost: dict[Device, str] = {}

    def run(self) -> Iterator[Event]:
        start, lanes = time.monotonic(), list(self._lanes)
        for lane in lanes:
            lane.worker.seconds.clear()
        while self._queue or self._open:
            self._admit()
            self._pool.poll()
            for lane in list(self._lanes):
                if lane.step and (reply := lane.worker.poll()):
                    self._conclude(lane, reply.value)
            self._enforce_budget()
            # A GPU works while this process stores and thinks. On a CPU that would disturb the timing.
            self._dispatch([lane for lane in self._lanes if not lane.device.is_cpu])
            yield from self._drain()
            self._dispatch(self._lanes)
            fed, stirred = self._feed_pool(), bool(self._events)
            yield from self._drain()
            if not fed and not stirred:
                wait([*self._pool.workers, *(lane.worker for lane in self._lanes)])
        usage = sum((Usage(dict(lane.worker.seconds)) for lane in lanes), Usage())
        idle = len(lanes) * (time.monotonic() - start) - sum(usage.device_seconds.values())
        compiling = sum(worker.seconds["compiling"] for worker in self._pool.workers)
        yield usage + Usage({"waiting": max(idle, 0)}, compiling, self._pool.compiled)

    def _drain(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def _admit(self) -> None:
        """Open one more bucket, if there is room, and give it its share of the budget."""
        if self._queue and len(self._open) < _MOST_OPEN:
            now, unfinished = time.monotonic(), len(self._queue) + len(self._open)
            span = max(0, self._deadline - now) * min(1, _MOST_OPEN / unfinished)
            finals_s = _FINAL_S * min(unfinished, _MOST_OPEN) / max(1, len(self._lanes))
            job, cutoff = self._queue.popleft(), now + max(span / 2, span - finals_s)
            try:
                self._open.append(_Entry(Tuning(job, self._options, self._pool), cutoff))
            except InputError as refusal:
                self._events.append(Result(job.key, job.problem, Status.FAILED, error=str(refusal)))
        for entry in list(self._open) if self._lost else ():
            if error := self._lost.get(entry.tuning.job.device):
                self._close(entry, entry.tuning.fail(error, Status.BUSY))

    def _enforce_budget(self) -> None:
        now = time.monotonic()
        for lane in self._lanes:
            if lane.step and lane.step.task != "final" and now > self._deadline:
                lane.worker.close()
                lane.step = None
        late = [entry.tuning for entry in self._open if now > entry.cutoff]
        for tuning in late:
            if tuning.best_us or now > self._deadline:
                tuning.cut_short()
        if late:
            tunings = [entry.tuning for entry in self._open]
            self._pool.keep_only({one.binary for t in tunings for one in (*t.waiting, *t.defenders())})

    def _dispatch(self, lanes: Sequence[Lane]) -> None:
        for lane in lanes:
            taken = [other.step.entry for other in self._lanes if other.step]
            entries = [e for e in self._open if e.tuning.job.device == lane.device and e not in taken]
            if self._options.budget:  # Take turns, or the last buckets would get no time.
                entries.sort(key=lambda entry: len(entry.tuning.trials))
            if lane.step or any(self._advance(lane, entry) for entry in entries):
                continue
            # Everything waits for the compiler, so this is the time to make inputs.
            if entry := next((e for e in entries if e in self._open and not e.prepared), None):
                self._send(lane, entry, "prepare", [])

    def _advance(self, lane: Lane, entry: _Entry) -> bool:
        """Start the bucket's next trial or its final, and say whether there was one to start."""
        tuning, pool = entry.tuning, self._pool
        while not tuning.waiting and tuning.searching:
            tuning.propose(_BATCH if tuning.compiles else 1)
        trials = [] if tuning.refreshing else list(tuning.waiting)
        candidates = trials or tuning.finalists()
        if not candidates:
            self._close(entry, tuning.without_final())
            return False
        for one in candidates:
            pool.request(one.binary)
            if failure := pool.failure(one.binary):
                self._record(tuning, one, failure)
                return False
        ready = [one for one in candidates if pool.settled(one.binary)]
        if trials and ready:
            self._send(lane, entry, "trial", ready[:1], ready[0].config, tuning.best_us)
        elif not trials and ready == candidates:
            defenders = [candidates.index(one) for one in tuning.defenders()]
            self._send(
                lane, entry, "final", ready, [one.config for one in ready], defenders, entry.mishaps > 0
            )
        return lane.step is not None

    def _send(
        self, lane: Lane, entry: _Entry, task: str, candidates: Sequence[Candidate], *args: object
    ) -> None:
        job = entry.tuning.job
        subject = Subject(job.op, job.problem, lane.where, self._options.timeout)
        lane.worker.send(f"{TASKS}:{task}", subject, *args)
        lane.step, entry.prepared = _Step(entry, task, subject, candidates, lane.worker.requests == 1), True

    def _feed_pool(self) -> bool:
        """Propose ahead, so that neither the compiler nor a device waits. True if there may be more to do."""
        tunings = [entry.tuning for entry in self._open if entry.tuning.compiles]
        running = [lane.step.entry.tuning for lane in self._lanes if lane.step and not lane.device.is_cpu]
        width = min(_WIDEST_BATCH, max(_BATCH, 2 * len(self._pool.workers) // max(1, len(tunings))))
        short = [t for t in running if len(t.waiting) == 1]
        if self._pool.hungry:
            short += sorted((t for t in tunings if len(t.waiting) < width), key=lambda t: len(t.waiting))
        if tuning := next((t for t in short if t.searching), None):
            tuning.propose(max(1, min(_BATCH, width - len(tuning.waiting))))
        return bool(tuning or (self._queue and len(self._open) < _MOST_OPEN))

    def _conclude(self, lane: Lane, value: object) -> None:
        step, lane.step = lane.step, None
        assert step
        tuning = step.entry.tuning
        if isinstance(value, Failure):
            self._handle_failure(lane, step, value)
        elif isinstance(value, float):
            self._record(tuning, step.candidates[0], value)
        elif isinstance(value, Timings):
            for candidate, time_us in tuning.untimed(step.candidates, value).items():
                self._record(tuning, candidate, time_us)
            self._close(step.entry, tuning.crown(step.candidates, step.subject.timed_points, value))

    def _handle_failure(self, lane: Lane, step: _Step, failure: Failure) -> None:
        entry = step.entry
        if failure.fault == "disk":
            raise StorageError(f"a worker cannot write to the disk: {failure.error}")
        if failure.fault == "device":
            self._lanes.remove(lane)
            if not any(other.device == lane.device for other in self._lanes):
                self._lost[lane.device] = failure.error
        elif failure.outcome == Outcome.OUT_OF_MEMORY and not step.fresh_worker:
            pass  # Earlier work may hold the memory, so the step runs again in the new worker.
        elif failure.blame:
            self._record(entry.tuning, step.candidates[failure.blame.index], failure)
        else:
            entry.mishaps += 1
            if entry.mishaps > 1:
                error = f"{failure.outcome.value} that no one config caused: {failure.error.strip()}"
                self._close(entry, entry.tuning.fail(error))

    def _record(self, tuning: Tuning, candidate: Candidate, outcome: float | Failure) -> None:
        self._events.append(Measured(tuning.key, tuning.record(candidate, outcome)))

    def _close(self, entry: _Entry, result: Result) -> None:
        self._open.remove(entry)
        self._events.append(result)
        done = entry.tuning
        for other in self._open:
            key = other.tuning.key
            alike = (key.op, key.bucket.exact) == (done.key.op, done.key.bucket.exact)
            if alike and distance(key.bucket.ranges, done.key.bucket.ranges) <= 4:
                other.tuning.related.insert(0, done.trials)
