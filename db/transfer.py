"""Reads a database's winners and trials out as an export, for a file or a push."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

from sqlalchemy import ColumnElement, Connection, literal, select, text

from tuner.db import models, promotion, rows
from tuner.db.connection import Database
from tuner.db.models import keys
from tuner.db.serving import OF_FAILED_CONFIGS
from tuner.spec import export as codec
from tuner.spec.records import Key

Selection = Sequence[Sequence[ColumnElement[bool]]]
"""Which keys to export: a list of conditions for each query that is to be run."""


def selection(wanted: Iterable[Key] | None = None, **only: str | None) -> Selection:
    """The `wanted` keys, or else those that match `only`."""
    return [rows.matching(**only)] if wanted is None else [[rows.is_key(key)] for key in wanted]


def winner_items(connection: Connection, selected: Selection, brief: bool = False) -> Iterator[codec.Item]:
    """The standing winners, in an order that an import into an empty database keeps."""
    columns = rows.columns(connection, models.winners, codec.WINNER_FIELDS)
    if brief:
        columns[codec.WINNER_FIELDS.index("final")] = literal(codec.NO_FINAL)
    query = select(*columns).join_from(models.winners, keys).where(promotion.standing_at(None))
    query = query.order_by(keys.c.id, models.winners.c.measured_at).execution_options(yield_per=500)
    write = codec.item_writer(codec.WINNER_FIELDS)
    for conditions in selected:
        yield from (("winners", write(row)) for row in connection.execute(query.where(*conditions)))


def trial_items(
    connection: Connection, selected: Selection, which: Literal["all", "of failed configs"]
) -> Iterator[codec.Item]:
    columns = rows.columns(connection, models.trials, codec.TRIAL_FIELDS)
    query = select(*columns).join_from(models.trials, keys)
    query = query.order_by(models.trials.c.id).execution_options(yield_per=500)
    if which != "all":
        query = query.where(text(OF_FAILED_CONFIGS))
    write = codec.item_writer(codec.TRIAL_FIELDS)
    for conditions in selected:
        yield from (("trials", write(row)) for row in connection.execute(query.where(*conditions)))


def export(
    database: Database,
    write: Callable[[str], object],
    *,
    trials: bool = False,
    brief: bool = False,
    wanted: Iterable[Key] | None = None,
    **only: str | None,
) -> dict[str, int]:
    """Write the document, and return the revision and the counts. `brief` leaves the finals empty.

    Even without `trials` it has those of failed configs, so that no reader runs a config that is wrong.
    """
    selected, counts = selection(wanted, **only), Counter(winners=0, trials=0)

    def items(connection: Connection) -> Iterator[codec.Item]:
        tried = trial_items(connection, selected, "all" if trials else "of failed configs")
        for part in (winner_items(connection, selected, brief), tried):
            for name, item in part:
                counts[name] += 1
                yield name, item

    with database.reading() as connection:
        revision = promotion.head(connection)
        for piece in codec.document(revision, items(connection)):
            write(piece)
    return {"revision": revision, **counts}
