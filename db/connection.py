"""Opens a database, checks or migrates its schema, and hands out transactions."""

from __future__ import annotations

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, Self

from sqlalchemy import URL, Connection, Engine, NullPool, StaticPool, create_engine, inspect, make_url, text
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError

from tuner.db.models import metadata
from tuner.db.schemas import SCHEMA, SCHEMAS, VERSION_TABLE
from tuner.db.sqlite_file import FileConnection, can_write, log_files
from tuner.spec import settings
from tuner.spec.errors import InputError, ReadOnlyError, StorageError

Mode = Literal["read", "write", "migrate"]

_WRITERS_LOCK = 0x74756E6572
"""The key of the PostgreSQL advisory lock that every writer takes. It spells `tuner` in ASCII."""
_alembic_lock = threading.Lock()  # Alembic keeps its context in module globals.


class Database:
    """A reader never creates or changes anything, and sees a missing SQLite file as an empty database.

    A writer creates and migrates a SQLite file; only the mode `migrate` does that to a server.
    """

    def __init__(self, url: str | None = None, mode: Mode = "write") -> None:
        self._url = _parse(url or settings.database_url())
        self._path = Path(str(self._url.database)) if self._url.get_backend_name() == "sqlite" else None
        self._mode = mode
        self._writer = threading.Lock()  # Waiting threads queue here, and leave the connections to readers.
        self.name = str(self._path or self._url.set(query={}))
        """The database as messages name it, without its password."""
        self.absent = False
        """Whether this is a reader of a database that no writer has made yet."""
        self.schema = SCHEMA
        """The database's schema, which for a reader may be older than this release's."""
        with self._explained():
            self._engine = self._open_sqlite(self._path) if self._path else self._open_server()
        try:
            self._check_schema()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def is_sqlite(self) -> bool:
        return self._path is not None

    @property
    def has_fleet_tables(self) -> bool:
        """Whether it records workers and calls, which a reader's older schema may not."""
        return self.schema >= "0003"

    def check_present(self) -> None:
        """For the commands that must not take a missing database as an empty one."""
        if self.absent:
            raise InputError(f"there is no database at {self.name}: run a sweep first, or set TUNER_DB")

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """A transaction that sees one state of the database throughout."""
        with self._connected() as connection:
            if isinstance(driver := connection.connection.driver_connection, FileConnection):
                driver.begin_reading()
            elif not self._path:
                connection.execution_options(isolation_level="REPEATABLE READ", postgresql_readonly=True)
            yield connection

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """A transaction that has the database to itself among writers, so revisions commit in order."""
        if self._mode == "read":
            raise ReadOnlyError(f"the database {self.name} is open read-only")
        with self._writer, self._connected() as connection:
            if self._path:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_WRITERS_LOCK})")
            yield connection
            connection.commit()

    @contextmanager
    def _connected(self) -> Iterator[Connection]:
        with self._explained(), self._engine.connect() as connection:
            driver = connection.connection.driver_connection
            connection.info["schema"] = self.schema
            yield connection
            if isinstance(driver, FileConnection):
                driver.check_in_place()

    def _open_sqlite(self, path: Path) -> Engine:
        writing = self._mode != "read"
        if not path.exists():
            if not writing:
                return self._open_empty()
            path.parent.mkdir(parents=True, exist_ok=True)
            sqlite3.connect(path).close()
        elif writing:
            _check_writable(path)
        return create_engine(
            "sqlite://",
            creator=lambda: FileConnection(path, writing),
            poolclass=NullPool,
            hide_parameters=True,
        )

    def _open_empty(self) -> Engine:
        self.absent = True
        engine = create_engine("sqlite://", poolclass=StaticPool, connect_args={"check_same_thread": False})
        metadata.create_all(engine)
        return engine

    def _open_server(self) -> Engine:
        try:
            return create_engine(
                self._url.update_query_dict({"connect_timeout": "10", **self._url.query}),
                # A pooler such as PgBouncer may run each transaction on another connection to the server.
                connect_args={"prepare_threshold": None} if self._url.get_driver_name() == "psycopg" else {},
                pool_pre_ping=True,
                hide_parameters=True,
            )
        except (ImportError, ArgumentError) as error:
            raise StorageError(
                f"no driver for {self._url.drivername} ({error}): install this package's `postgres` extra"
            ) from None

    def _check_schema(self) -> None:
        if self.absent or (found := self._schema()) == SCHEMA:
            return
        if self._mode == "migrate" or (self._mode == "write" and self._path):
            self._migrate()
        elif found and self._mode == "read":
            self.schema = found
        elif found is None and self._path:
            self.close()
            self._engine = self._open_empty()
        else:
            state = f"has the older schema {found}" if found else "has no tuning tables"
            raise StorageError(f"the database {self.name} {state}: run `tuner migrate`")

    def _schema(self) -> str | None:
        with self.reading() as connection:
            if not inspect(connection).has_table(VERSION_TABLE):
                return None
            found = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
        if found not in (None, *SCHEMAS):
            raise StorageError(
                f"the database {self.name} is from a newer release (schema {found!r:.40}): upgrade this one"
            )
        return found

    def _migrate(self) -> None:
        from alembic import command, config
        from filelock import FileLock

        if self._path:
            # Changing the journal mode does not wait for other connections, hence a lock of our own.
            with self._explained(), FileLock(f"{self._path}.lock"), self._engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")
        with _alembic_lock, self.writing() as connection:
            setup = config.Config(attributes={"connection": connection})
            setup.set_main_option("script_location", "tuner:migrations")
            command.upgrade(setup, SCHEMA)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (DBAPIError, PoolTimeoutError, OSError, sqlite3.Error) as error:
            cause = str(getattr(error, "orig", error)).strip().partition("\n")[0]
            raise StorageError(f"cannot use the database {self.name}: {cause}") from None


def _check_writable(path: Path) -> None:
    if not can_write(path.resolve()):
        raise ReadOnlyError(f"the database {path} is read-only: allow writing, or set TUNER_DB")
    for file in log_files(path.resolve()):
        # A file that another process removes meanwhile also seems unwritable, hence the second look.
        if file.exists() and not can_write(file) and file.exists():
            raise ReadOnlyError(f"the database {path} is read-only, as {file} is: allow writing to that")


def _parse(given: str) -> URL:
    """A SQLAlchemy URL, or the path of a SQLite file. Messages never quote it, as it may hold a password."""
    advice = "give a file's path like ./NAME, sqlite:///PATH or postgresql://USER:PASSWORD@HOST/NAME"
    if settings.is_connection_string(given):
        raise InputError(f"the database looks like a connection string with no scheme: {advice}")
    try:
        url = make_url(given) if ":/" in given else URL.create("sqlite", database=given)
    except (ArgumentError, ValueError):
        raise InputError(f"the database URL is malformed: {advice}") from None
    if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
        return URL.create("sqlite", database=str(Path(str(url.database)).expanduser().absolute()))
    if "@" in f"{url.host}{url.database}":
        raise InputError("the database URL is malformed: write an @ in its password as %40")
    if url.drivername in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() == "postgresql":
        return url
    raise InputError(f"the database URL names neither a SQLite file nor PostgreSQL: {advice}")
