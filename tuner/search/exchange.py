"""Moves results out of a database and into another: through a file, or to and from a service."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tuner.db import backup, rows, transfer
from tuner.db.connection import Database
from tuner.db.documents import KeyedRow, Merged, ResultRows, Results, checked, describe
from tuner.db.merging import merge
from tuner.db.sqlite_file import log_files
from tuner.runtime.files import export_pieces, is_compressed, replacing, writing_export
from tuner.runtime.staleness import provenances_here
from tuner.search.remote import Service
from tuner.spec import export
from tuner.spec.errors import InputError, StorageError
from tuner.spec.keys import exact_text
from tuner.spec.records import Key

_BATCH_BYTES = 4 << 20


def export_file(
    path: Path,
    db: str | None,
    trials: bool = False,
    brief: bool = False,
    keys: Iterable[Key] | None = None,
    **only: str | None,
) -> dict[str, int]:
    """An earlier file is replaced only by a whole new one, so a runtime may be reading it."""
    if trials and brief:
        raise InputError("--brief leaves the evidence out, and --trials adds to it: choose one")
    with Database(db, "read") as database:
        database.check_present()
        _check_target(path, database)
        try:
            with writing_export(path) as write:
                return transfer.export(database, write, trials=trials, brief=brief, wanted=keys, **only)
        except OSError as error:
            raise StorageError(f"cannot write {path}: {error.strerror}") from None


def import_file(path: Path, db: str | None, force: bool) -> Merged:
    """The whole file is checked before the database is opened."""
    try:
        results = _read_results(path)
    except InputError as error:
        raise InputError(f"cannot import {path}: {error}") from None
    with Database(db) as database:
        return merge(database, results, provenances_here, "import", rows.storable(path.name), force)


def fetch(service: Service, **only: str | None) -> ResultRows:
    """A service's standing winners, with its trials."""
    with service.export(**only) as path:
        try:
            return _read_results(path)
        except InputError as error:
            raise StorageError(f"cannot use the answer of the service at {service.name}: {error}") from None


def pull(service: Service, db: str | None, force: bool, **only: str | None) -> Merged:
    results = fetch(service, **only)
    with Database(db) as database:
        return merge(database, results, provenances_here, "pull", f"from {service.name}", force)


def pull_buckets(database: Database, service: Service, keys: Collection[Key]) -> None:
    """Make the service's winners of these buckets stand here, so that they defend them in a final.

    The trials of their neighbours come too, as a search starts from those.
    """
    for op, arch, gpu, exact in {(key.op, key.arch, key.gpu, exact_text(key.bucket)) for key in keys}:
        found = fetch(service, op=op, arch=arch, gpu=gpu, exact=exact)
        results = found._replace(revision=0, winners=[one for one in found.winners if one.key in keys])
        merge(database, results, provenances_here, "pull", f"from {service.name}", force=True)


def push(
    database: Database,
    to: Service | str | None = None,
    keys: Iterable[Key] | None = None,
    force: bool = False,
    **only: str | None,
) -> Merged:
    """Send the standing winners and the trials, in batches that each are one transaction there.

    Sending again changes nothing, so a push that broke off is simply repeated.
    """
    service, total = to if isinstance(to, Service) else Service.required(to), Merged(revision=0)
    with database.reading() as connection:
        selected = transfer.selection(keys, **only)
        items = chain(
            # The failures go first, as they may withdraw a winner that would keep its replacement out.
            transfer.trial_items(connection, selected, "of failed configs"),
            transfer.winner_items(connection, selected),
            transfer.trial_items(connection, selected, "all"),
        )
        for batch in _batches(items):
            merged = service.publish(batch, force)
            total.revision = merged.revision
            total.promoted += merged.promoted
            total.unchanged += merged.unchanged
            total.withdrawn += merged.withdrawn
            total.new_trials += merged.new_trials
            total.skipped += merged.skipped
    return total


def back_up(path: Path, source: Service | Database) -> None:
    """An earlier file is replaced only by a whole new one."""
    _check_target(path, source)
    try:
        with replacing(path.resolve()) as scratch:
            if isinstance(source, Service):
                source.back_up(scratch)
                if not backup.is_backup(scratch):
                    raise StorageError(f"{source.name} did not answer as a tuning service does")
            else:
                backup.back_up(source, scratch)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from None


def _check_target(path: Path, source: Service | Database) -> None:
    own = Path(source.name).resolve()
    if path.resolve() in (own, *log_files(own)):
        raise InputError(f"{path} is the database itself: name another file")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file: name one")


def _read_results(path: Path) -> ResultRows:
    if is_compressed(path):
        # A small file may unpack to a gigabyte, so its size and then its items are checked with nothing kept.
        deque(export_pieces(path), maxlen=0)
        export.read_document(export_pieces(path), lambda name, items: deque(checked(name, items), maxlen=0))
    found: dict[str, list[KeyedRow]] = {"winners": [], "trials": []}

    def set_aside(name: str, items: Iterator[Any]) -> list[Any]:
        """Each item becomes a row at once, and the rest of the document is checked with empty lists."""
        found[name] = [one.keyed_row() for one in checked(name, items)]
        return []

    try:
        rest = Results.model_validate(export.read_document(export_pieces(path), set_aside))
    except ValidationError as error:
        raise InputError(describe(error.errors())) from None
    return ResultRows(rest.revision, found["winners"], found["trials"])


def _batches(items: Iterable[export.Item]) -> Iterator[str]:
    batch: list[export.Item] = []
    size = 0
    for name, text in items:
        batch.append((name, text))
        if (size := size + len(text)) > _BATCH_BYTES:
            yield _document(batch)
            batch, size = [], 0
    yield _document(batch)


def _document(items: list[export.Item]) -> str:
    """An export of these items, which the format wants with the winners first."""
    return "".join(export.document(0, sorted(items, key=lambda item: item[0] == "trials")))
