"""Keys, trials, revisions, winners and misses."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_ID = sa.BigInteger().with_variant(sa.Integer, "sqlite")
_KEY_ORDER = ("op", "version", "exact", "arch", "ranges", "gpu")


def _required(kind: type[sa.types.TypeEngine], *names: str) -> list[sa.Column]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _key() -> list[sa.Column]:
    return [
        *_required(sa.Text, "op"),
        *_required(sa.Integer, "version"),
        *_required(sa.Text, "arch", "gpu", "exact", "ranges"),
    ]


def upgrade() -> None:
    op.create_table(
        "tuner_keys", sa.Column("id", _ID, primary_key=True), *_key(), sa.UniqueConstraint(*_KEY_ORDER)
    )
    op.create_index("ix_tuner_keys_arch", "tuner_keys", ["arch", "gpu"])
    op.create_table(
        "tuner_trials",
        sa.Column("id", _ID, primary_key=True),
        sa.Column("key_id", _ID, sa.ForeignKey("tuner_keys.id"), nullable=False),
        *_required(sa.Text, "uid"),
        *_required(sa.Double, "measured_at"),
        *_required(sa.Text, "config", "problem", "outcome", "source_hash", "toolchain"),
        sa.Column("time_us", sa.Double),
        sa.Column("error", sa.Text),
        sa.UniqueConstraint("key_id", "uid"),
    )
    op.create_table(
        "tuner_revisions",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        *_required(sa.Double, "created_at"),
        *_required(sa.Text, "action", "note"),
    )
    op.create_table(
        "tuner_winners",
        sa.Column("id", _ID, primary_key=True),
        sa.Column("key_id", _ID, sa.ForeignKey("tuner_keys.id"), nullable=False),
        sa.Column("revision", sa.Integer, sa.ForeignKey("tuner_revisions.id"), nullable=False, index=True),
        sa.Column("replaced_in", sa.Integer, sa.ForeignKey("tuner_revisions.id"), index=True),
        *_required(sa.Double, "measured_at"),
        *_required(sa.Text, "config", "source_hash", "toolchain"),
        *_required(sa.Double, "time_us"),
        sa.Column("heuristic_us", sa.Double),
        sa.Column("floor_us", sa.Double),
        *_required(sa.Text, "final"),
        sa.UniqueConstraint("key_id", "revision"),
    )
    standing = sa.text("replaced_in IS NULL")
    op.create_index(
        "ix_tuner_winners_standing",
        "tuner_winners",
        ["key_id"],
        unique=True,
        sqlite_where=standing,
        postgresql_where=standing,
    )
    op.create_table(
        "tuner_misses",
        sa.Column("id", _ID, primary_key=True),
        *_key(),
        *_required(sa.Text, "problem"),
        *_required(sa.BigInteger, "calls"),
        *_required(sa.Double, "time_us", "seen_at"),
        sa.UniqueConstraint(*_KEY_ORDER),
    )
