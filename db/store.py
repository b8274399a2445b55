"""Trials and winners, as a sweep reads and writes them."""

from collections.abc import Iterable
from dataclasses import replace

from sqlalchemy import ColumnElement, delete, exists, insert, select

from tuner.db import models, promotion, rows
from tuner.db.connection import Database
from tuner.db.models import keys
from tuner.spec.keys import distance, exact_text
from tuner.spec.records import Key, Trial, Winner


class Store(Database):
    """`Store()` opens TUNER_DB for writing, and `Store(url, "read")` any database for reading.

    Threads may share one; each process opens its own. Every failure is a `StorageError`.
    """

    def add_trials(self, key: Key, trials: Iterable[Trial]) -> list[Trial]:
        """Keep the trials, in one transaction, and return them with their ids."""
        trials = list(trials)
        if not trials:
            return []
        with self.writing() as connection:
            key_id = rows.key_id(connection, key)
            ids = connection.scalars(
                insert(models.trials).returning(models.trials.c.id, sort_by_parameter_order=True),
                [{**rows.trial_row(trial), "key_id": key_id} for trial in trials],
            )
            return [replace(trial, id=number) for trial, number in zip(trials, ids, strict=True)]

    def trials(self, key: Key) -> list[Trial]:
        """Oldest first, of any provenance."""
        query = select(models.trials).join(keys).where(rows.is_key(key)).order_by(models.trials.c.id)
        with self.reading() as connection:
            return [rows.trial_of(row) for row in connection.execute(query).mappings()]

    def trial(self, trial_id: int) -> tuple[Key, Trial] | None:
        if not 0 < trial_id < 2**63:
            return None
        query = select(models.trials, *rows.KEY).join(keys).where(models.trials.c.id == trial_id)
        with self.reading() as connection:
            row = connection.execute(query).mappings().first()
        return (rows.key_of(row), rows.trial_of(row)) if row else None

    def searched(self, **only: str | None) -> list[Key]:
        """The keys that have trials, by `op`, `arch` or `gpu`."""
        return self._searched(*rows.matching(**only))

    def neighbours(self, key: Key) -> list[Key]:
        """Other keys with trials that differ from `key` only in sizes or device, the most alike first."""
        found = self._searched(*rows.matching(op=key.op, version=key.version, exact=exact_text(key.bucket)))
        return sorted(
            (other for other in found if other != key),
            key=lambda other: (
                other.arch != key.arch,
                distance(other.bucket.ranges, key.bucket.ranges),
                other.gpu != key.gpu,
            ),
        )

    def winner(self, key: Key, revision: int | None = None) -> Winner | None:
        """The standing winner, or the one that stood at a revision."""
        return next(iter(self._winners(rows.is_key(key), promotion.standing_at(revision))), None)

    def winners(self, op: str | None = None, arch: str | None = None, gpu: str | None = None) -> list[Winner]:
        """The standing winners, in the order that their keys were first seen."""
        return self._winners(*rows.matching(op=op, arch=arch, gpu=gpu), promotion.standing_at(None))

    def promote(self, winner: Winner, over: Winner | None) -> Winner | None:
        """Make `winner` stand, as a new revision, and return it with that revision.

        `over` is the standing winner that the caller judged it against, as `winner()` returned it; it may
        have the same config. If another sweep has promoted since, `winner` must also have beaten that
        config in its final, or else nothing changes and the result is None.
        """
        row = rows.winner_row(winner)
        with self.writing() as connection:
            key_id = rows.key_id(connection, winner.key)
            standing = promotion.standing_row(connection, key_id)
            overtaken = standing and standing["revision"] != (over and over.revision)
            if standing and overtaken and promotion.objection(row, standing, winner.provenance):
                return None
            connection.execute(delete(models.misses).where(rows.is_key(winner.key, models.misses)))
            return replace(winner, revision=promotion.commit_revision(connection, {key_id: row}, "sweep"))

    def withdraw(self, key: Key, over: Winner | None = None) -> None:
        """Leave the key with no winner, as a new revision, unless another than `over` stands by now."""
        with self.writing() as connection:
            key_id = rows.key_id(connection, key)
            standing = promotion.standing_row(connection, key_id)
            if standing and (over is None or over.revision == standing["revision"]):
                promotion.commit_revision(connection, {key_id: None}, "sweep", "failed verification")

    def revision(self) -> int:
        """The latest revision; 0 before the first."""
        with self.reading() as connection:
            return promotion.head(connection)

    def _searched(self, *conditions: ColumnElement[bool]) -> list[Key]:
        query = select(*rows.KEY).where(*conditions, exists().where(models.trials.c.key_id == keys.c.id))
        with self.reading() as connection:
            return [rows.key_of(row) for row in connection.execute(query.order_by(keys.c.id)).mappings()]

    def _winners(self, *conditions: ColumnElement[bool]) -> list[Winner]:
        query = select(models.winners, *rows.KEY).join(keys).where(*conditions).order_by(keys.c.id)
        with self.reading() as connection:
            return [rows.winner_of(row) for row in connection.execute(query).mappings()]
