"""The endpoints through which a service is run from other machines: history, transfers and workers."""

import gzip
import shutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, Annotated, Any

from fastapi import FastAPI, Query, Response
from fastapi.responses import StreamingResponse

from tuner.api import schemas
from tuner.api.catalog import Catalog
from tuner.api.packed import accepts_gzip
from tuner.api.routing import JSON, AcceptEncoding, Filter, Host, RevisionNumber, errors, json_reply
from tuner.db import backup, history, transfer, workers
from tuner.db.documents import Results
from tuner.spec.errors import StorageError
from tuner.spec.json_stream import PIECE_BYTES
from tuner.spec.revisions import MAX_LISTED

_spooling = threading.Semaphore(4)
"""Limits how many large replies are being written at once."""


def add_fleet_routes(app: FastAPI, catalog: Catalog) -> None:
    database = catalog.database

    @app.get("/v1/history", response_model=schemas.History, responses=errors(503))
    def list_revisions(
        limit: Annotated[int, Query(ge=1, le=MAX_LISTED)] = 20,
        before: RevisionNumber = None,
        op: Filter = None,
        arch: Filter = None,
        gpu: Filter = None,
    ) -> Response:
        """The latest revisions that changed a matching winner, newest first."""
        found = history.history(database, limit, before, op=op, arch=arch, gpu=gpu)
        return json_reply({"revisions": [revision.to_json() for revision in found]})

    @app.post("/v1/rollback", response_model=schemas.RolledBack, responses=errors(404, 413, 415, 503))
    def roll_back(asked: schemas.Rollback, host: Host) -> Response:
        """Make the winners of a revision stand again. Needs the publish token."""
        made = history.rollback(database, asked.revision, host, op=asked.op, arch=asked.arch, gpu=asked.gpu)
        catalog.catch_up()
        return json_reply({"made": made and made.to_json()})

    @app.get("/v1/results", response_model=Results, responses=errors(503))
    def export(
        trials: bool = True,
        op: Filter = None,
        arch: Filter = None,
        gpu: Filter = None,
        exact: Annotated[
            Filter, Query(description="A bucket's exact fields, as compact sorted JSON.")
        ] = None,
        accept_encoding: AcceptEncoding = "",
    ) -> Response:
        """What `tuner export` writes."""

        def write(out: IO[bytes]) -> None:
            only: dict[str, Any] = {"op": op, "arch": arch, "gpu": gpu, "exact": exact}
            transfer.export(database, lambda text: out.write(text.encode()), trials=trials, **only)

        return _spooled(write, JSON, accept_encoding)

    @app.get("/v1/backup", response_class=StreamingResponse, responses=errors(503))
    def back_up(accept_encoding: AcceptEncoding = "") -> Response:
        """The whole database, as a SQLite file. Needs the publish token."""

        def write(out: IO[bytes]) -> None:
            with TemporaryDirectory(prefix="tuner-") as folder:
                backup.back_up(database, copy := Path(folder, "backup.db"))
                with copy.open("rb") as file:
                    shutil.copyfileobj(file, out)

        return _spooled(write, "application/vnd.sqlite3", accept_encoding)

    @app.post("/v1/workers", responses=errors(413, 415, 503))
    def check_in(report: workers.CheckIn) -> workers.Granted:
        """A worker says what it is doing, and claims a bucket. Needs the publish token."""
        return workers.Granted(claim=workers.check_in(database, report, catalog.up_since))


def _spooled(write: Callable[[IO[bytes]], None], media_type: str, accept_encoding: str) -> Response:
    """A large reply goes through a file, so that a slow client holds neither memory nor a transaction."""
    headers = {"Content-Encoding": "gzip"} if accepts_gzip(accept_encoding) else {}
    try:
        with _spooling:
            spool = TemporaryFile()  # noqa: SIM115 - the reply closes it
            if headers:
                with gzip.GzipFile("", "wb", compresslevel=1, fileobj=spool, mtime=0) as packed:
                    write(packed)  # type: ignore[arg-type]
            else:
                write(spool)
    except OSError as error:
        raise StorageError(f"cannot write a temporary file: {error}") from None

    def pieces() -> Iterator[bytes]:
        with spool:
            spool.seek(0)
            yield from iter(lambda: spool.read(PIECE_BYTES), b"")

    return StreamingResponse(pieces(), 200, headers | {"Content-Length": str(spool.tell())}, media_type)
