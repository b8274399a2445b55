"""Loads a snapshot from a service, an exported file or the database, with a copy on disk behind it."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote, urlsplit

from tuner.runtime.files import export_pieces, replacing
from tuner.runtime.snapshot import Snapshot, etag
from tuner.spec import settings
from tuner.spec.errors import InputError, StorageError, TunerError

T = TypeVar("T")
SERVICE_WAIT_S = 0.9
LONG_WAIT_S = 10.0
"""For a database or a file, for a refresh in the background, and for a pinned revision that has no copy."""


@dataclass(frozen=True)
class Source:
    """Where winners are read. `url` is a service or an exported file; without it, the database."""

    url: str | None = field(repr=False)
    database: str = field(repr=False)
    cache: Path
    meanwhile: Callable[[], object] | None = field(default=None, compare=False, repr=False)
    """Work to do while a database server is answering."""

    @classmethod
    def configured(cls, url: str | None = None, database: str | None = None) -> Source:
        """What the arguments name, or else the environment."""
        url = url or (None if database else settings.source_url())
        return cls(url, database or settings.database_url(), settings.cache_dir())

    @property
    def is_service(self) -> bool:
        return settings.is_service(self.url)

    def fetch(
        self, arch: str, gpu: str | None, revision: int | None, patient: bool, have: Snapshot | None = None
    ) -> Snapshot:
        """Read the source, within a bounded wait. A read that ends later still leaves its copy on disk.

        `have` is an earlier result, which is returned at little cost if it is still current.
        """
        if self.is_service:
            import_module("tuner.runtime.client")  # A slow import is not the service's fault.
        wait = SERVICE_WAIT_S if self.is_service and not patient else LONG_WAIT_S
        try:
            return _in_background(lambda: self._fetch(arch, gpu, revision, have)).result(wait)
        except TimeoutError:
            what = "service" if self.is_service else "file" if self.url else "database"
            raise StorageError(f"the tuning {what} gave no answer within {wait:g} s") from None

    def copy(self, arch: str, gpu: str | None, revision: int | None) -> Snapshot | None:
        """The last snapshot that was fetched, or the one of this revision."""
        for path in dict.fromkeys(self._copy_path(arch, gpu, one) for one in (revision, None)):
            with suppress(OSError, InputError):
                snapshot = Snapshot.decode(path.read_bytes())
                if revision in (None, snapshot.revision):
                    return snapshot
        return None

    def _fetch(self, arch: str, gpu: str | None, revision: int | None, have: Snapshot | None) -> Snapshot:
        path, kept = self._copy_path(arch, gpu, revision), b""
        with suppress(OSError):
            kept = path.read_bytes()
        content = b""
        if self.is_service:
            snapshot, content = self._ask_service(arch, gpu, revision, kept, have)
        elif self.url:
            snapshot = self._read_file(arch, gpu, have)
        else:
            snapshot = self._read_database(arch, gpu, revision, have)
        if revision not in (None, snapshot.revision):
            raise StorageError(f"TUNER_URL holds revision {snapshot.revision}, not {revision}")
        if snapshot is have or not (kept or snapshot.revision or snapshot.failures):
            return snapshot
        if (content := content or b"".join(snapshot.encode())) != kept:
            with suppress(OSError):  # The copy is only a spare.
                path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(path) as scratch:
                    scratch.write_bytes(content)
        return snapshot

    def _ask_service(
        self, arch: str, gpu: str | None, revision: int | None, kept: bytes, have: Snapshot | None
    ) -> tuple[Snapshot, bytes]:
        from tuner.runtime.client import Client

        client = Client(str(self.url), settings.token() or settings.publish_token(), LONG_WAIT_S)
        query = {"arch": arch, "gpu": gpu or None, "revision": revision}
        content = client.get("/v1/snapshot", query, etag([kept]) if kept else None) or kept
        try:
            return _tagged(etag([content]), have, lambda: Snapshot.decode(content)), content
        except InputError as error:
            raise StorageError(f"cannot use the answer of the service at {client.name}: {error}") from None

    def _read_file(self, arch: str, gpu: str | None, have: Snapshot | None) -> Snapshot:
        given = str(self.url)
        if given.startswith("file:"):
            given = unquote(urlsplit(given).path)
        elif "://" in given or settings.is_connection_string(given):
            raise InputError("TUNER_URL must be http://HOST:PORT or an exported file: a database is TUNER_DB")
        try:
            pieces = partial(export_pieces, Path(given).expanduser())
            return _tagged(etag(pieces()), have, lambda: Snapshot.decode(pieces()).for_device(arch, gpu))
        except InputError as error:
            raise StorageError(f"cannot use the file {given}: {error}") from None

    def _read_database(
        self, arch: str, gpu: str | None, revision: int | None, have: Snapshot | None
    ) -> Snapshot:
        """Plain SQL serves where it can, which spares a dispatching process the import of SQLAlchemy."""
        is_path = ":/" not in self.database and not settings.is_connection_string(self.database)
        if is_path and not revision and not Path(self.database).expanduser().exists():
            return _tagged("absent", have, Snapshot)  # Nothing is tuned yet.
        from tuner.db.serving import read_directly

        known = getattr(have, "tag", None)
        if gpu and (found := read_directly(self.database, arch, gpu, revision, known, self.meanwhile)):
            mark, entries, failures = found
            return _tagged(mark, have, partial(Snapshot, mark[0], entries, failures))
        from tuner.db.connection import Database
        from tuner.db.entries import failure_entries, mark_of, serving_entries

        with Database(self.database, "read") as database:
            mark = mark_of(database, revision)

            def read() -> Snapshot:
                return Snapshot(
                    *serving_entries(database, arch, gpu, mark[0]), failure_entries(database, arch)
                )

            return _tagged(mark, have, read)

    def _copy_path(self, arch: str, gpu: str | None, revision: int | None) -> Path:
        place = self.url or self.database
        if "://" not in place or place.startswith("sqlite"):
            place = str(Path(place.removeprefix("sqlite:///")).absolute())
        name = hashlib.sha256(ascii((place, arch, gpu)).encode()).hexdigest()[:24]
        return self.cache / "snapshots" / f"{name}-{'latest' if revision is None else revision}.json"


def _tagged(tag: object, have: Snapshot | None, read: Callable[[], Snapshot]) -> Snapshot:
    """`have` if it carries this tag, as the source has then not changed, and else what `read` gives."""
    if have is not None and have.tag == tag:
        return have
    snapshot = read()
    snapshot.tag = tag
    return snapshot


def _in_background(work: Callable[[], T]) -> Future[T]:
    """Run `work` in a thread that the process need not wait for. Any failure becomes a `TunerError`."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except TunerError as error:
            future.set_exception(error)
        except Exception as error:
            future.set_exception(StorageError(f"cannot read the winners: {error!r:.200}"))

    threading.Thread(target=run, name="tuner-fetch", daemon=True).start()
    return future
