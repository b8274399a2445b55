"""A connection to a SQLite file in WAL mode, which lasts for one transaction.

SQLite keeps a log and its index beside the file while any connection is open. A connection that stayed open
would go on using a file that had been replaced, and its log would be applied to the new file.
"""

import fcntl
import os
import sqlite3
import struct
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

LOCK_WAIT_S = 120
_INDEX_WAIT_S = 5
_INDEX_NOT_READY = (sqlite3.SQLITE_READONLY_RECOVERY, sqlite3.SQLITE_READONLY_CANTINIT)
_SHARED_LOCK_START, _SHARED_LOCK_BYTES = (1 << 30) + 2, 510
"""The bytes of a database file that SQLite's readers lock, as its file format lays down."""


def can_write(path: Path) -> bool:
    return all(os.access(one, os.W_OK, effective_ids=True) for one in (path, path.parent))


def log_files(path: Path) -> tuple[Path, Path]:
    return Path(f"{path}-wal"), Path(f"{path}-shm")


class FileConnection(sqlite3.Connection):
    """A user who may not write the file creates nothing beside it, as the owner could not write to that."""

    def __init__(self, path: Path, writing: bool) -> None:
        self._path, self._immutable = path.resolve(), False
        self._lock: BinaryIO | None = None
        options = "mode=rw"
        if not can_write(self._path):
            self._keep_log_in_place()
            log, index = log_files(self._path)
            logged = log.exists() and (index.exists() or log.stat().st_size > 0)
            self._immutable = not (logged or Path(f"{self._path}-journal").exists())
            options = "mode=ro&immutable=1" if self._immutable else "mode=ro&readonly_shm=1"
        self._opened = self._state()
        address = f"{self._path.as_uri()}?{options}"
        super().__init__(address, LOCK_WAIT_S, isolation_level=None, check_same_thread=False, uri=True)
        self.execute("PRAGMA foreign_keys = ON" if writing else "PRAGMA query_only = ON")

    def begin_reading(self) -> None:
        """The first writer to open the file builds the log's index anew.

        SQLite refuses a reader who comes just before that and may not build it, and does not let it wait.
        """
        self.execute("BEGIN")
        deadline = time.monotonic() + _INDEX_WAIT_S
        while True:
            try:
                self.execute("PRAGMA schema_version").fetchall()  # Only the first read can be refused.
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode not in _INDEX_NOT_READY or time.monotonic() > deadline:
                    raise
            time.sleep(0.001)

    def check_in_place(self) -> None:
        """Raise if the transaction that has just ended cannot be trusted, as the file changed under it."""
        if self._state() != self._opened:
            raise OSError("its file was replaced or rewritten meanwhile: try again")

    def close(self) -> None:
        super().close()
        if self._lock:
            self._lock.close()

    def _state(self) -> tuple[int, ...]:
        found = self._path.stat()
        return found.st_dev, found.st_ino, found.st_mtime_ns if self._immutable else 0

    def _keep_log_in_place(self) -> None:
        """While a reader's lock is held, a writer that closes neither empties its log nor removes it."""
        self._lock = self._path.open("rb")
        request = struct.pack("hhqqi4x", fcntl.F_RDLCK, 0, _SHARED_LOCK_START, _SHARED_LOCK_BYTES, 0)
        # Unlike a plain lock, this kind outlasts another thread's closing of the file. Only Linux has it.
        with suppress(OSError, AttributeError):
            fcntl.fcntl(self._lock, fcntl.F_OFD_SETLKW, request)
