"""The endpoints that programs use: lookups, snapshots, misses, results and monitoring."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import FastAPI, Header, Query, Request, Response
from fastapi.responses import PlainTextResponse
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST

from tuner.api import schemas
from tuner.api.catalog import Catalog
from tuner.api.intake import Intake
from tuner.api.metrics import Metrics
from tuner.api.routing import (
    JSON,
    AcceptEncoding,
    Filter,
    Host,
    RevisionNumber,
    errors,
    json_reply,
    status_of,
)
from tuner.db import misses
from tuner.db.documents import Merged, Results
from tuner.db.merging import merge
from tuner.runtime.devices import find_device
from tuner.runtime.staleness import provenances_here
from tuner.spec.choice import MAX_CALLS
from tuner.spec.errors import InputError
from tuner.spec.gpus import model_name
from tuner.spec.keys import compact
from tuner.spec.settings import MAX_REVISION

_TEXT = {"in": "query", "schema": {"type": "string"}}
_LOOKUP_PARAMETERS = [
    {**_TEXT, "name": "op", "required": True},
    {**_TEXT, "name": "arch", "description": "Like sm_90a, or cpu. A known GPU needs none."},
    {**_TEXT, "name": "gpu", "description": "The model. With neither, the service's own device."},
    {
        "name": "shape",
        "in": "query",
        "style": "form",
        "explode": True,
        "description": "The operator's fields, each as a parameter of its own: rows=4096&k=2048.",
        "schema": {"type": "object", "additionalProperties": {"type": "string"}},
    },
]


class _DirectRoute(APIRoute):
    """For an endpoint that takes the request and returns a response, so that FastAPI has nothing to add.

    Its usual handler would parse the query string a second time, even though no parameter is declared.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        return self.endpoint


def add_routes(app: FastAPI, catalog: Catalog, metrics: Metrics) -> None:
    """Lookups and snapshots are encoded once and sent as bytes; their models are there for OpenAPI."""
    intake = Intake(catalog.database)

    async def lookup(request: Request) -> Response:
        """The config for one problem on one device."""
        source, body = catalog.view.answer_query(request.scope["query_string"])
        metrics.lookups(source).inc()
        return Response(body, media_type=JSON)

    app.router.add_api_route(
        "/v1/lookup",
        lookup,
        response_model=schemas.ChoiceData,
        responses=errors(404),
        openapi_extra={"parameters": _LOOKUP_PARAMETERS},
        route_class_override=_DirectRoute,
    )

    @app.post("/v1/lookup", response_model=schemas.Answers, responses=errors(413, 415))
    def lookup_batch(batch: schemas.Queries) -> Response:
        """Many lookups at one revision. A query that fails does not fail the others."""
        view, results = catalog.view, []
        for query in batch.queries:
            try:
                source, body = view.answer(query.op, query.arch, query.gpu, query.shape)
                metrics.lookups(source).inc()
            except InputError as error:
                body = compact({"detail": str(error), "status": status_of(error)}).encode()
            results.append(body)
        content = b'{"revision":%d,"results":[%s]}' % (view.snapshot.revision, b",".join(results))
        return Response(content, media_type=JSON)

    @app.get(
        "/v1/snapshot",
        response_model=schemas.SnapshotData,
        responses={304: {"description": "It still has this ETag."}, **errors(404, 503)},
    )
    def snapshot(
        arch: str | None = None,
        gpu: str | None = None,
        revision: RevisionNumber = None,
        if_none_match: Annotated[str, Header()] = "",
        accept_encoding: AcceptEncoding = "",
    ) -> Response:
        """The winners that stand at a revision: all, an architecture's, or those that can serve one model."""
        device = find_device(arch, gpu, may_load_torch=False) if arch or gpu else None
        packed = catalog.packed(
            device.arch if device else None, device.name if device and gpu else None, revision
        )
        return packed.response(if_none_match, accept_encoding)

    @app.get("/v1/misses", response_model=schemas.MissList, responses=errors(503))
    def list_misses(gpu: Filter = None) -> Response:
        """The buckets that clients had no winner for."""
        found = [miss.to_json() for miss in misses.stored_misses(catalog.database, gpu and model_name(gpu))]
        return json_reply({"misses": found})

    @app.post("/v1/misses", responses=errors(413, 415, 503))
    async def report_misses(
        report: schemas.MissReport,
        tuned_calls: Annotated[int, Query(ge=0, le=MAX_CALLS, description="Since the last report.")] = 0,
        revision: Annotated[
            int | None, Query(ge=0, le=MAX_REVISION, description="The one that missed.")
        ] = None,
    ) -> schemas.Accepted:
        """Add calls to the counts of misses. Needs the client token, if the service has one."""
        await intake.add(misses.Report([data.miss for data in report.misses], tuned_calls, revision))
        return schemas.Accepted(accepted=len(report.misses))

    @app.post("/v1/results", responses=errors(413, 415, 503))
    def publish(results: Results, host: Host, force: bool = False) -> Merged:
        """Add trials and promote winners, as `tuner import` does. Needs the publish token."""
        merged = merge(catalog.database, results.as_rows(), provenances_here, "push", force=force, host=host)
        catalog.catch_up()
        return merged

    @app.get("/healthz", openapi_extra={"security": []})
    async def health() -> schemas.Health:
        """Needs no token."""
        revision = catalog.view.snapshot.revision
        return schemas.Health(status="ok" if catalog.reachable else "degraded", revision=revision)

    @app.get("/metrics", response_class=PlainTextResponse, responses=errors())
    def prometheus() -> Response:
        return Response(metrics.text(), media_type=CONTENT_TYPE_LATEST)
