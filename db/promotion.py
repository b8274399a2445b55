"""Changes winners: the rule for when a newcomer replaces one, and the revision that records it."""

import json
import time
from collections.abc import Mapping

from sqlalchemy import (
    ColumnElement,
    Connection,
    and_,
    bindparam,
    func,
    insert,
    or_,
    select,
    update,
)

from tuner.db.models import revisions, winners
from tuner.db.rows import Row, provenance_of
from tuner.spec.config import config_key
from tuner.spec.errors import UnknownRevisionError
from tuner.spec.records import Provenance

_STANDING = select(winners).where(winners.c.key_id == bindparam("key"), winners.c.replaced_in.is_(None))


def head(connection: Connection) -> int:
    """The latest revision; 0 before the first."""
    return connection.scalar(select(func.max(revisions.c.id))) or 0


def existing_revision(connection: Connection, revision: int | None) -> int:
    """The revision, by default the latest, once it is found to exist."""
    latest = head(connection)
    if not revision:
        return latest if revision is None else 0
    if not (0 < revision <= latest and connection.scalar(select(revisions.c.id).filter_by(id=revision))):
        raise UnknownRevisionError(f"there is no revision {revision}: the latest is {latest}")
    return revision


def standing_at(revision: int | None) -> ColumnElement[bool]:
    """The condition that a winner stands at a revision, by default the latest."""
    unreplaced = winners.c.replaced_in.is_(None)
    if revision is None:
        return unreplaced
    return and_(winners.c.revision <= revision, or_(unreplaced, winners.c.replaced_in > revision))


def standing_row(connection: Connection, key_id: int) -> Row | None:
    return connection.execute(_STANDING, {"key": key_id}).mappings().first()


def objection(newcomer: Row, standing: Row, current: Provenance | None) -> str | None:
    """Why the newcomer may not replace the standing winner, or None if it may.

    `current` is the operator's provenance here, if it is known. A service may run on another toolchain
    than the GPUs, so where neither side has it, the earlier of two different provenances is the stale one.
    """
    old, new = provenance_of(standing), provenance_of(newcomer)
    if old not in (new, current) and (new == current or newcomer["measured_at"] > standing["measured_at"]):
        return None
    if newcomer["config"] == standing["config"]:
        return "the same config already stands"
    scores = {
        config_key(one["config"]): one["score_us"] for one in json.loads(newcomer["final"])["finalists"]
    }
    if standing["config"] not in scores or newcomer["config"] not in scores:
        return "it did not meet the standing winner in its final"
    if scores[newcomer["config"]] >= scores[standing["config"]]:
        return "it did not beat the standing winner in its final"
    return None


def commit_revision(
    connection: Connection, changes: Mapping[int, Row | None], action: str, note: str = "", at_least: int = 0
) -> int:
    """Make one revision that gives each key id its new winner, or withdraws its winner for None."""
    number = max(head(connection) + 1, at_least)
    connection.execute(insert(revisions).values(id=number, created_at=time.time(), action=action, note=note))
    if changes:
        retire = update(winners).where(winners.c.key_id == bindparam("key"), standing_at(None))
        connection.execute(retire.values(replaced_in=number), [{"key": key_id} for key_id in changes])
    if rows := [{**row, "key_id": key_id, "revision": number} for key_id, row in changes.items() if row]:
        connection.execute(insert(winners), rows)
    return number
