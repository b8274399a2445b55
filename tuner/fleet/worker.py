"""Claims a service's buckets one at a time, tunes each, and pushes the results."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from tuner.db.store import Store
from tuner.fleet import device as devices
from tuner.fleet.backlog import Backlog, Task
from tuner.fleet.lease import ClaimLostError, Lease
from tuner.search import exchange, sweep
from tuner.search.jobs import Backend, Options, Result, Status
from tuner.search.machine import local
from tuner.search.remote import Service
from tuner.search.request import stale_targets
from tuner.spec.errors import RefusalError, StorageError
from tuner.spec.labels import bucket_label, fields_text, time_label
from tuner.spec.operator import Operator
from tuner.spec.provenance import check_unedited
from tuner.spec.records import Key

POLL_S = 2.0
BUSY_S = 5.0
"""The pause before another look at a GPU that is in use."""
_REVISIT_S = 60.0
"""A bucket is left alone for this long after its tuning, as clients that are behind still report it."""
_POLLING_SHARE = 0.05
"""Where listing the backlog is slow, an idle worker pauses longer, to spend this share of its time on it."""


class FleetWorker:
    """Results go through this machine's database, so that neither an outage nor a kill loses a trial."""

    def __init__(
        self,
        service: Service,
        store: Store,
        device: str | None,
        only: Sequence[Operator],
        options: Options,
        say: Callable[[str], None],
    ) -> None:
        service.check_publish_token()
        self._service, self._store, self._options, self._say = service, store, options, say
        self._where, self._device = devices.choose(device)
        self._backlog, self._lease = Backlog(service, self._device, only), Lease(service, self._device)
        self._resources = ExitStack()
        self._backend: Backend | None = None
        self._done_at: dict[Key, float] = {}
        self._announced: set[str] = set()
        self._condition = ""
        self._once = self._admitted = False
        self.tuned = self.failed = 0

    def run(self, once: bool) -> None:
        """Work until interrupted, or with `once` until every bucket that is free has had one attempt."""
        self._once = once
        self._say(f"Working for {self._service.name} on {self._where}, the {self._device.name}.")
        with self._lease, self._resources:
            while True:
                try:
                    pause = self._step()
                except StorageError as error:
                    self._close_backend()
                    with suppress(StorageError):
                        self._lease.rest("idle")
                    self._wait_out(error)
                    continue
                if pause is None:
                    return
                if pause:
                    self._close_backend()  # An idle worker holds none of the GPU's memory.
                    time.sleep(pause)

    def _step(self) -> float | None:
        """Tune one bucket if there is one. Returns the seconds to pause, or None once the pass is over."""
        start = time.monotonic()
        if not self._admitted:
            self._lease.rest("idle")
            self._admitted = True
        tasks = self._open_tasks()
        listing_s = time.monotonic() - start
        if tasks and not self._backend and devices.is_busy(self._where):
            return self._wait_for_device()
        if claim := self._lease.take([task.claim for task in tasks]):
            self._condition = ""
            return self._attempt(next(task for task in tasks if task.key == claim.key))
        self._lease.rest("idle")
        if self._once:
            return None
        self._report_condition("Nothing to tune. Watching for misses and stale winners.")
        return max(POLL_S, min(listing_s / _POLLING_SHARE, 5 * POLL_S))

    def _open_tasks(self) -> list[Task]:
        tasks, passed_over = self._backlog.tasks(), self._backlog.passed_over
        self._lease.note_passed_over(passed_over)
        news = sorted(passed_over.keys() - self._announced)
        self._announced.update(news)
        for reason in dict.fromkeys(passed_over[name] for name in news):
            self._say(
                f"Passed over {', '.join(name for name in news if passed_over[name] == reason)}: {reason}."
            )
        if not self._once:
            recent = time.monotonic() - _REVISIT_S
            self._done_at = {key: moment for key, moment in self._done_at.items() if moment > recent}
        return [task for task in tasks if task.key not in self._done_at]

    def _attempt(self, task: Task) -> float:
        try:
            result = self._tune(task)
        except ClaimLostError:
            self._say(f"{_label(task)}: left unfinished, as its claim has lapsed.")
            self._close_backend()
            self._lease.rest("idle")
            return 0
        except KeyboardInterrupt:
            self._close_backend()
            with suppress(StorageError):  # Whoever takes the bucket next goes on from these trials.
                exchange.push(self._store, self._service.hurried(), [task.key])
            raise
        if result.status == Status.BUSY:
            return self._wait_for_device()
        error = self._deliver(task) or (None if result.winner else result.error or "the budget ran out first")
        self._lease.finish(task.claim, error)
        if self._once or not error:
            self._done_at[task.key] = time.monotonic()
        if error or not (winner := result.winner):
            self.failed += 1
            self._say(f"{_label(task)}: failed: {error}")
        else:
            self.tuned += 1
            figures = f"{time_label(winner.time_us)} with {fields_text(winner.config)}"
            self._say(f"{_label(task)}: {result.status}, {figures}")
        return 0

    def _tune(self, task: Task) -> Result:
        exchange.pull_buckets(self._store, self._service, [task.key])
        options = replace(self._options, leaders_only=True, trials=None) if task.stale else self._options
        targets = [(task.op, task.problem)]
        try:
            if task.stale:  # It is timed again at the problem that it won at.
                targets = stale_targets(self._store, task.op, targets, self._device) or targets
            jobs = sweep.jobs_of(self._store, targets, self._device)
            self._backend = self._backend or self._resources.enter_context(
                local(self._where, options, lambda _: jobs)
            )
            events = self._backend.tune(jobs, options)
            [result], _ = sweep.save_all(self._store, jobs, events, lambda _: self._lease.check())
            return result
        except (ClaimLostError, StorageError):
            raise
        except Exception as error:  # An operator's own code may raise anything.
            self._close_backend()
            for implementation in task.op.implementations:
                check_unedited(implementation)  # If this process is out of date, the bucket is not to blame.
            return Result(task.key, task.problem, Status.FAILED, error=f"{type(error).__name__}: {error}")

    def _deliver(self, task: Task) -> str | None:
        """Push the bucket, however long that takes. Returns why the service would not have it, if so."""
        while True:
            try:
                skipped = exchange.push(self._store, self._service, [task.key]).skipped
                if skipped and task.key in {one.key for one in self._backlog.tasks()}:
                    return f"the service did not take its winner: {skipped[-1].reason}"
                return None
            except StorageError as error:
                if isinstance(error, RefusalError) and error.status in (413, 422):
                    return str(error)
                self._close_backend()
                self._wait_out(error)

    def _wait_out(self, error: StorageError) -> None:
        """Wait out an error. It is raised in a single pass, or if the service refuses the first check-in."""
        if self._once or (isinstance(error, RefusalError) and error.status < 500 and not self._admitted):
            raise error
        self._report_condition(f"Waiting, as {error}.")
        time.sleep(POLL_S)

    def _wait_for_device(self) -> float:
        self._lease.rest("waiting")
        self._report_condition(f"Waiting, as another process is using {self._where}.")
        return BUSY_S

    def _report_condition(self, message: str) -> None:
        if message != self._condition:
            self._say(message)
        self._condition = message

    def _close_backend(self) -> None:
        self._backend = None
        self._resources.close()


def _label(task: Task) -> str:
    return f"{task.key.op} {bucket_label(task.key)}"
