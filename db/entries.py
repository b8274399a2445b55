"""Reads winners without their evidence, for snapshots."""

from collections.abc import Iterator
from dataclasses import dataclass
from sys import intern

from sqlalchemy import ColumnElement, Connection, case, exists, func, select, tuple_

from tuner.db.connection import Database
from tuner.db.models import keys, revisions, winners
from tuner.db.promotion import existing_revision, head, standing_at
from tuner.db.rows import matching
from tuner.spec.entry import Entry

_COLUMNS = [keys.c[name] if name in keys.c else winners.c[name] for name in Entry._fields]
Mark = tuple[int, float]
"""A revision and when it was made, which tells it from the same number in a restored database."""


@dataclass(frozen=True)
class Changes:
    mark: Mark
    added: list[Entry]
    retired: list[Entry] | None
    """None if `added` is everything that stands."""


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
        return existing_revision(connection, revision), list(
            _read(connection, standing_at(revision), *wanted)
        )


def serving_entries(
    database: Database, arch: str, gpu: str | None, revision: int | None
) -> tuple[int, list[Entry]]:
    """The same for one model: its own winners, and its architecture's in the buckets where it has none."""
    if gpu is None:
        return standing_entries(database, revision, arch=arch)
    # One pass over the unique index, which is in this order, finds the model's key in each bucket. Comparing
    # the architecture as an expression keeps SQLite from taking the other index and sorting afterwards.
    place = [keys.c[name] for name in ("op", "version", "exact", "arch", "ranges")]
    own_key = func.max(case((keys.c.gpu == gpu, keys.c.id))).label("own_key")
    its_arch = keys.c.arch + "" if database.is_sqlite else keys.c.arch
    buckets = select(*place, own_key).where(its_arch == arch).group_by(*place).subquery()
    own = winners.alias()
    tuned = exists().where(own.c.key_id == buckets.c.own_key, standing_at(revision, own))
    lacking = tuple_(*place).in_(select(*(buckets.c[column.name] for column in place)).where(~tuned))
    with database.reading() as connection:
        number, standing = existing_revision(connection, revision), standing_at(revision)
        entries = _read(connection, standing, *matching(arch=arch, gpu=gpu))
        return number, [*entries, *_read(connection, standing, lacking)]


def mark_of(database: Database, revision: int | None) -> Mark:
    with database.reading() as connection:
        return _mark(connection, existing_revision(connection, revision))


def changes_since(database: Database, mark: Mark | None) -> Changes | None:
    """What happened after `mark`, or None if nothing did."""
    with database.reading() as connection:
        latest = _mark(connection, head(connection))
        if latest == mark:
            return None
        if mark is None or _mark(connection, mark[0]) != mark:
            return Changes(latest, list(_read(connection, standing_at(None))), None)
        added = _read(connection, winners.c.revision > mark[0], standing_at(None))
        retired = _read(connection, winners.c.replaced_in > mark[0], winners.c.revision <= mark[0])
        return Changes(latest, list(added), list(retired))


def _mark(connection: Connection, revision: int) -> Mark:
    return revision, connection.scalar(select(revisions.c.created_at).filter_by(id=revision)) or 0.0


def _read(connection: Connection, *conditions: ColumnElement[bool]) -> Iterator[Entry]:
    query = select(*_COLUMNS).join_from(keys, winners).where(*conditions).execution_options(yield_per=2000)
    for op, version, *texts, time_us, heuristic_us, floor_us in connection.execute(query):
        # Most texts repeat from winner to winner.
        yield Entry._make((intern(op), version, *map(intern, texts), time_us, heuristic_us, floor_us))
