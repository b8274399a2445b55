"""Revisions: what each changed, and going back to one."""

import json
from typing import Any

from sqlalchemy import ColumnElement, Connection, select, union

from tuner.db import promotion, rows
from tuner.db.connection import Database
from tuner.db.models import keys, revisions, winners
from tuner.spec.errors import InputError
from tuner.spec.records import Key, Winner
from tuner.spec.revisions import Change, Revision


def history(database: Database, limit: int, before: int | None = None, **only: str | None) -> list[Revision]:
    """The latest revisions that changed a matching key, newest first; with `before`, those below it."""
    wanted = rows.matching(**only)
    with database.reading() as connection:
        query = select(*rows.columns(connection, revisions, revisions.c.keys()))
        if wanted:
            ends = (
                select(end).join(keys).where(*wanted) for end in (winners.c.revision, winners.c.replaced_in)
            )
            query = query.where(revisions.c.id.in_(union(*ends)))
        if before is not None:
            query = query.where(revisions.c.id <= before - 1)
        found = connection.execute(query.order_by(revisions.c.id.desc()).limit(limit)).mappings().all()
        return [_revision(connection, row, wanted) for row in found]


def config_before(database: Database, winner: Winner) -> dict[str, Any] | None:
    """The config of the bucket's newest winner just before this one was promoted."""
    stood = rows.is_key(winner.key), promotion.standing_at((winner.revision or 1) - 1)
    query = select(winners.c.config).join(keys).where(*stood).order_by(winners.c.measured_at.desc())
    with database.reading() as connection:
        return json.loads(connection.scalar(query.limit(1)) or "null")


def has_key(database: Database, key: Key) -> bool:
    """Whether the bucket has ever had a winner or a trial."""
    with database.reading() as connection:
        return connection.scalar(select(keys.c.id).where(rows.is_key(key))) is not None


def rollback(
    database: Database, revision: int | None, host: str | None = None, **only: str | None
) -> Revision | None:
    """Make the winners of a revision stand again, by default those before the latest, as a new revision.

    Returns None if they already stand.
    """
    wanted = rows.matching(**only)
    with database.writing() as connection:
        if revision is None:
            if not (latest := promotion.head(connection)):
                raise InputError("there is no revision to roll back")
            earlier = select(revisions.c.id).where(revisions.c.id < latest).order_by(revisions.c.id.desc())
            revision = connection.scalar(earlier.limit(1)) or 0
        revision = promotion.existing_revision(connection, revision)
        then = _contents(
            connection, winners.c.revision <= revision, winners.c.replaced_in > revision, *wanted
        )
        now = _contents(connection, winners.c.revision > revision, promotion.standing_at(None), *wanted)
        changes = {place: then.get(place) for place in {*then, *now} if then.get(place) != now.get(place)}
        if not changes:
            return None
        number = promotion.commit_revision(
            connection, changes, "rollback", f"to revision {revision}", host=host
        )
        made = connection.execute(select(revisions).filter_by(id=number)).mappings().one()
        return _revision(connection, made, wanted=[])


def _contents(connection: Connection, *conditions: ColumnElement[bool]) -> dict[promotion.Place, rows.Row]:
    columns = (column for column in winners.c if column.name not in ("id", "revision", "replaced_in"))
    found = connection.execute(select(*columns).join(keys).where(*conditions)).mappings()
    return {promotion.Place(row["key_id"], row["source_hash"]): dict(row) for row in found}


def _revision(connection: Connection, row: rows.Row, wanted: list[ColumnElement[bool]]) -> Revision:
    def touched(end: ColumnElement[int]) -> dict[tuple[Key, str], rows.Row]:
        query = select(winners.c.config, winners.c.time_us, winners.c.source_hash, *rows.KEY).join(keys)
        found = connection.execute(query.where(end == row["id"], *wanted).order_by(keys.c.id)).mappings()
        return {(rows.key_of(one), one["source_hash"]): one for one in found}

    before, after = touched(winners.c.replaced_in), touched(winners.c.revision)
    changes = []
    for key, source_hash in after | before:
        old, new = before.get((key, source_hash)), after.get((key, source_hash))
        old_config, new_config = (json.loads(one["config"]) if one else None for one in (old, new))
        changes.append(Change(key, old_config, new_config, new["time_us"] if new else None, source_hash))
    return Revision(row["id"], row["created_at"], row["action"], row["note"], row["host"], changes)
