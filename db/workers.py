"""The workers of a fleet, and their claims on buckets.

A claim lasts while its worker keeps checking in. It also remembers how the attempts at its bucket ended,
for each identity of the operator's code, so that a new release gets a fresh try.
"""

import json
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, StrictStr
from sqlalchemy import Connection, delete, insert, select, update

from tuner.db import rows
from tuner.db.connection import Database
from tuner.db.documents import Document, Keyed, Name
from tuner.db.models import claims, workers
from tuner.spec.keys import canonical
from tuner.spec.records import Key

LEASE_S = 20.0
"""A worker that has been silent for this long loses its claim."""
MAX_WANTED, MAX_PASSED_OVER, MAX_REASON_CHARS = 200, 500, 300
MAX_FAILURES = 3
MAX_ATTEMPTS = 10
"""This also counts the attempts that never ended, as when a bucket takes its worker down."""
RETRY_S = 60.0
"""The pause after a first failure. After a second it is ten times as long."""
_SETTLE_S, _FORGET_S = 2.0, 7 * 24 * 3600

State = Literal["idle", "tuning", "waiting", "stopped"]
_Reason = Annotated[StrictStr, Field(max_length=MAX_REASON_CHARS), AfterValidator(rows.storable)]


class Claim(Keyed):
    identity: Annotated[Name, Field(description="A digest of the worker's code and toolchain for it.")]


class Finished(Claim):
    error: Annotated[_Reason | None, Field(description="Why the bucket has no winner, if so.")] = None


class CheckIn(Document):
    """All of a worker's state, so that sending it twice changes nothing."""

    worker: Name
    host: Name
    arch: Name
    gpu: Name
    state: State
    tuned: Annotated[int, Field(strict=True, ge=0, lt=2**31)] = 0
    passed_over: dict[Name, _Reason] = Field(max_length=MAX_PASSED_OVER, default_factory=dict)
    finished: Finished | None = None
    wanted: list[Claim] = Field(max_length=MAX_WANTED, default_factory=list)
    """The most wanted first. A claim that the worker holds and leaves out here is given back."""


class Granted(BaseModel):
    claim: Claim | None = Field(description="The one that it holds already, else the first that is free.")


@dataclass(frozen=True)
class SeenWorker:
    host: str
    arch: str
    gpu: str
    state: State | Literal["lost"]
    tuned: int
    passed_over: dict[str, str]
    seen_at: float
    bucket: Key | None

    @property
    def is_live(self) -> bool:
        return self.state not in ("lost", "stopped")


@dataclass(frozen=True)
class Setback:
    """Why workers have not tuned a bucket."""

    error: str
    hopeless: bool


def check_in(database: Database, report: CheckIn, up_since: float) -> Claim | None:
    """Note the worker, and return the claim that it now holds.

    `up_since` is when the service became reachable. Until then no worker could check in, so silence counts
    only from that moment.
    """
    with database.writing() as connection:
        now = time.time()
        _note_worker(connection, report, now)
        if held := connection.execute(select(claims).filter_by(worker=report.worker)).mappings().first():
            kept = next((claim for claim in report.wanted if _is_claim(held, claim)), None)
            if kept and not (report.finished and _is_claim(held, report.finished)):
                return kept
            _give_back(connection, held, report.finished, now)
        alive_after = now - LEASE_S if now - LEASE_S > up_since else 0
        return _grant(connection, report, now, alive_after) if report.wanted else None


def seen_workers(database: Database) -> list[SeenWorker]:
    """The workers of the last week: the live ones by host, then the others, the latest first."""
    if not database.has_fleet_tables:
        return []
    with database.reading() as connection:
        held = connection.execute(select(claims).where(claims.c.worker.is_not(None))).mappings()
        buckets = {row["worker"]: rows.key_of(row) for row in held}
        found = connection.execute(select(workers)).mappings().all()
    seen = []
    for row in found:
        lost = row["state"] != "stopped" and row["seen_at"] < time.time() - LEASE_S
        fields: dict[str, Any] = {name: row[name] for name in ("host", "arch", "gpu", "tuned", "seen_at")}
        fields |= {"state": "lost" if lost else row["state"], "passed_over": json.loads(row["passed_over"])}
        seen.append(SeenWorker(**fields, bucket=buckets.get(row["id"])))
    return sorted(seen, key=lambda one: (0, one.host) if one.is_live else (1, -one.seen_at))


def setbacks(database: Database) -> dict[Key, Setback]:
    if not database.has_fleet_tables:
        return {}
    troubled = (claims.c.failures > 0) | (claims.c.attempts >= MAX_ATTEMPTS)
    with database.reading() as connection:
        found = connection.execute(select(claims).where(troubled).order_by(claims.c.retry_at)).mappings()
        return {
            rows.key_of(row): Setback(row["error"] or "its workers kept dying", _is_hopeless(row))
            for row in found
        }


def _note_worker(connection: Connection, report: CheckIn, now: float) -> None:
    row = report.model_dump(include={"host", "arch", "gpu", "state", "tuned"})
    row |= {"passed_over": canonical(report.passed_over), "seen_at": now}
    if not connection.execute(update(workers).filter_by(id=report.worker).values(row)).rowcount:
        connection.execute(delete(workers).where(workers.c.seen_at < now - _FORGET_S))
        connection.execute(insert(workers).values(id=report.worker, **row))


def _is_claim(row: rows.Row, claim: Claim) -> bool:
    return (rows.key_of(row), row["identity"]) == (claim.key, claim.identity)


def _is_hopeless(row: rows.Row) -> bool:
    return bool(row["failures"] >= MAX_FAILURES or row["attempts"] >= MAX_ATTEMPTS)


def _give_back(connection: Connection, held: rows.Row, finished: Finished | None, now: float) -> None:
    values: dict[str, Any]
    if finished is None or not _is_claim(held, finished):  # It let go unfinished, which is no attempt.
        values = {"attempts": held["attempts"] - 1}
    elif finished.error is None:
        # The pause keeps the bucket from a worker that listed it before its winner arrived.
        values = {"attempts": 0, "failures": 0, "error": None, "retry_at": now + _SETTLE_S}
    else:
        pause = RETRY_S * 10 ** held["failures"]
        values = {"failures": held["failures"] + 1, "error": finished.error, "retry_at": now + pause}
    connection.execute(update(claims).filter_by(id=held["id"]).values(worker=None, **values))
    connection.execute(delete(claims).where(claims.c.attempts == 0, claims.c.retry_at < now))


def _grant(connection: Connection, report: CheckIn, now: float, alive_after: float) -> Claim | None:
    """Take the first wanted bucket that no live worker holds, and that is neither paused nor given up."""
    query = select(claims, workers.c.seen_at).outerjoin(workers, workers.c.id == claims.c.worker)
    query = query.where(claims.c.gpu.in_({one.gpu for one in report.wanted}))
    known = defaultdict(list)
    for row in connection.execute(query).mappings():
        known[rows.key_of(row)].append(row)
    for claim in report.wanted:
        earlier = known[claim.key]
        own = next((row for row in earlier if row["identity"] == claim.identity), None)
        if any((row["seen_at"] or 0) > alive_after for row in earlier):
            continue
        if own and (_is_hopeless(own) or own["retry_at"] > now):
            continue
        connection.execute(update(claims).where(rows.is_key(claim.key, claims)).values(worker=None))
        if own:
            taken = {"worker": report.worker, "attempts": own["attempts"] + 1}
            connection.execute(update(claims).filter_by(id=own["id"]).values(taken))
        else:
            taken = {"worker": report.worker, "attempts": 1, "failures": 0, "retry_at": 0.0}
            connection.execute(
                insert(claims).values(**rows.key_row(claim.key), identity=claim.identity, **taken)
            )
        return claim
    return None
