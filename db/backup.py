"""Copies a whole database, of either kind, to a SQLite file and back."""

import sqlite3
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from sqlalchemy import Connection, MetaData, delete, func, insert, select

from tuner.db import models
from tuner.db.connection import Database
from tuner.spec.errors import InputError

_SQLITE_HEADER = b"SQLite format 3\0"


def back_up(database: Database, target: Path) -> None:
    """Write one state of the database to a new or empty file, while others go on reading and writing."""
    database.check_present()
    with TemporaryDirectory(dir=target.parent, prefix=".tuner-") as folder, database.reading() as source:
        scratch = Path(folder, "backup.db")
        if database.is_sqlite:
            with closing(sqlite3.connect(scratch)) as exact:
                source.connection.driver_connection.backup(exact)  # type: ignore[union-attr]
        else:
            with Database(str(scratch.absolute())) as copy, copy.writing() as connection:
                _copy_rows(source, connection)
        scratch.replace(target)


def is_backup(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER


def restore(backup: Path, url: str | None, force: bool) -> str:
    """Make a database hold what the backup does, in one transaction, and return its name.

    Only `force` erases results.
    """
    with TemporaryDirectory(prefix="tuner-") as folder:
        with Database(str(backup.absolute()), "read") as original:
            if original.absent:
                raise InputError(f"{backup} is no backup: give a file that `tuner backup` wrote")
            back_up(original, scratch := Path(folder, "restored.db"))
        # Opening the copy for writing migrates a backup from an earlier release. The original stays as it is.
        with (
            Database(str(scratch)) as copy,
            Database(url) as database,
            copy.reading() as source,
            database.writing() as connection,
        ):
            if not force and connection.scalar(select(models.keys.c.id).limit(1)):
                raise InputError(f"{database.name} holds results, which this would erase: add --force")
            for table in reversed(models.metadata.sorted_tables):
                connection.execute(delete(table))
            _copy_rows(source, connection)
    return database.name


def _copy_rows(source: Connection, target: Connection) -> None:
    """The source may have an older schema, so its own tables say which columns there are."""
    found = MetaData()
    found.reflect(source, only=lambda name, _: name in models.metadata.tables)
    for table in models.metadata.sorted_tables:
        if table.name not in found.tables:
            continue
        query = select(found.tables[table.name]).execution_options(yield_per=2000)
        for batch in source.execute(query).mappings().partitions():
            target.execute(insert(table), [dict(row) for row in batch])
        if target.dialect.name == "postgresql" and (serial := table.autoincrement_column) is not None:
            # The rows came with their ids, so the sequence must be moved past them.
            sequence = func.pg_get_serial_sequence(table.name, serial.name)
            target.execute(select(func.setval(sequence, func.coalesce(func.max(serial), 0) + 1, False)))
