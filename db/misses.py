"""The bounded table of buckets that clients had no winner for."""

import json
import time
from collections.abc import Iterable

from sqlalchemy import bindparam, delete, func, insert, select, update

from tuner.db import rows
from tuner.db.connection import Database
from tuner.db.models import KEY_COLUMNS, misses
from tuner.spec.choice import MAX_CALLS, MAX_MISSES, Miss
from tuner.spec.keys import canonical
from tuner.spec.records import Key

_AT_STAKE = misses.c.time_us * misses.c.calls
_FIND = select(misses.c.id, misses.c.calls).where(
    *(misses.c[name] == bindparam(name) for name in KEY_COLUMNS)
)
_UPDATE = update(misses).where(misses.c.id == bindparam("found"))


def add_misses(database: Database, reported: Iterable[Miss]) -> None:
    """Add to the counts. A full table drops the misses with the least at stake."""
    with database.writing() as connection:
        for miss in reported:
            key = rows.key_row(miss.key)
            row = {"problem": canonical(miss.problem), "time_us": miss.time_us, "seen_at": time.time()}
            if found := connection.execute(_FIND, key).first():
                calls = min(found.calls + miss.calls, MAX_CALLS)
                connection.execute(_UPDATE, {**row, "found": found.id, "calls": calls})
            else:
                connection.execute(insert(misses), {**key, **row, "calls": miss.calls})
        if (excess := connection.execute(select(func.count(misses.c.id))).scalar_one() - MAX_MISSES) > 0:
            least = select(misses.c.id).order_by(_AT_STAKE, misses.c.seen_at).limit(excess)
            connection.execute(delete(misses).where(misses.c.id.in_(least)))


def stored_misses(database: Database, limit: int = MAX_MISSES) -> list[Miss]:
    """The most at stake first."""
    with database.reading() as connection:
        found = connection.execute(select(misses).order_by(_AT_STAKE.desc(), misses.c.id).limit(limit))
        return [
            Miss(rows.key_of(row), json.loads(row["problem"]), row["calls"], row["time_us"])
            for row in found.mappings()
        ]


def clear_misses(database: Database, keys: Iterable[Key]) -> None:
    with database.writing() as connection:
        for key in keys:
            connection.execute(delete(misses).where(rows.is_key(key, misses)))
