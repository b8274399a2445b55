"""Puts the service together."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tuner.api.access import BODY_WAIT_S, Access, body_limit, too_large
from tuner.api.catalog import Catalog
from tuner.api.dashboard import add_pages
from tuner.api.fleet_routes import add_fleet_routes
from tuner.api.metrics import Metrics
from tuner.api.rendering import error_page
from tuner.api.routes import add_routes
from tuner.api.routing import JSON, status_of
from tuner.db.documents import describe
from tuner.db.store import Store
from tuner.spec.errors import StorageError, TunerError
from tuner.spec.keys import compact
from tuner.spec.provenance import version

_FOR_PROGRAMS = ("/v1/", "/healthz", "/metrics", "/openapi.json")


def create_app(store: Store, access: Access) -> FastAPI:
    catalog = Catalog(store)
    metrics = Metrics(catalog)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        stop = threading.Event()
        threading.Thread(target=catalog.follow, args=(stop,), name="tuner-catalog", daemon=True).start()
        yield
        stop.set()
        store.close()

    # The interactive documentation pages would load their scripts from outside.
    app = _Service(
        title="cutedsl-tuner",
        version=version("cutedsl-tuner"),
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
    )
    add_routes(app, catalog, metrics)
    add_fleet_routes(app, catalog)
    add_pages(app, catalog, store, access)
    app.add_exception_handler(HTTPException, _explain)
    app.add_exception_handler(TunerError, _explain)
    app.add_exception_handler(RequestValidationError, _explain)
    app.add_middleware(_Gate, access=access, metrics=metrics)
    return app


class _Service(FastAPI):
    def openapi(self) -> dict[str, Any]:
        description = super().openapi()
        schemes = {scheme: {"type": "http", "scheme": scheme} for scheme in ("bearer", "basic")}
        description["components"]["securitySchemes"] = schemes
        description["security"] = [{scheme: []} for scheme in schemes]
        return description


class _Gate:
    """Admits a request before its body is read, holds the body to its limit, and counts the reply."""

    def __init__(self, app: ASGIApp, access: Access, metrics: Metrics) -> None:
        self._app, self._access, self._metrics = app, access, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def counted(message: Message) -> None:
            if "status" in message:
                self._metrics.requests(getattr(scope.get("route"), "path", "none"), message["status"]).inc()
            await send(message)

        try:
            self._access.admit(scope)
            if scope["method"] == "POST":
                receive = _limited(receive, body_limit(scope))
        except HTTPException as error:
            refusal = _reply(scope, error.status_code, error.detail, error.headers)
            return await refusal(scope, receive, counted)
        await self._app(scope, receive, counted)


def _limited(receive: Receive, limit: int) -> Receive:
    size, deadline = 0, asyncio.get_running_loop().time() + BODY_WAIT_S

    async def limited() -> Message:
        nonlocal size
        try:
            async with asyncio.timeout_at(deadline):
                message = await receive()
        except TimeoutError:
            raise HTTPException(408, f"the body did not arrive within {BODY_WAIT_S} s") from None
        if (size := size + len(message.get("body", b""))) > limit:
            raise too_large(limit)
        return message

    return limited


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _reply(request.scope, error.status_code, error.detail, error.headers)
    if isinstance(error, RequestValidationError):
        return _reply(request.scope, 422, describe(error.errors()))
    if isinstance(error, StorageError):  # Its message says where the database is, which is not for clients.
        logging.getLogger("tuner").warning("%s", error)
        return _reply(request.scope, 503, "the service cannot use its database: its log says why")
    assert isinstance(error, TunerError)
    return _reply(request.scope, status_of(error), str(error))


def _reply(scope: Scope, status: int, detail: str, headers: Any = None) -> Response:
    if scope["method"] == "GET" and not scope["path"].startswith(_FOR_PROGRAMS):
        return error_page(scope["path"], status, detail, headers)
    return Response(compact({"detail": detail}), status, headers, JSON)
