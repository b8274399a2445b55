"""The query for one model's snapshot, and a way to run it without SQLAlchemy.

Importing that library would be most of a dispatching process's first use.
"""

import re
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from sys import intern
from typing import Any, NamedTuple

from tuner.db.schemas import SCHEMAS, VERSION_TABLE, has_column
from tuner.db.sqlite_file import FileConnection
from tuner.spec.entry import FAILURES, Entry, TrialEntry
from tuner.spec.settings import is_connection_string


class Mark(NamedTuple):
    """A state of the database, by which a reader can tell whether anything has changed."""

    revision: int
    created_at: float
    """When the revision was made, which tells it from the same number in a restored database."""
    last_trial: int
    """The highest id of a trial, as a failure counts at once and makes no revision."""


Read = tuple[Mark, list[Entry], list[TrialEntry]]
Meanwhile = Callable[[], object] | None
"""Work that the caller has to do anyway. It is done while a server looks for the winners."""
_Ask = Callable[[str], list[Any]]

LAST_TRIAL = "SELECT coalesce(max(id), 0) FROM tuner_trials"
OF_FAILED_CONFIGS = f"""(key_id, config) IN
    (SELECT key_id, config FROM tuner_trials WHERE outcome IN {FAILURES})"""
"""The condition for the trials that failed, and for those that may have cleared them."""
_TRIALS = f"SELECT {', '.join(TrialEntry._fields)} FROM tuner_trials JOIN tuner_keys k ON key_id = k.id"
_PLACE = "op, version, exact, arch, ranges"
# This form cannot use the index on `replaced_in`. PostgreSQL would scan all of that for each key in turn
# while it has no statistics, as just after an import.
_STANDS = "revision <= :revision AND (replaced_in <= :revision) IS NOT TRUE"
_MARK = f"""SELECT id, created_at, ({LAST_TRIAL}) FROM tuner_revisions
    WHERE id = coalesce(:revision, (SELECT max(id) FROM tuner_revisions))"""


def failures_query(one_arch: bool) -> str:
    # As an expression, the architecture is no reason to go through all of its keys.
    return f"{_TRIALS} WHERE {OF_FAILED_CONFIGS}" + " AND arch || '' = :arch" * one_arch


def serving_query(sqlite: bool, schema: str) -> str:
    """A model's own winners at a revision, and its architecture's in the buckets where it has none."""
    # One pass over the unique index, which is in this order, finds the model's key in each bucket. Comparing
    # the architecture as an expression keeps SQLite from taking the other index and sorting afterwards.
    buckets = f"""SELECT {_PLACE}, max(CASE WHEN gpu = :gpu THEN id END) AS own_key FROM tuner_keys
        WHERE {"arch || ''" if sqlite else "arch"} = :arch GROUP BY {_PLACE}"""
    lacking = f"""SELECT {_PLACE} FROM ({buckets}) AS buckets
        WHERE NOT EXISTS (SELECT 1 FROM tuner_winners WHERE key_id = own_key AND {_STANDS})"""
    columns = (name if has_column(schema, "tuner_winners", name) else "NULL" for name in Entry._fields)
    entries = f"SELECT {', '.join(columns)} FROM tuner_keys k JOIN tuner_winners ON key_id = k.id"
    # The slow half is first, as a server stops working once its unread rows fill the socket.
    return f"""{entries} WHERE {_STANDS} AND ({_PLACE}) IN ({lacking})
        UNION ALL {entries} WHERE {_STANDS} AND arch = :arch AND gpu = :gpu"""


def entries_of(rows: Iterable[Sequence[Any]]) -> list[Entry]:
    """Most texts repeat from winner to winner, so they are shared."""
    return [
        Entry._make(
            (intern(op), version, *map(intern, texts), time_us, heuristic_us, floor_us, measured_at, live)
        )
        for op, version, *texts, time_us, heuristic_us, floor_us, measured_at, live in rows
    ]


def read_directly(
    url: str, arch: str, gpu: str, revision: int | None, known: object, meanwhile: Meanwhile = None
) -> Read | None:
    """The revision's mark and, unless that is the `known` one, its entries and the trials of failed configs.

    It is None for anything but a sound database of a known schema: `Database` serves or explains the rest.
    """
    wanted = {"arch": arch, "gpu": gpu, "revision": revision}
    if re.fullmatch(r"postgres(ql)?(\+psycopg)?://([^@/?]*@)?[^@]*", url):
        return _read_server(url.replace("+psycopg://", "://", 1), wanted, known, meanwhile)
    name = url.removeprefix("sqlite:///")
    if any(sign in name for sign in ":?%") or is_connection_string(name):
        return None
    with (
        suppress(sqlite3.Error, OSError),
        closing(FileConnection(Path(name).expanduser(), writing=False)) as connection,
    ):
        connection.begin_reading()

        def ask(query: str) -> list[Any]:
            return connection.execute(query, wanted).fetchall()

        found = _read(ask, ask_slow=ask, wanted=wanted, known=known, sqlite=True)
        connection.check_in_place()
        return found
    return None


def _read_server(url: str, wanted: dict[str, Any], known: object, meanwhile: Meanwhile) -> Read | None:
    try:
        import psycopg
    except ImportError:
        return None
    options: dict[str, Any] = {"autocommit": True, "prepare_threshold": None, "connect_timeout": 10}
    with suppress(psycopg.Error, UnicodeError), psycopg.connect(url, **options) as connection:

        def ask(query: str, is_slow: bool = False) -> list[Any]:
            with connection.pipeline():
                cursor = connection.execute(re.sub(r":(\w+)", r"%(\1)s", query).encode(), wanted)
                if meanwhile and is_slow:
                    # Its caller meets any error again, and the read is not to blame.
                    with suppress(Exception):
                        meanwhile()
                return cursor.fetchall()

        connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
        # In a parallel plan each worker groups all the buckets again, which only takes longer.
        connection.execute("SET LOCAL max_parallel_workers_per_gather = 0")
        return _read(ask, ask_slow=partial(ask, is_slow=True), wanted=wanted, known=known, sqlite=False)
    return None


def _read(ask: _Ask, ask_slow: _Ask, wanted: dict[str, Any], known: object, sqlite: bool) -> Read | None:
    """Both functions run a query with the parameters in `wanted`, where this fills in the latest revision."""
    [(schema,)] = ask(f"SELECT max(version_num) FROM {VERSION_TABLE}")
    if schema not in SCHEMAS or not (marks := ask(_MARK)):
        return None
    if (mark := Mark._make(marks[0])) == known:
        return mark, [], []
    wanted["revision"] = mark.revision
    entries = entries_of(ask_slow(serving_query(sqlite, schema)))
    return mark, entries, list(map(TrialEntry._make, ask(failures_query(one_arch=True))))
