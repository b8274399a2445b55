"""The tables. Their names have a prefix, so that they can share a database with an application's own.

A row of `keys` is an operator, version, architecture, model and bucket. `trials` has each config that was
tried for a key, `winners` those that have stood for it, and `revisions` each change to them. `misses` has the
buckets that clients had no winner for, and `calls` their totals. `workers` has those of the last week, and
`claims` the buckets that they hold or have failed at.

JSON is kept as canonical text, which compares and indexes alike on every database. Times of day are
seconds since 1970.
"""

from sqlalchemy import (
    BigInteger,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
    text,
)

from tuner.spec.export import KEY_FIELDS

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "uq": "uq_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "ix": "ix_%(table_name)s_%(column_0_name)s",
    }
)
KEY_COLUMNS = KEY_FIELDS
_KEY_ORDER = ("op", "version", "exact", "arch", "ranges", "gpu")
_Id = BigInteger().with_variant(Integer, "sqlite")


def _key_columns() -> list[Column]:
    """`exact` and `ranges` are the two halves of a bucket; neighbours have the same `exact`."""
    return [Column(name, Integer if name == "version" else Text, nullable=False) for name in KEY_COLUMNS]


keys = Table(
    "tuner_keys",
    metadata,
    Column("id", _Id, primary_key=True),
    *_key_columns(),
    UniqueConstraint(*_KEY_ORDER),
    Index(None, "arch", "gpu"),
)

trials = Table(
    "tuner_trials",
    metadata,
    Column("id", _Id, primary_key=True),
    Column("key_id", ForeignKey(keys.c.id), nullable=False),
    Column("uid", Text, nullable=False),  # Travels with the trial, so that no database takes it twice.
    Column("measured_at", Double, nullable=False),
    Column("config", Text, nullable=False),
    Column("problem", Text, nullable=False),
    Column("outcome", Text, nullable=False),
    Column("source_hash", Text, nullable=False),
    Column("toolchain", Text, nullable=False),
    Column("time_us", Double),
    Column("error", Text),
    UniqueConstraint("key_id", "uid"),
    # This index and that of standing winners are partial on PostgreSQL too, by their migration. Saying so
    # here would make every reader import that dialect.
    Index("ix_tuner_trials_failed", "key_id", sqlite_where=text("outcome IN ('wrong_result', 'crash')")),
)

revisions = Table(
    "tuner_revisions",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("created_at", Double, nullable=False),
    Column("action", Text, nullable=False),
    Column("note", Text, nullable=False),
    Column("host", Text),
)

# A row stands from `revision` until `replaced_in`, the one column that is ever updated.
winners = Table(
    "tuner_winners",
    metadata,
    Column("id", _Id, primary_key=True),
    Column("key_id", ForeignKey(keys.c.id), nullable=False),
    Column("revision", ForeignKey(revisions.c.id), nullable=False, index=True),
    Column("replaced_in", ForeignKey(revisions.c.id), index=True),
    Column("measured_at", Double, nullable=False),
    Column("config", Text, nullable=False),
    Column("source_hash", Text, nullable=False),
    Column("toolchain", Text, nullable=False),
    Column("time_us", Double, nullable=False),
    Column("heuristic_us", Double),
    Column("floor_us", Double),
    Column("final", Text, nullable=False),
    Column("live", Text),
    UniqueConstraint("key_id", "revision", "source_hash"),
    Index(
        "ix_tuner_winners_standing",
        "key_id",
        "source_hash",
        unique=True,
        sqlite_where=text("replaced_in IS NULL"),
    ),
)

# Clients fill this table, so it is bounded, and does not grow `keys`.
misses = Table(
    "tuner_misses",
    metadata,
    Column("id", _Id, primary_key=True),
    *_key_columns(),
    Column("problem", Text, nullable=False),
    Column("calls", BigInteger, nullable=False),
    Column("time_us", Double, nullable=False),
    Column("seen_at", Double, nullable=False),
    UniqueConstraint(*_KEY_ORDER),
)

# This table has one row. Doubles count exactly up to 2**53, and unlike integers never overflow.
calls = Table(
    "tuner_calls",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("tuned", Double, nullable=False),
    Column("missed", Double, nullable=False),
)

workers = Table(
    "tuner_workers",
    metadata,
    Column("id", Text, primary_key=True),
    *(Column(name, Text, nullable=False) for name in ("host", "arch", "gpu", "state", "passed_over")),
    Column("tuned", Integer, nullable=False),
    Column("seen_at", Double, nullable=False),
)

claims = Table(
    "tuner_claims",
    metadata,
    Column("id", _Id, primary_key=True),
    *_key_columns(),
    Column("identity", Text, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("failures", Integer, nullable=False),
    Column("retry_at", Double, nullable=False),
    Column("worker", Text, index=True),  # Null while nobody holds it.
    Column("error", Text),
    UniqueConstraint(*_KEY_ORDER, "identity"),
)
