"""Merges another database's results into this one: for an import, a push or a pull."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import chain

from sqlalchemy import Connection, delete, insert, select

from tuner.db import models, promotion, rows
from tuner.db.connection import Database
from tuner.db.documents import DISPROVED, KeyedRow, Merged, ResultRows, Skipped
from tuner.db.entries import read_failures
from tuner.db.models import keys
from tuner.db.promotion import Place
from tuner.spec.entry import FAILURES, Entry, failures_by_family
from tuner.spec.errors import InputError
from tuner.spec.keys import key_to_json
from tuner.spec.records import Key, Provenance


def merge(
    database: Database,
    results: ResultRows,
    current: Callable[[str], Collection[Provenance]],
    action: str,
    note: str = "",
    force: bool = False,
    host: str | None = None,
) -> Merged:
    """In one transaction: add the trials, withdraw what they disprove, and promote what has earned it.

    `current` gives the provenances of an operator here. An empty database takes on the revision of the
    results, so that it answers a pin as they do.
    """
    if len({(key, row["source_hash"]) for key, row in results.winners}) < len(results.winners):
        raise InputError("two winners are given for one bucket, GPU and source hash: keep one")
    provenances = {op: current(op) for op in {winner.key.op for winner in results.winners}}
    with database.writing() as connection:
        merged = Merged(revision=promotion.head(connection))
        key_ids = rows.key_ids(connection, (one.key for one in chain(results.winners, results.trials)))
        merged.new_trials = _add_new_trials(connection, results.trials, key_ids)
        judge = _Judge(connection, force)
        for key in dict.fromkeys(key for key, row in results.trials if row["outcome"] in FAILURES):
            judge.withdraw_disproved(key)
        missed = {rows.key_of(row) for row in connection.execute(select(models.misses)).mappings()}
        for batch in rows.batches(results.winners):
            judge.load(key_ids[key] for key, _ in batch)
            for key, row in batch:
                standing = judge.standing(key_id := key_ids[key])
                same = standing.get(row["source_hash"])
                if same and all(same[name] == row[name] for name in row):
                    merged.unchanged += 1
                elif reason := judge.admit(key, key_id, row, standing, provenances[key.op]):
                    merged.skipped.append(Skipped(**key_to_json(key), reason=reason))
                    if not standing:
                        continue
                if key in missed:
                    connection.execute(delete(models.misses).where(rows.is_key(key, models.misses)))
        inherited = 0 if merged.revision else results.revision
        if judge.changes or inherited:
            merged.revision = promotion.commit_revision(
                connection, judge.changes, action, note, at_least=inherited, host=host
            )
        merged.promoted = sum(map(bool, judge.changes.values()))
        merged.withdrawn = len(judge.changes) - merged.promoted
    return merged


class _Judge:
    """Gathers the changes of one merge. It writes none, so the winners that it has read stay current."""

    def __init__(self, connection: Connection, force: bool) -> None:
        self._connection, self._force = connection, force
        self._failures = failures_by_family(read_failures(connection))
        self._stored: dict[int, list[rows.Row]] = {}
        """Every winner, standing or replaced, of each key that was loaded last."""
        self.changes: dict[Place, rows.Row | None] = {}

    def withdraw_disproved(self, key: Key) -> None:
        """A wrong result on one model speaks against the winners of its whole architecture."""
        bucket = rows.matching(**{**rows.key_row(key), "gpu": None})
        query = select(models.winners, *rows.KEY).join(keys).where(*bucket, promotion.standing_at(None))
        for row in self._connection.execute(query).mappings():
            if self._is_disproved(row):
                self.changes[Place(row["key_id"], row["source_hash"])] = None

    def load(self, key_ids: Iterable[int]) -> None:
        """Read the winners of the keys that `standing` and `admit` are about to be asked about."""
        self._stored = {key_id: [] for key_id in key_ids}
        query = select(models.winners).where(models.winners.c.key_id.in_(list(self._stored)))
        for row in self._connection.execute(query).mappings():
            self._stored[row["key_id"]].append(row)

    def standing(self, key_id: int) -> dict[str, rows.Row]:
        """The key's winners by source hash, without those that this merge has withdrawn or replaced."""
        return {
            row["source_hash"]: row
            for row in self._stored[key_id]
            if row["replaced_in"] is None and Place(key_id, row["source_hash"]) not in self.changes
        }

    def admit(
        self,
        key: Key,
        key_id: int,
        row: rows.Row,
        standing: dict[str, rows.Row],
        current: Collection[Provenance],
    ) -> str | None:
        """Promote the newcomer, or say why not."""
        if self._failures and self._is_disproved({**rows.key_row(key), **row}):
            return DISPROVED
        # An operator's implementations have different source hashes, and yet compete for its calls.
        siblings = {one.source_hash for one in current}
        codes = siblings if row["source_hash"] in siblings else {row["source_hash"]}
        rivals = [standing[code] for code in codes if code in standing]
        if self._force:
            newer = (one for one in rivals if one["measured_at"] >= row["measured_at"])
            self.changes |= {Place(key_id, one["source_hash"]): None for one in newer}
        elif self._stood_before(key_id, row):
            return "it stood here before, and was replaced or rolled back"
        elif rivals:
            serving = max(rivals, key=lambda one: one["measured_at"])
            if reason := promotion.objection(row, serving, current):
                return reason
        self.changes[Place(key_id, row["source_hash"])] = row
        return None

    def _stood_before(self, key_id: int, row: rows.Row) -> bool:
        return any(
            (one["measured_at"], one["config"]) == (row["measured_at"], row["config"])
            for one in self._stored[key_id]
            if one["replaced_in"] is not None
        )

    def _is_disproved(self, row: rows.Row) -> bool:
        winner = Entry._make(row[name] for name in Entry._fields)
        return any(failure.disproves(winner) for failure in self._failures.get(winner.family, ()))


def _add_new_trials(connection: Connection, trials: Sequence[KeyedRow], key_ids: Mapping[Key, int]) -> int:
    """Store the trials whose uid their key does not have yet, and return how many those were."""
    table, uids = models.trials, defaultdict[int, set[str]](set)
    for batch_ids in rows.batches(list({key_ids[key] for key, _ in trials})):
        query = select(table.c.key_id, table.c.uid).where(table.c.key_id.in_(batch_ids))
        for key_id, uid in connection.execute(query):
            uids[key_id].add(uid)
    added = 0
    for batch in rows.batches(trials):
        new = []
        for key, row in batch:
            if row["uid"] not in uids[key_id := key_ids[key]]:
                uids[key_id].add(row["uid"])
                new.append({**row, "key_id": key_id})
        if new:
            connection.execute(insert(table), new)
        added += len(new)
    return added
