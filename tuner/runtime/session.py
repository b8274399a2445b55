"""The snapshot that this process runs on: read at first use, and kept until a refresh."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

from tuner.runtime.devices import find_device
from tuner.runtime.notices import warn_once
from tuner.runtime.resolution import resolve
from tuner.runtime.snapshot import Snapshot
from tuner.runtime.sources import Source
from tuner.spec import registry, settings
from tuner.spec.choice import Choice
from tuner.spec.device import Device
from tuner.spec.errors import InputError, StorageError, TunerError
from tuner.spec.operator import Operator
from tuner.spec.problem import Bucket

_REMEMBERED = 1 << 16


class Session:
    """One revision's snapshots, one for each model that is asked about, and the choices made from them."""

    def __init__(self, source: Source | None = None, pin: int | None = None) -> None:
        self._source, self._pin = source, pin
        self.snapshots: dict[tuple[str, str | None], Snapshot] = {}
        self.failure: TunerError | None = None
        """Why the source could not be read. It is not waited for a second time."""
        self.reset_choices()

    def reset_choices(self) -> None:
        """Keep only the snapshots, as a forked child must."""
        self._lock = threading.Lock()
        self.choose = lru_cache(_REMEMBERED)(self._choose)
        self.lookup = lru_cache(_REMEMBERED, typed=True)(self._lookup)

    @cached_property
    def source(self) -> Source:
        return self._source or Source.configured()

    @cached_property
    def pin(self) -> int | None:
        return settings.pinned_revision() if self._pin is None else self._pin

    @property
    def revision(self) -> int | None:
        """None until something is read."""
        return next((snapshot.revision for snapshot in list(self.snapshots.values())), self.pin)

    def snapshot(
        self, arch: str, gpu: str | None, strict: bool = False, op: Operator | None = None
    ) -> Snapshot:
        """`strict` raises where the source cannot be read, and does not fall back. `op` is who asks."""
        if self is _current:
            _timer.resume()
        with self._lock:
            if strict:
                self.snapshots[arch, gpu] = self.source.fetch(arch, gpu, self.revision, patient=True)
            if (arch, gpu) not in self.snapshots:
                self.snapshots[arch, gpu] = self._load(arch, gpu, op)
            return self.snapshots[arch, gpu]

    def _load(self, arch: str, gpu: str | None, op: Operator | None) -> Snapshot:
        revision = self.revision
        if self.failure is None:
            # A pinned rank with no copy would have to fail, so it waits longer.
            patient = self.pin is not None and self.source.copy(arch, gpu, revision) is None
            # With an empty cache, parsing the kernel's code takes as long as a server's query.
            source = replace(self.source, meanwhile=op.implementations[0].source_hash if op else None)
            try:
                return source.fetch(arch, gpu, revision, patient)
            except TunerError as error:
                self.failure = error
        copy = self.source.copy(arch, gpu, self.pin)
        if copy is None and self.pin is not None:
            raise StorageError(f"cannot read the pinned revision {self.pin}: {self.failure}")
        instead = "the heuristic and any shipped winners"
        if copy is not None:
            instead = f"the copy of revision {copy.revision} on disk"
        warn_once("source", f"{self.failure}. Using {instead}.")
        return Snapshot() if copy is None else copy

    def _choose(self, op: Operator, bucket: Bucket, device: Device) -> Choice:
        snapshot = self.snapshot(device.arch, device.name, op=op)
        try:
            return resolve(snapshot, op, bucket, device)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            # If the operator is at fault, this raises again.
            choice = resolve(Snapshot(snapshot.revision, (), snapshot.failed_trials), op, bucket, device)
            warn_once("source", f"a stored winner of {op.name} is corrupt ({error!r:.200}). Passing it over.")
            return choice

    def _lookup(self, op: str | Operator, arch: str | None, gpu: str | None, /, **shape: object) -> Choice:
        if not all(isinstance(name, str | None) for name in (arch, gpu)):
            raise InputError("arch and gpu are text, like arch='sm_90a', gpu='H100'")
        operator = registry.load(op)
        return self.choose(operator, operator.bucket(operator.problem(shape)), find_device(arch, gpu))


class _RefreshTimer:
    """Refreshes in the background. A forked child starts its own thread at its first choice."""

    def __init__(self) -> None:
        self.every: float | None = None
        """None until the program or TUNER_REFRESH has said."""
        self.stop: threading.Event | None = None

    def set(self, every: float | None) -> None:
        if self.stop:
            self.stop.set()
        self.every, self.stop = every, None

    def resume(self) -> None:
        if self.every is None:
            self.every = settings.refresh_seconds()
        if self.every and self.stop is None:
            self.stop = threading.Event()
            threading.Thread(target=self._run, args=(self.stop,), name="tuner-refresh", daemon=True).start()

    def _run(self, stop: threading.Event) -> None:
        while not stop.wait(self.every) and stop is self.stop:
            try:
                _refresh(patient=True)
            except Exception as error:
                warn_once("refresh", f"cannot refresh the winners: {error}")


_current = Session()
_timer = _RefreshTimer()
_refreshing = threading.Lock()
on_change: list[Callable[[], None]] = []
"""Called after the session is replaced by one with other winners."""


def current() -> Session:
    return _current


def lookup(op: str | Operator, *, arch: str | None = None, gpu: str | None = None, **shape: Any) -> Choice:
    """The config that a call of this shape runs on the device named, else the first GPU, else the CPU."""
    try:
        return _current.lookup(op, arch, gpu, **shape)
    except TypeError:  # An unhashable value: the checks name it.
        return _current._lookup(op, arch, gpu, **shape)


def refresh(every: float | None = None) -> int:
    """Read the settings and the winners again, and return the revision now in use.

    Calls in other threads keep their old kernels until the new ones are ready. If the source cannot be read,
    the old winners stay. `every` repeats this in the background, that many seconds apart, in place of
    TUNER_REFRESH; 0 stops that.
    """
    if every is not None and not (isinstance(every, int | float) and 0 <= every <= threading.TIMEOUT_MAX):
        raise InputError(f"every={every!r:.40} is not allowed: give seconds, or 0 to stop refreshing")
    revision = _refresh(patient=False)
    if every is not None:
        _timer.set(every)
    _timer.resume()
    return revision


def reset() -> None:
    """Forget everything that was read, as in a new process."""
    global _current
    _timer.set(None)
    with _refreshing:
        _current = Session()


def _refresh(patient: bool) -> int:
    global _current
    with _refreshing:
        old, new = _current, Session()
        if not old.snapshots:
            device = find_device()
            new.snapshot(device.arch, device.name)
        elif new.pin not in (None, old.revision):
            for scope in list(old.snapshots):
                new.snapshot(*scope)
        else:
            try:
                for scope, have in list(old.snapshots.items()):
                    new.snapshots[scope] = new.source.fetch(*scope, new.revision, patient, have)
            except TunerError as error:
                warn_once("source", f"{error}. Keeping revision {old.revision}.")
                return old.revision or 0
            same_settings = (new.source, new.pin) == (old.source, old.pin)
            if same_settings and new.snapshots == old.snapshots and not old.failure:
                return old.revision or 0
        _current = new
        for listener in on_change:
            listener()
        return new.revision or 0


def _after_fork() -> None:
    global _refreshing
    _refreshing, _timer.stop = threading.Lock(), None
    _current.reset_choices()


os.register_at_fork(after_in_child=_after_fork)
