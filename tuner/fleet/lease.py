"""A worker's standing with the service: its state, and its claim on one bucket at a time."""

import socket
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Self
from uuid import uuid4

from tuner.db import workers
from tuner.db.workers import CheckIn, Claim, Finished, State
from tuner.search.remote import Service
from tuner.spec.device import Device
from tuner.spec.errors import StorageError, TunerError

_CHECK_INS_PER_LEASE = 5


class ClaimLostError(TunerError):
    """The bucket may be another worker's by now."""


class Lease:
    """A thread checks in for as long as this is open. Closing it gives back whatever it holds."""

    def __init__(self, service: Service, device: Device) -> None:
        self._service, self._lock, self._closed = service.hurried(), threading.Lock(), threading.Event()
        self._report = CheckIn(
            worker=uuid4().hex, host=socket.gethostname(), arch=device.arch, gpu=device.name, state="idle"
        )
        self._held_until = 0.0

    def __enter__(self) -> Self:
        threading.Thread(target=self._keep_alive, name="tuner-lease", daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closed.set()
        with suppress(StorageError):
            self.rest("stopped")

    def take(self, wanted: Sequence[Claim]) -> Claim | None:
        """Claim the first of these that is free."""
        with self._lock:
            for start in range(0, len(wanted), workers.MAX_WANTED):
                try:
                    claim = self._send(wanted=list(wanted[start : start + workers.MAX_WANTED]))
                finally:
                    self._change(wanted=[])
                if claim:
                    self._change(state="tuning", wanted=[claim])
                    return claim
        return None

    def check(self) -> None:
        """Raise if the claim has not been renewed in time."""
        if time.monotonic() > self._held_until:
            raise ClaimLostError

    def finish(self, claim: Claim, error: str | None) -> None:
        """If the service does not answer, the outcome goes with the next check-in."""
        finished = Finished(**dict(claim), error=error and _reason(error))
        with self._lock, suppress(StorageError):
            self._send(state="idle", wanted=[], finished=finished, tuned=self._report.tuned + (error is None))

    def rest(self, state: State) -> None:
        """Hold no claim. One that is given back this way does not count as an attempt."""
        with self._lock:
            if (self._report.state, self._report.wanted) != (state, []) or not self._held_until:
                self._send(state=state, wanted=[])

    def note_passed_over(self, reasons: Mapping[str, str]) -> None:
        listed = sorted(reasons)[: workers.MAX_PASSED_OVER]
        with self._lock:
            self._change(passed_over={name: _reason(reasons[name]) for name in listed})

    def _keep_alive(self) -> None:
        while not self._closed.wait(workers.LEASE_S / _CHECK_INS_PER_LEASE):
            with self._lock, suppress(StorageError):
                if not self._closed.is_set() and not self._send():
                    self._change(wanted=[])

    def _change(self, **changes: Any) -> None:
        self._report = self._report.model_copy(update=changes)

    def _send(self, **changes: Any) -> Claim | None:
        self._change(**changes)
        asked_at = time.monotonic()
        claim = self._service.check_in(self._report)
        self._held_until = asked_at + (workers.LEASE_S if claim else 0)
        self._change(finished=None)
        return claim


def _reason(text: str) -> str:
    return text.encode("ascii", "backslashreplace").decode().replace("\0", " ")[: workers.MAX_REASON_CHARS]
