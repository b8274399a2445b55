"""A service as commands and workers use it: the questions that they would otherwise ask of a database."""

from __future__ import annotations

import json
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from tuner.runtime.client import Client
from tuner.runtime.snapshot import Snapshot, etag
from tuner.spec import settings
from tuner.spec.choice import Miss
from tuner.spec.errors import InputError, StorageError
from tuner.spec.revisions import MAX_LISTED, Revision

if TYPE_CHECKING:
    from tuner.db.documents import Merged
    from tuner.db.workers import CheckIn, Claim

_SHORT_WAIT_S, _LONG_WAIT_S = 6.0, 150.0
_NAME_IT = "give --url http://HOST:PORT, or set TUNER_URL"


class Service:
    """Every failure is a `StorageError`, and one that the service itself reports is a `RefusalError`."""

    def __init__(self, url: str, timeout: float = _LONG_WAIT_S) -> None:
        token = settings.token() or settings.publish_token()
        self._url, self._timeout, self._reader = url, timeout, Client(url, token, timeout)
        self.name = self._reader.name
        self._snapshot = Snapshot()
        self._etag: str | None = None

    @classmethod
    def named(cls, url: str | None = None, db: str | None = None) -> Service | None:
        """The service of `url`, or else of TUNER_URL unless `db` names a database."""
        if url and db:
            raise InputError("--url names a service, and --db a database: choose one")
        if url and not settings.is_service(url):
            raise InputError(f"--url must name a service here: {_NAME_IT}")
        url = url or (None if db else settings.source_url())
        return cls(url) if url and settings.is_service(url) else None

    @classmethod
    def required(cls, url: str | None) -> Service:
        if not (service := cls.named(url)):
            raise InputError(f"name the service: {_NAME_IT}")
        return service

    def hurried(self) -> Service:
        """The same service, for requests that must not hold their caller up."""
        return Service(self._url, _SHORT_WAIT_S)

    def snapshot(self, arch: str | None, gpu: str | None, revision: int | None = None) -> Snapshot:
        """It may hold other models' winners too. One that has not changed is not sent again."""
        query = {"arch": arch, "gpu": gpu, "revision": revision}
        if content := self._reader.get("/v1/snapshot", query, self._etag):
            with self._reading():
                self._snapshot, self._etag = Snapshot.decode(content), etag([content])
        return self._snapshot

    def misses(self, gpu: str | None = None) -> list[Miss]:
        content = self._reader.get("/v1/misses", {"gpu": gpu})
        with self._reading():
            return [Miss.from_json(data) for data in json.loads(content or b"")["misses"]]

    def history(self, limit: int, **only: str | None) -> list[Revision]:
        found: list[Revision] = []
        while (wanted := min(limit - len(found), MAX_LISTED)) > 0:
            query = {**only, "limit": wanted, "before": found[-1].number if found else None}
            content = self._reader.get("/v1/history", query)
            with self._reading():
                page = list(map(Revision.from_json, json.loads(content or b"")["revisions"]))
            found += page
            if len(page) < wanted:
                break
        return found

    def rollback(self, revision: int | None, **only: str | None) -> Revision | None:
        content = self._publish("/v1/rollback", json.dumps({"revision": revision, **only}))
        with self._reading():
            made = json.loads(content)["made"]
            return made and Revision.from_json(made)

    @contextmanager
    def export(self, **only: object) -> Iterator[Path]:
        """A scratch file with an export of the matching keys."""
        with TemporaryDirectory(prefix="tuner-") as folder:
            self._reader.download("/v1/results", only, path := Path(folder, "pulled.json"))
            yield path

    def back_up(self, target: Path) -> None:
        self._publisher().download("/v1/backup", None, target)

    def publish(self, results: str, force: bool) -> Merged:
        from tuner.db.documents import Merged

        content = self._publish("/v1/results", results, {"force": force})
        with self._reading():
            return Merged.model_validate_json(content)

    def check_in(self, report: CheckIn) -> Claim | None:
        from tuner.db.workers import Granted

        content = self._publisher().post("/v1/workers", report.model_dump_json())
        with self._reading():
            return Granted.model_validate_json(content or b"").claim

    def check_publish_token(self) -> str:
        if not (token := settings.publish_token()):
            raise InputError(f"this needs the TUNER_PUBLISH_TOKEN of the service at {self.name}: set it here")
        return token

    def _publisher(self) -> Client:
        return Client(self._url, self.check_publish_token(), self._timeout)

    def _publish(self, path: str, body: str, query: Mapping[str, Any] | None = None) -> bytes:
        query = {**(query or {}), "host": socket.gethostname()}
        return self._publisher().post(path, body, query) or b""

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Whatever goes wrong in decoding a reply here is blamed on the reply."""
        try:
            yield
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            raise StorageError(f"{self.name} did not answer as a tuning service does") from None
