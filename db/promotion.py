"""Changes winners: the rule for when a newcomer replaces one, and the revision that records it."""

import json
import socket
import time
from collections.abc import Collection, Mapping
from typing import NamedTuple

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
from tuner.spec.evidence import Evidence
from tuner.spec.records import Provenance

_STANDING = select(winners).where(winners.c.key_id == bindparam("key"), winners.c.replaced_in.is_(None))


class Place(NamedTuple):
    """Where one winner stands: a bucket on a GPU model has a winner for each identity of the code."""

    key_id: int
    source_hash: str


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


def standing_rows(connection: Connection, key_id: int) -> dict[str, Row]:
    """By source hash."""
    return {row["source_hash"]: row for row in connection.execute(_STANDING, {"key": key_id}).mappings()}


def objection(newcomer: Row, standing: Row, current: Collection[Provenance]) -> str | None:
    """Why the newcomer may not replace the standing winner, or None if it may.

    `current` has the provenances of the operator's implementations here, if it is known. A service may run on
    another toolchain than the GPUs, so where neither side is among them, the earlier one is the stale one.
    """
    old, new = provenance_of(standing), provenance_of(newcomer)
    if old not in (new, *current) and (new in current or newcomer["measured_at"] > standing["measured_at"]):
        return None
    if old == new and _has_seen_more(newcomer, standing):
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


def _has_seen_more(newcomer: Row, standing: Row) -> bool:
    """Whether a live winner has had values where the standing one had blanks, or has met further configs.

    If it were refused, every new machine would repeat its tuning.
    """
    new, old = Evidence.read(newcomer["live"]), Evidence.read(standing["live"])
    if set(new.blanks) != set(old.blanks):
        return set(new.blanks) < set(old.blanks)
    same_config = newcomer["config"] == standing["config"]
    return same_config and bool(old.configs) and set(new.configs) > set(old.configs)


def commit_revision(
    connection: Connection,
    changes: Mapping[Place, Row | None],
    action: str,
    note: str = "",
    at_least: int = 0,
    host: str | None = None,
) -> int:
    """Make one revision that gives each place its new winner, or withdraws its winner for None.

    `host` is the machine that asked for it, by default this one.
    """
    number = max(head(connection) + 1, at_least)
    made = {"created_at": time.time(), "action": action, "note": note, "host": host or socket.gethostname()}
    connection.execute(insert(revisions).values(id=number, **made))
    if changes:
        here = winners.c.key_id == bindparam("key"), winners.c.source_hash == bindparam("code")
        retire = update(winners).where(*here, standing_at(None)).values(replaced_in=number)
        connection.execute(retire, [{"key": place.key_id, "code": place.source_hash} for place in changes])
    if rows := [{**row, "key_id": place.key_id, "revision": number} for place, row in changes.items() if row]:
        connection.execute(insert(winners), rows)
    return number
