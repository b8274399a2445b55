"""The bounded table of buckets that clients had no winner for."""

import json
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, bindparam, delete, func, insert, select, update

from tuner.db import rows
from tuner.db.connection import Database
from tuner.db.models import KEY_COLUMNS, calls, keys, misses, winners
from tuner.spec.choice import MAX_CALLS, MAX_MISSES, Miss
from tuner.spec.keys import canonical
from tuner.spec.records import Key

_AT_STAKE = misses.c.time_us * misses.c.calls
_FIND = select(misses.c.id, misses.c.calls, misses.c.time_us).where(
    *(misses.c[name] == bindparam(name) for name in KEY_COLUMNS)
)
_TUNED_SINCE = (
    select(winners.c.id)
    .join(keys)
    .where(*(column == bindparam(column.name) for column in rows.KEY))
    .where(winners.c.revision > bindparam("since"), winners.c.replaced_in.is_(None))
)
_UPDATE = update(misses).where(misses.c.id == bindparam("found"))


@dataclass(frozen=True)
class Calls:
    """All that clients have reported."""

    tuned: float = 0.0
    missed: float = 0.0

    @property
    def tuned_share(self) -> float | None:
        return self.tuned / (self.tuned + self.missed) if self.tuned or self.missed else None


@dataclass(frozen=True)
class Report:
    misses: Sequence[Miss]
    tuned_calls: int = 0
    revision: int | None = None
    """The revision that the client ran on. A bucket that has got a winner since then is no longer a miss."""


def add_misses(database: Database, reported: Sequence[Miss]) -> None:
    add_reports(database, [Report(reported)])


def add_reports(database: Database, reports: Sequence[Report]) -> None:
    """Add to the counts. A full table drops the misses with the least at stake."""
    reported = [(miss, report.revision) for report in reports for miss in report.misses]
    with database.writing() as connection:
        tuned_calls = sum(report.tuned_calls for report in reports)
        _add_calls(connection, tuned=tuned_calls, missed=sum(miss.calls for miss, _ in reported))
        for miss, revision in reported:
            _add_miss(connection, miss, revision)
        if (excess := connection.execute(select(func.count(misses.c.id))).scalar_one() - MAX_MISSES) > 0:
            least = select(misses.c.id).order_by(_AT_STAKE, misses.c.seen_at).limit(excess)
            connection.execute(delete(misses).where(misses.c.id.in_(least)))


def stored_misses(database: Database, gpu: str | None = None) -> list[Miss]:
    """The most at stake first."""
    with database.reading() as connection:
        query = select(misses) if gpu is None else select(misses).filter_by(gpu=gpu)
        found = connection.execute(query.order_by(_AT_STAKE.desc(), misses.c.id))
        return [
            Miss(rows.key_of(row), json.loads(row["problem"]), row["calls"], row["time_us"])
            for row in found.mappings()
        ]


def count_misses(database: Database) -> int:
    with database.reading() as connection:
        return connection.execute(select(func.count(misses.c.id))).scalar_one()


def reported_calls(database: Database) -> Calls:
    if not database.has_fleet_tables:
        return Calls()
    with database.reading() as connection:
        return Calls(*connection.execute(select(calls.c.tuned, calls.c.missed)).first() or ())


def clear_misses(database: Database, cleared: Iterable[Key]) -> None:
    with database.writing() as connection:
        for key in cleared:
            connection.execute(delete(misses).where(rows.is_key(key, misses)))


def _add_miss(connection: Connection, miss: Miss, revision: int | None) -> None:
    key = rows.key_row(miss.key)
    if revision is not None and connection.scalar(_TUNED_SINCE, {**key, "since": revision}):
        return
    row = {"problem": canonical(miss.problem), "time_us": miss.time_us, "seen_at": time.time()}
    if found := connection.execute(_FIND, key).first():
        # The time is a mean over all calls, so that the time at stake is the sum of what clients reported.
        total = found.calls + miss.calls
        row["time_us"] = found.time_us + (miss.time_us - found.time_us) * miss.calls / total
        connection.execute(_UPDATE, {**row, "found": found.id, "calls": min(total, MAX_CALLS)})
    else:
        connection.execute(insert(misses), {**key, **row, "calls": miss.calls})


def _add_calls(connection: Connection, tuned: float, missed: float) -> None:
    sums = {"tuned": calls.c.tuned + float(tuned), "missed": calls.c.missed + float(missed)}
    if not connection.execute(update(calls).values(sums)).rowcount:
        connection.execute(insert(calls).values(id=1, tuned=float(tuned), missed=float(missed)))
