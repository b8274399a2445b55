"""The service's memory: every standing winner, kept level with the database."""

import logging
import threading
import time
from collections.abc import Mapping
from functools import cached_property, lru_cache
from urllib.parse import parse_qsl

from tuner.api import overview
from tuner.api.packed import Packed
from tuner.db.connection import Database
from tuner.db.entries import changes_since, failure_entries, serving_entries, standing_entries
from tuner.db.serving import Mark
from tuner.runtime.devices import find_device
from tuner.runtime.resolution import resolve, resolve_stored
from tuner.runtime.snapshot import Snapshot
from tuner.spec import registry
from tuner.spec.choice import Choice
from tuner.spec.device import Device
from tuner.spec.errors import InputError
from tuner.spec.keys import compact
from tuner.spec.operator import Operator
from tuner.spec.problem import Bucket

POLL_S = 0.25
MAX_QUERY_BYTES = 2000
Answer = tuple[str, bytes]
"""A choice's source, and the choice as JSON."""


class View:
    """One revision, with the answers that were already worked out from it."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.answer_query = lru_cache(16384)(self._answer_query)
        self._resolve = lru_cache(16384)(self._resolve_bucket)
        self.packed = lru_cache(32)(self._pack)

    @cached_property
    def groups(self) -> list[overview.Group]:
        return overview.groups(self.snapshot)

    def answer(self, name: str, arch: str | None, gpu: str | None, shape: Mapping[str, object]) -> Answer:
        device = _device(arch, gpu)
        if op := registry.find(name):
            return self._resolve(op, op.bucket(op.problem(shape)), device)
        return _answer(resolve_stored(self.snapshot, name, shape, device))

    def _answer_query(self, query: bytes) -> Answer:
        if len(query) > MAX_QUERY_BYTES:
            raise InputError(f"the query is longer than {MAX_QUERY_BYTES} bytes")
        pairs = parse_qsl(query.decode(errors="replace"), keep_blank_values=True)
        if len(shape := dict(pairs)) < len(pairs):
            raise InputError("the query gives a field twice: keep one")
        if "op" not in shape:
            raise InputError(
                f"the query names no operator: add op= with one of {', '.join(registry.names())}"
            )
        return self.answer(shape.pop("op"), shape.pop("arch", None), shape.pop("gpu", None), shape)

    def _resolve_bucket(self, op: Operator, bucket: Bucket, device: Device) -> Answer:
        return _answer(resolve(self.snapshot, op, bucket, device))

    def _pack(self, arch: str | None, gpu: str | None) -> Packed:
        return Packed(lambda: self.snapshot.for_device(arch, gpu) if arch else self.snapshot)


class Catalog:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.view = View(Snapshot())
        self.reachable = True
        """Whether the last look at the database worked. Lookups go on from memory either way."""
        self.up_since = time.time()
        """When it started, or last found the database down."""
        self._mark: Mark | None = None
        self._lock = threading.Lock()
        self._earlier = lru_cache(32)(self._pack_revision)
        self.catch_up()

    def catch_up(self) -> None:
        with self._lock:
            if changes := changes_since(self.database, self._mark):
                before = self.view.snapshot
                base = Snapshot() if changes.retired is None else before
                after = base.advanced(
                    changes.mark.revision, changes.added, changes.retired or (), changes.trials
                )
                if outdated := (base is not before or after.failures != before.failures):
                    self._earlier.cache_clear()
                if outdated or after.revision != before.revision:  # Most trials change no answer.
                    self.view = View(after)
                self._mark = changes.mark

    def follow(self, stop: threading.Event) -> None:
        while not stop.wait(POLL_S):
            try:
                self.catch_up()
                self.reachable = True
            except Exception as error:
                if self.reachable:
                    logging.getLogger("tuner").warning("%s. Answering from memory.", error)
                self.reachable, self.up_since = False, time.time()

    def packed(self, arch: str | None, gpu: str | None, revision: int | None) -> Packed:
        view = self.view
        if revision in (None, view.snapshot.revision):
            return view.packed(arch, gpu)
        return self._earlier(arch, gpu, revision)

    def _pack_revision(self, arch: str | None, gpu: str | None, revision: int) -> Packed:
        def read() -> Snapshot:
            if arch is None:
                return Snapshot(*standing_entries(self.database, revision), failure_entries(self.database))
            entries = serving_entries(self.database, arch, gpu, revision)
            return Snapshot(*entries, failure_entries(self.database, arch))

        return Packed(read)


@lru_cache(1024)
def _device(arch: str | None, gpu: str | None) -> Device:
    return find_device(arch, gpu, may_load_torch=False)


def _answer(choice: Choice) -> Answer:
    return choice.source, compact(choice.to_json()).encode()
