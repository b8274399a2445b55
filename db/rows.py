"""Converts between records and table rows, and finds the row of a key."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar
from uuid import uuid4

from sqlalchemy import ColumnElement, Connection, Table, and_, bindparam, insert, null, select

from tuner.db.models import KEY_COLUMNS, keys
from tuner.db.schemas import has_column
from tuner.spec.config import config_key
from tuner.spec.keys import canonical, exact_text, ranges_text, read_key
from tuner.spec.records import Final, Finalist, Key, Outcome, Provenance, Trial, Winner

Row = Mapping[Any, Any]
T = TypeVar("T")
_BATCH_ROWS = 2000
MAX_ERROR_CHARS = 20_000
KEY = [keys.c[name] for name in KEY_COLUMNS]


def key_row(key: Key) -> dict[str, Any]:
    values = (key.op, key.version, key.arch, key.gpu, exact_text(key.bucket), ranges_text(key.bucket))
    return dict(zip(KEY_COLUMNS, values, strict=True))


def key_of(row: Row) -> Key:
    return read_key(*(row[name] for name in KEY_COLUMNS))


def is_key(key: Key, table: Table = keys) -> ColumnElement[bool]:
    return and_(*(table.c[name] == value for name, value in key_row(key).items()))


def columns(connection: Connection, table: Table, names: Iterable[str] = ()) -> list[ColumnElement[Any]]:
    """These columns of a table that is joined with its key, by default all, in any released schema."""
    found = [table.c[name] if name in table.c else keys.c[name] for name in names] or [*table.c, *KEY]
    schema = connection.info["schema"]
    return [one if has_column(schema, table.name, one.name) else null().label(one.name) for one in found]


def matching(**wanted: object) -> list[ColumnElement[bool]]:
    """A condition for each column that is not None."""
    return [keys.c[name] == value for name, value in wanted.items() if value is not None]


_FIND_KEY = select(keys.c.id).where(*(column == bindparam(column.name) for column in KEY))
_ADD_KEY = insert(keys).returning(keys.c.id)
_NEIGHBOURS = select(keys.c.id, *KEY).where(
    *(keys.c[name] == bindparam(name) for name in ("op", "version", "exact"))
)


def key_id(connection: Connection, key: Key) -> int:
    """The id of the key's row, which is added if it is new. Only in a writing transaction."""
    row = key_row(key)
    return connection.scalar(_FIND_KEY, row) or connection.execute(_ADD_KEY, row).scalar_one()


def key_ids(connection: Connection, wanted: Iterable[Key]) -> dict[Key, int]:
    """The same for many keys, with a query for each set of neighbours. New ones are added in their order."""
    key_rows = {key: key_row(key) for key in dict.fromkeys(wanted)}
    ids = _neighbours_ids(connection, key_rows.values())
    if new := [row for row in key_rows.values() if tuple(row.values()) not in ids]:
        connection.execute(insert(keys), new)
        ids |= _neighbours_ids(connection, new)
    return {key: ids[tuple(row.values())] for key, row in key_rows.items()}


def _neighbours_ids(connection: Connection, key_rows: Iterable[Row]) -> dict[tuple[Any, ...], int]:
    """The id of each stored key that differs from one of these at most in sizes or device."""
    one_of_each = {(row["op"], row["version"], row["exact"]): row for row in key_rows}.values()
    found = (stored for row in one_of_each for stored in connection.execute(_NEIGHBOURS, row))
    return {tuple(values): number for number, *values in found}


def batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    """Slices that are short enough for one statement to take a parameter for each item."""
    return (items[start : start + _BATCH_ROWS] for start in range(0, len(items), _BATCH_ROWS))


def trial_row(trial: Trial) -> dict[str, Any]:
    return {
        "uid": uuid4().hex,
        "measured_at": time.time(),
        "config": config_key(trial.config),
        "problem": canonical(dict(trial.problem)),
        "outcome": trial.outcome.value,
        **vars(trial.provenance),
        "time_us": trial.time_us,
        "error": trial.error and storable(trial.error),
    }


def trial_of(row: Row) -> Trial:
    return Trial(
        json.loads(row["config"]),
        json.loads(row["problem"]),
        Outcome(row["outcome"]),
        provenance_of(row),
        row["time_us"],
        row["error"],
        row["id"],
    )


def winner_row(winner: Winner) -> dict[str, Any]:
    return {
        "measured_at": time.time(),
        "config": config_key(winner.config),
        **vars(winner.provenance),
        "time_us": winner.time_us,
        "heuristic_us": winner.heuristic_us,
        "floor_us": winner.floor_us,
        "final": final_text(winner.final),
        "live": None if winner.live is None else canonical(winner.live),
    }


def final_text(final: Final) -> str:
    return canonical(vars(final) | {"finalists": [vars(one) for one in final.finalists]})


def winner_of(row: Row) -> Winner:
    final = json.loads(row["final"])
    return Winner(
        key_of(row),
        json.loads(row["config"]),
        provenance_of(row),
        row["time_us"],
        row["heuristic_us"],
        row["floor_us"],
        Final(**{**final, "finalists": [Finalist(**finalist) for finalist in final["finalists"]]}),
        row["revision"],
        row["live"] and json.loads(row["live"]),
    )


def provenance_of(row: Row) -> Provenance:
    return Provenance(row["source_hash"], row["toolchain"])


def storable(error: str) -> str:
    """A compiler's output as text that every database takes, keeping both ends of a long one."""
    error = error.replace("\0", "\\x00").encode(errors="backslashreplace").decode()
    half = MAX_ERROR_CHARS // 2 - 2
    return error if len(error) <= MAX_ERROR_CHARS else f"{error[:half]}\n…\n{error[-half:]}"
