"""Reads winners and failed trials without their evidence, for snapshots."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, select, text

from tuner.db.connection import Database
from tuner.db.models import keys, revisions, winners
from tuner.db.promotion import existing_revision, head, standing_at
from tuner.db.rows import KEY, columns, key_of, matching
from tuner.db.serving import LAST_TRIAL, Mark, entries_of, failures_query, serving_query
from tuner.spec.entry import Entry, TrialEntry
from tuner.spec.records import first_problem


@dataclass(frozen=True)
class Changes:
    mark: Mark
    added: list[Entry]
    retired: list[Entry] | None
    """None if `added` is everything that stands."""
    trials: list[TrialEntry]
    """All the trials of failed configs, and not only the new ones."""


def standing_entries(
    database: Database,
    revision: int | None = None,
    op: str | None = None,
    arch: str | None = None,
    gpu: str | None = None,
) -> tuple[int, list[Entry]]:
    """A revision, by default the latest, with the winners that stand at it."""
    with database.reading() as connection:
        wanted = matching(op=op, arch=arch, gpu=gpu)
        return existing_revision(connection, revision), _read(connection, standing_at(revision), *wanted)


def serving_entries(
    database: Database, arch: str, gpu: str | None, revision: int | None
) -> tuple[int, list[Entry]]:
    """The same for one model: its own winners, and its architecture's in the buckets where it has none."""
    if gpu is None:
        return standing_entries(database, revision, arch=arch)
    with database.reading() as connection:
        number = existing_revision(connection, revision)
        query = text(serving_query(database.is_sqlite, database.schema)).execution_options(yield_per=2000)
        return number, entries_of(connection.execute(query, {"arch": arch, "gpu": gpu, "revision": number}))


def failure_entries(database: Database, arch: str | None = None) -> list[TrialEntry]:
    """All trials of the configs that have ever failed, as a later trial may have cleared a failure."""
    with database.reading() as connection:
        return read_failures(connection, arch)


def read_failures(connection: Connection, arch: str | None = None) -> list[TrialEntry]:
    found = connection.execute(text(failures_query(one_arch=arch is not None)), {"arch": arch})
    return list(map(TrialEntry._make, found))


def measured_problems(database: Database, entries: Sequence[Entry]) -> dict[Entry, dict[str, Any]]:
    """The problem at which each of these standing winners was timed, for those whose final says."""
    wanted = {(entry.key, entry.source_hash): entry for entry in entries}
    query = select(*KEY, winners.c.source_hash, winners.c.final).join_from(keys, winners)
    query = query.where(standing_at(None), keys.c.gpu.in_({entry.gpu for entry in entries}))
    problems = {}
    with database.reading() as connection:
        for op, version, exact in {(entry.op, entry.version, entry.exact) for entry in entries}:
            neighbours = query.where(*matching(op=op, version=version, exact=exact))
            for row in connection.execute(neighbours).mappings():
                entry = wanted.get((key_of(row), row["source_hash"]))
                if entry and (problem := first_problem(json.loads(row["final"])["points"])):
                    problems[entry] = problem
    return problems


def mark_of(database: Database, revision: int | None) -> Mark:
    with database.reading() as connection:
        return _mark(connection, existing_revision(connection, revision))


def changes_since(database: Database, mark: Mark | None) -> Changes | None:
    """What happened after `mark`, or None if nothing did."""
    with database.reading() as connection:
        latest = _mark(connection, head(connection))
        if latest == mark:
            return None
        trials = read_failures(connection)
        # After a restore the marked revision is gone or is another, so everything is read again.
        if mark is None or _mark(connection, mark.revision).created_at != mark.created_at:
            return Changes(latest, added=_read(connection, standing_at(None)), retired=None, trials=trials)
        added = _read(connection, winners.c.revision > mark.revision, standing_at(None))
        retired = _read(
            connection, winners.c.replaced_in > mark.revision, winners.c.revision <= mark.revision
        )
        return Changes(latest, added, retired, trials)


def _mark(connection: Connection, revision: int) -> Mark:
    created_at = connection.scalar(select(revisions.c.created_at).filter_by(id=revision))
    return Mark(revision, created_at or 0.0, connection.scalar(text(LAST_TRIAL)))


def _read(connection: Connection, *conditions: ColumnElement[bool]) -> list[Entry]:
    query = select(*columns(connection, winners, Entry._fields)).join_from(keys, winners).where(*conditions)
    return entries_of(connection.execute(query.execution_options(yield_per=2000)))
