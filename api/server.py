"""Runs the service on uvicorn."""

import os
import socket
from collections.abc import Callable
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from typing import Any

import uvicorn
from uvicorn.supervisors import Multiprocess

from tuner.api.access import Access
from tuner.db.store import Store
from tuner.runtime.notices import warn_once
from tuner.spec import settings
from tuner.spec.errors import ReadOnlyError, TunerError


def serve(
    host: str, port: int, workers: int, open_reads: bool, db: str | None, ready: Callable[[str], None]
) -> None:
    """Serve until a signal ends it. `ready` gets the address once connections are accepted."""
    access = Access(settings.token(), settings.publish_token(), open_reads)
    access.check_host(host)
    _open(db).close()  # A database that cannot be used is reported here, not by each worker.
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(host, port))
        if workers > 1 and "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = stack.enter_context(TemporaryDirectory(prefix="tuner-"))
        config = uvicorn.Config(
            _Factory(db, access),
            factory=True,
            workers=workers,
            access_log=False,
            log_level="warning",
            proxy_headers=False,
            timeout_graceful_shutdown=10,
        )
        ready(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
        if workers > 1:
            Multiprocess(config, sockets=[listener]).run()
        else:
            uvicorn.Server(config).run([listener])


class _Factory:
    """Pickled to each worker, which builds its own app."""

    def __init__(self, db: str | None, access: Access) -> None:
        self._db, self._access = db, access

    def __call__(self) -> Any:
        from tuner.api.app import create_app

        return create_app(_open(self._db), self._access)


def _open(db: str | None) -> Store:
    try:
        return Store(db)
    except ReadOnlyError as error:
        warn_once("read-only", f"{error}. Until then, this service takes no misses or results.")
        return Store(db, "read")


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        raise TunerError(f"cannot listen on {host}:{port}: {error}") from None
    # Connections inherit this. Without it, a reply's body waits 40 ms for its header to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
