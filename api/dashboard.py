"""The pages for people."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Request
from fastapi.responses import HTMLResponse

from tuner.api import comparison, evidence, overview, rendering
from tuner.api.access import Access
from tuner.api.advice import Adviser
from tuner.api.catalog import Catalog, View
from tuner.api.rendering import Part
from tuner.api.routing import NO_NUL, RevisionNumber
from tuner.db import history, misses, workers
from tuner.db.store import Store
from tuner.db.workers import SeenWorker, Setback
from tuner.spec import gpus
from tuner.spec.choice import Miss
from tuner.spec.entry import Entry
from tuner.spec.errors import StorageError, UnknownRevisionError
from tuner.spec.export import KEY_FIELDS
from tuner.spec.keys import read_key
from tuner.spec.records import Key
from tuner.spec.settings import MAX_REVISION

_FAMILIES, _PREVIEW, _GROUPS, _REVISIONS, _ROWS = 6, 3, 12, 10, 200
"""How many of each a page lists."""
Text = Annotated[str, Query(pattern=NO_NUL)]
PageNumber = Annotated[int, Query(ge=1)]


class _Scope:
    """The filters in a page's address, spelled as the database spells them."""

    def __init__(self, op: Text = "", arch: Text = "", gpu: Text = "") -> None:
        given = {"op": op, "arch": arch and gpus.read_arch(arch), "gpu": gpus.model_name(gpu)}
        self.fields = {name: value for name, value in given.items() if value}

    @property
    def label(self) -> str:
        shown = [value for name, value in self.fields.items() if name != "arch" or "gpu" not in self.fields]
        return f" ({', '.join(shown)})" if shown else ""

    def holds(self, keyed: Key | Entry | overview.Group) -> bool:
        return all(getattr(keyed, name) == value for name, value in self.fields.items())


Scope = Annotated[_Scope, Depends()]


@dataclass(frozen=True)
class _Fleet:
    """What clients and workers have reported. The winners' pages do without it if the database is down."""

    known: bool = False
    misses: list[Miss] = field(default_factory=list)
    workers: list[SeenWorker] = field(default_factory=list)
    setbacks: dict[Key, Setback] = field(default_factory=dict)
    tuned_share: float | None = None

    @property
    def tuning(self) -> dict[Key, str]:
        return {one.bucket: one.host for one in self.workers if one.bucket and one.is_live}


def add_pages(app: FastAPI, catalog: Catalog, store: Store, access: Access) -> None:
    pages = APIRouter(default_response_class=HTMLResponse, include_in_schema=False)

    def page_of(template: str, view: View | None = None, **context: Any) -> HTMLResponse:
        """`view` is the one that the page shows, as a newer revision may have come since."""
        return rendering.page(template, revision=(view or catalog.view).snapshot.revision, **context)

    def adviser(request: Request) -> Adviser:
        secure = request.headers.get("x-forwarded-proto") == "https"
        url = request.base_url.replace(scheme="https") if secure else request.base_url
        return Adviser(str(url).rstrip("/"), access, store)

    def read_fleet() -> _Fleet:
        return _Fleet(
            known=True,
            misses=misses.stored_misses(store),
            workers=workers.seen_workers(store),
            setbacks=workers.setbacks(store),
            tuned_share=misses.reported_calls(store).tuned_share,
        )

    @pages.get("/")
    def winners(request: Request, wanted: Scope, page: PageNumber = 1, every: bool = False) -> HTMLResponse:
        # An address with an operator chooses the group to show in detail, and filters nothing.
        scope = _Scope() if "op" in wanted.fields else wanted
        view = catalog.view
        groups = [group for group in view.groups if scope.holds(group)]
        chosen = next(filter(wanted.holds, groups), None)
        part = Part.of(overview.families(chosen.entries) if chosen else [], page, _FAMILIES)
        sizes = overview.measured_sizes(store, [entry for entries in part.items for entry in entries])
        versions = {entry.version for entry in chosen.entries} if chosen else set()
        try:
            fleet = read_fleet()
        except StorageError:
            fleet = _Fleet()
        missed, stale = [miss for miss in fleet.misses if scope.holds(miss.key)], _stale(groups)
        return page_of(
            "dashboard.html",
            view,
            scope=scope,
            groups=groups,
            listed=[one for place, one in enumerate(groups) if every or place < _GROUPS or one is chosen],
            chosen=chosen,
            part=part,
            families=[overview.shown_family(entries, sizes, len(versions) > 1) for entries in part.items],
            fleet=fleet,
            previews=scope is wanted,
            misses=Part.of(missed, 1, _PREVIEW),
            stale=Part.of(stale, 1, _PREVIEW),
            workers=Part.of(fleet.workers, 1, _PREVIEW),
            miss_advice=adviser(request).sweeps("--misses", (miss.key for miss in missed[:_PREVIEW])),
            stale_advice=adviser(request).sweeps("--stale", (entry.key for entry in stale[:_PREVIEW])),
        )

    @pages.get("/misses")
    def list_misses(request: Request, scope: Scope, page: PageNumber = 1) -> HTMLResponse:
        fleet = read_fleet()
        part = Part.of([miss for miss in fleet.misses if scope.holds(miss.key)], page, _ROWS)
        advice = adviser(request).sweeps("--misses", (miss.key for miss in part.items))
        return page_of("misses.html", scope=scope, part=part, fleet=fleet, advice=advice)

    @pages.get("/stale")
    def list_stale(request: Request, scope: Scope, page: PageNumber = 1) -> HTMLResponse:
        view = catalog.view
        part = Part.of(_stale(list(filter(scope.holds, view.groups))), page, _ROWS)
        advice = adviser(request).sweeps("--stale", (entry.key for entry in part.items))
        return page_of("stale.html", view, scope=scope, part=part, fleet=read_fleet(), advice=advice)

    @pages.get("/workers")
    def list_workers(request: Request, page: PageNumber = 1) -> HTMLResponse:
        part = Part.of(workers.seen_workers(store), page, _ROWS)
        return page_of("workers.html", part=part, advice=[adviser(request).worker()])

    @pages.get("/revisions")
    def list_revisions(
        request: Request,
        scope: Scope,
        number: RevisionNumber = None,
        before: RevisionNumber = None,
        page: PageNumber = 1,
    ) -> HTMLResponse:
        if number is None:
            found = history.history(store, _REVISIONS + 1, before, **scope.fields)
            listed = [(one, Part.of(one.changes, 1, _PREVIEW)) for one in found[:_REVISIONS]]
            older = found[-2].number if len(found) > _REVISIONS else None
            return page_of("revisions.html", scope=scope, revisions=listed, older=older, advice=None)
        found = history.history(store, 1, number + 1, **scope.fields)
        if not found or found[0].number != number:
            raise UnknownRevisionError(f"there is no revision {number}{scope.label}")
        listed = [(found[0], Part.of(found[0].changes, page, _ROWS))]
        advice = [adviser(request).rollback(number, scope.fields)]
        return page_of("revisions.html", scope=scope, revisions=listed, older=None, advice=advice)

    @pages.get("/compare")
    def compare(scope: Scope, a: Text = "", b: Text = "", page: PageNumber = 1) -> HTMLResponse:
        by_operator: dict[str, list[Entry]] = {}
        for group in (view := catalog.view).groups:
            by_operator.setdefault(group.op, []).extend(group.entries)
        varied = (name for name, entries in by_operator.items() if len(comparison.columns(entries)) > 1)
        if not (op := scope.fields.get("op") or next(varied, None) or next(iter(by_operator), None)):
            return page_of("compare.html", view, op=None, families=[])
        if op not in by_operator:
            raise HTTPException(404, f"{op} has no winners")
        columns = comparison.columns(by_operator[op])
        left, right = comparison.choose(columns, a, b, scope.fields.get("gpu", ""))
        sizes = overview.measured_sizes(store, [*left.entries, *right.entries])
        families = comparison.paired(left, right, sizes) if len(columns) > 1 else []
        part = Part.of(families, page, _FAMILIES)
        shared, speedup = comparison.overall(families)
        return page_of(
            "compare.html",
            view,
            op=op,
            operators=by_operator,
            columns=columns,
            a=left,
            b=right,
            part=part,
            families=part.items,
            shared=shared,
            speedup=speedup,
        )

    @pages.get("/search")
    def bucket(
        op: Text,
        version: Annotated[int, Query(ge=0, le=MAX_REVISION)],
        arch: Text,
        gpu: Text,
        exact: Text,
        ranges: Text,
        source_hash: Text = "",
        page: PageNumber = 1,
    ) -> HTMLResponse:
        """One bucket: its winner, why that won, and its trials."""
        try:
            key = read_key(op, version, arch, gpus.model_name(gpu), exact, ranges)
            hash(key)  # This refuses a bucket with nested values.
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            raise HTTPException(404, "this address names no bucket") from None
        view = catalog.view
        context = evidence.of_bucket(store, view.snapshot, key, source_hash)
        if not (context.winner or context.trials or _is_known(store, key)):
            raise HTTPException(404, "nothing is known of this bucket")
        part = Part.of(context.trials, page, _ROWS)
        return page_of(
            "search.html", view, **vars(context), key=key, part=part, setback=workers.setbacks(store).get(key)
        )

    app.include_router(pages)


def _stale(groups: list[overview.Group]) -> list[Entry]:
    """In the order that workers take them."""
    entries = (entry for group in groups for entry in group.stale)
    return sorted(entries, key=lambda entry: (-entry.time_us, entry[: len(KEY_FIELDS)]))


def _is_known(store: Store, key: Key) -> bool:
    if history.has_key(store, key):
        return True
    return any(miss.key == key for miss in misses.stored_misses(store, gpu=key.gpu))
