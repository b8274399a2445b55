"""Export and import: moves results between databases."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from typing import Any

from sqlalchemy import Connection, Select, bindparam, delete, insert, select

from tuner.db import models, promotion, rows
from tuner.db.connection import Database
from tuner.db.documents import Measured, Merged, Results, Skipped, TrialData, WinnerData, to_text
from tuner.db.models import keys
from tuner.spec.entry import FORMAT, FORMAT_VERSION
from tuner.spec.errors import InputError
from tuner.spec.keys import key_to_json
from tuner.spec.records import Key, Provenance

Item = tuple[str, str]
"""The list of an export that something belongs in, and its JSON."""
_NO_FINAL = '{"finalists":[],"points":[]}'
_STOOD = select(models.winners.c.id).where(
    *(models.winners.c[name] == bindparam(name) for name in ("key_id", "measured_at", "config")),
    models.winners.c.replaced_in.is_not(None),
)


def items(
    connection: Connection, trials: bool, brief: bool, wanted: Iterable[Key] | None = None, **only: str | None
) -> Iterator[Item]:
    """The standing winners, then the trials, in an order that an import into an empty database keeps.

    They are those of the `wanted` keys, or else those that match `only`. `brief` leaves the finals empty.
    """
    selections = [rows.matching(**only)] if wanted is None else [[rows.is_key(key)] for key in wanted]
    standing = select(models.winners, *rows.KEY).join(keys).where(promotion.standing_at(None))
    lists: list[tuple[str, type[Measured], Select[Any]]] = [
        ("winners", WinnerData, standing.order_by(keys.c.id))
    ]
    if trials:
        tried = select(models.trials, *rows.KEY).join(keys).order_by(models.trials.c.id)
        lists.append(("trials", TrialData, tried))
    for (name, kind, query), conditions in product(lists, selections):
        for row in connection.execute(query.where(*conditions).execution_options(yield_per=500)).mappings():
            yield name, to_text({**row, "final": _NO_FINAL} if brief else row, kind)


def export(
    database: Database,
    write: Callable[[str], object],
    trials: bool = False,
    brief: bool = False,
    wanted: Iterable[Key] | None = None,
    **only: str | None,
) -> dict[str, int]:
    """Write one line for each winner and trial, and return the revision and the counts."""
    with database.reading() as connection:
        summary = {"revision": promotion.head(connection), "winners": 0, "trials": 0}
        write(f'{{"format":"{FORMAT}","format_version":{FORMAT_VERSION},"revision":{summary["revision"]},\n')
        write('"winners":[')
        for kind, text in items(connection, trials, brief, wanted, **only):
            opening = "," if summary[kind] else '\n],"trials":[' if kind == "trials" else ""
            write(f"{opening}\n{text}")
            summary[kind] += 1
        write("\n]}\n")
    return summary


def merge(
    database: Database,
    results: Results,
    current: Callable[[str], Provenance | None],
    action: str,
    note: str = "",
    force: bool = False,
) -> Merged:
    """Add the trials, and promote the winners that have earned it, all in one transaction.

    `current` gives an operator's provenance here. An empty database takes on the revision of the results,
    so that it answers a pin as they do.
    """
    newcomers = {winner.key: winner.row() for winner in results.winners}
    if len(newcomers) < len(results.winners):
        raise InputError("two winners are given for one bucket and GPU: keep one")
    provenances = {op: current(op) for op in {key.op for key in newcomers}}
    with database.writing() as connection:
        merged, changes = Merged(revision=promotion.head(connection)), {}
        missed = {rows.key_of(row) for row in connection.execute(select(models.misses)).mappings()}
        for key, row in newcomers.items():
            key_id = rows.key_id(connection, key)
            standing = promotion.standing_row(connection, key_id)
            if standing and all(standing[name] == value for name, value in row.items()):
                merged.unchanged += 1
            elif not force and (reason := _objection(connection, key_id, row, standing, provenances[key.op])):
                merged.skipped.append(Skipped(**key_to_json(key), reason=reason))
            else:
                changes[key_id] = row
            if key in missed and (standing or key_id in changes):
                connection.execute(delete(models.misses).where(rows.is_key(key, models.misses)))
        inherited = 0 if merged.revision else results.revision
        if changes or inherited:
            merged.revision = promotion.commit_revision(connection, changes, action, note, inherited)
        merged.promoted = len(changes)
        merged.new_trials = _add_new_trials(connection, results.trials)
    return merged


def _objection(
    connection: Connection, key_id: int, row: rows.Row, standing: rows.Row | None, current: Provenance | None
) -> str | None:
    if connection.scalar(
        _STOOD, {"key_id": key_id, "measured_at": row["measured_at"], "config": row["config"]}
    ):
        return "it stood here before, and was replaced or rolled back"
    return promotion.objection(row, standing, current) if standing else None


def _add_new_trials(connection: Connection, trials: Sequence[TrialData]) -> int:
    ids: dict[Key, int] = {}
    known: dict[int, set[str]] = defaultdict(set)
    added = 0
    for start in range(0, len(trials), 5000):
        new = []
        for trial in trials[start : start + 5000]:
            if (key := trial.key) not in ids:
                ids[key] = rows.key_id(connection, key)
                known[ids[key]].update(
                    connection.scalars(select(models.trials.c.uid).filter_by(key_id=ids[key]))
                )
            if trial.uid not in known[key_id := ids[key]]:
                known[key_id].add(trial.uid)
                new.append({**trial.row(), "key_id": key_id})
        if new:
            connection.execute(insert(models.trials), new)
        added += len(new)
    return added
