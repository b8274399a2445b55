import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tuner
from tests.support.scale import OLD, block_run, key, promote, winner
from tests.support.servers import eventually, python, serve_command
from tuner.api.schemas import MAX_BATCH
from tuner.db import history
from tuner.runtime import misses
from tuner.spec.choice import MISS_BATCH, Miss

LOOKUP = "/v1/lookup?op=scale&gpu=H100&rows=8"


@pytest.mark.parametrize(("rows", "source"), [(8, "tuned"), (9, "nearest"), (999, "heuristic")])
@pytest.mark.usefixtures("tested_space")
def test_the_endpoint_the_command_and_the_function_agree(store, service, command, rows, source):
    promote(store, winner(gpu="H100"))
    body = service().get(f"/v1/lookup?op=scale&arch=sm_90a&gpu=NVIDIA+H100+80GB+HBM3&rows={rows}").json()
    assert (
        list(body) == ["config", "source", "bucket", "time_us", "revision", "stale"]
        and body["source"] == source
    )
    assert (
        body
        == command("lookup", "--op", "scale", "--gpu", "H100", "--shape", f"rows={rows}", "--json").json()
    )
    assert body == tuner.lookup("scale", gpu="H100", rows=rows).to_json()


@pytest.mark.parametrize(
    ("query", "status", "cause"),
    [
        ("op=nope&rows=1", 404, "unknown operator"),
        ("op=tests.support.scale:SCALE&rows=1", 404, "unknown operator"),
        ("rows=1", 422, "names no operator"),
        ("op=scale", 422, "lacks rows"),
        ("op=scale&rows=1.5", 422, "whole number"),
        ("op=scale&rows=1&rows=2", 422, "twice"),
        ("op=scale&rows=1&colls=2", 422, "no field 'colls'"),
        ("op=scale&rows=1&arch=hopper", 422, "like sm_90a"),
        ("op=scale&rows=1&gpu=H999", 422, "architecture"),
        ("op=scale&rows=1&dtype=" + "x" * 3000, 422, "longer than"),
    ],
)
def test_a_bad_lookup_gets_one_message(service, query, status, cause):
    reply = service().get(f"/v1/lookup?{query}")
    assert reply.status_code == status and cause in reply.json()["detail"]


def test_no_query_breaks_the_service(store, service):
    promote(store, winner(name="theirs", gpu="H100"))
    client = service()
    values = (
        st.text(max_size=8)
        | st.integers().map(str)
        | st.sampled_from(["scale", "theirs", "H100", "sm_90", "²"])
    )
    names = st.sampled_from(
        ["op", "arch", "gpu", "rows", "cols", "dense", "revision", "page", "version", "exact"]
    )

    @settings(max_examples=150, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
    @given(
        st.sampled_from(
            ["/v1/lookup", "/v1/snapshot", "/v1/history", "/", "/search", "/compare", "/revisions"]
        ),
        st.dictionaries(names, values, max_size=3),
    )
    def ask(path, query):
        assert client.get(path, params={"op": "theirs", "gpu": "H100", "rows": 8} | query).status_code < 500

    ask()


def test_an_operator_that_is_not_imported_is_answered_from_its_winners(store, service):
    promote(
        store, *(winner(block, name="theirs", gpu="H100", cols=cols) for block, cols in ((2, 8), (4, 16)))
    )
    client = service()

    def ask(query):
        body = client.get(f"/v1/lookup?op=theirs&{query}").json()
        return (body["source"], body["config"]["block"]) if "source" in body else body["detail"]

    assert ask("gpu=H100&rows=7&cols=16&dense=true") == ("tuned", 4)
    assert ask("gpu=H200&rows=8&cols=8") == ("nearest", 2)
    assert "give cols too" in ask("gpu=H100&rows=8")
    assert "lacks rows" in ask("gpu=H100&cols=8")
    assert "whole number" in ask("gpu=H100&cols=8&rows=many")
    for far in ("gpu=H100&rows=9&cols=8", "gpu=A100&rows=8&cols=8", "gpu=H100&rows=8&cols=8&other=1"):
        assert "no winner for" in ask(far)


def test_a_batch_answers_each_query_at_one_revision(store, service):
    promote(store, winner(gpu="H100"))
    client = service()
    good = {"op": "scale", "gpu": "H100", "shape": {"rows": 8}}
    body = client.post(
        "/v1/lookup", json={"queries": [good, good | {"op": "nope"}, good | {"shape": {}}]}
    ).json()
    assert (body["revision"], body["results"][0]) == (1, client.get(LOOKUP).json())
    assert [one["status"] for one in body["results"][1:]] == [404, 422]
    assert client.post("/v1/lookup", json={"queries": [good] * (MAX_BATCH + 1)}).status_code == 422


def test_a_snapshot_has_an_etag_and_a_scope(store, service):
    promote(store, winner(gpu="H100"), winner(gpu="H200"), winner(gpu="A100"))
    client = service()
    scopes = {
        "": 3,
        "arch=sm_90a": 2,
        "gpu=h100": 1,
        "revision=1": 1,
        "revision=0": 0,
        "arch=sm_80&revision=2": 0,
    }
    assert {scope: len(client.get(f"/v1/snapshot?{scope}").json()["winners"]) for scope in scopes} == scopes
    assert client.get("/v1/snapshot?revision=4").status_code == 404
    plain = client.get("/v1/snapshot", headers={"Accept-Encoding": "identity"})
    assert plain.content == client.get("/v1/snapshot").content and "Content-Encoding" not in plain.headers
    unchanged = {"If-None-Match": client.get("/v1/snapshot").headers["ETag"]}
    assert client.get("/v1/snapshot", headers=unchanged).status_code == 304
    promote(store, winner(2, gpu="H100"))
    eventually(lambda: client.get("/v1/snapshot", headers=unchanged).status_code == 200)


def test_misses_add_up_and_come_in_bounded_batches(any_database, service):
    client, miss = service(), Miss(key(), {"rows": 8}, 3, 1.5).to_json()
    assert client.post("/v1/misses", json={"misses": [miss, miss]}).json() == {"accepted": 2}
    for bad in (
        [miss] * (MISS_BATCH + 1),
        [miss, miss | {"calls": 0}],
        [miss | {"bucket": {"x": "y" * 2000}}],
    ):
        assert client.post("/v1/misses", json={"misses": bad}).status_code == 422
    assert client.get("/v1/misses").json() == {"misses": [miss | {"calls": 6}]}


@pytest.mark.parametrize(
    "body", [b"", b"{", b"\xff", b"[" * 10**5, b'{"misses": [{"\\ud800": NaN}]}', b'{"\\ud800": 1}']
)
def test_a_malformed_body_is_refused(service, body):
    reply = service().post("/v1/misses", content=body, headers={"Content-Type": "application/json"})
    assert reply.status_code in (400, 422) and isinstance(reply.json()["detail"], str)


def test_reports_that_arrive_together_are_all_counted(any_database, service):
    client, body = service(), {"misses": [Miss(key(), {"rows": 8}, 3, 1.5).to_json()]}
    with ThreadPoolExecutor(20) as pool:
        replies = list(pool.map(lambda _: client.post("/v1/misses", json=body), range(60)))
    assert {reply.status_code for reply in replies} == {200}
    assert [miss["calls"] for miss in client.get("/v1/misses").json()["misses"]] == [180]


def test_metrics_count_misses_stale_winners_and_the_share_of_tuned_calls(
    any_database, store, service, monkeypatch
):
    import torch

    promote(store, winner(), winner(gpu="H100", code=OLD))
    client = service(token="client", open_reads=True)
    monkeypatch.setenv("TUNER_URL", str(client.base_url))
    monkeypatch.setenv("TUNER_TOKEN", "client")
    monkeypatch.setattr("tuner.runtime.sources.SERVICE_WAIT_S", 30)
    for rows in (8, 8, 8, 999):
        block_run(torch.ones(rows, 8))
    misses.flush()
    lines = set(client.get("/metrics").text.splitlines())
    assert {"tuner_misses 1.0", "tuner_stale_winners 1.0", "tuner_tuned_share 0.75"} <= lines


def test_a_miss_from_before_its_buckets_winner_is_not_kept(store, service):
    promote(store, winner())
    client, body = service(), {"misses": [Miss(key(), {"rows": 8}, 3, 1.5).to_json()]}
    for revision, kept in ((0, 0), (1, 1)):
        client.post("/v1/misses", params={"revision": revision}, json=body).raise_for_status()
        assert len(client.get("/v1/misses").json()["misses"]) == kept


def test_lookups_outlive_the_database(store, service, tmp_path):
    promote(store, winner(gpu="H100"))
    client = service()
    with closing(sqlite3.connect(tmp_path / "tuner.db", isolation_level=None)) as connection:
        for table in ("revisions", "misses"):
            connection.execute(f"ALTER TABLE tuner_{table} RENAME TO away_{table}")
        eventually(lambda: client.get("/healthz").json()["status"] == "degraded")
        assert client.get(LOOKUP).json()["source"] == "tuned" and client.get("/").status_code == 200
        refused = client.get("/v1/misses")
        assert refused.status_code == 503 and str(tmp_path) not in refused.text
        connection.execute("ALTER TABLE away_revisions RENAME TO tuner_revisions")
    eventually(lambda: client.get("/healthz").json() == {"status": "ok", "revision": 1})


def test_every_worker_follows_new_revisions_and_shares_the_counts(any_database, store):
    with serve_command("--workers", "2") as server:

        def sources():
            fresh = {"Connection": "close"}
            replies = [server.client.get(LOOKUP.replace("scale", "theirs"), headers=fresh) for _ in range(20)]
            return {reply.json().get("source") for reply in replies}

        promote(store, winner(name="theirs", gpu="H100"))
        eventually(lambda: sources() == {"tuned"})
        history.rollback(store, 0)
        eventually(lambda: sources() == {None})
        for _ in range(20):
            server.client.get("/nowhere", headers={"Connection": "close"})
        metrics = server.client.get("/metrics").text
    assert (
        'tuner_requests_total{route="none",status="404"} 20.0' in metrics and "tuner_revision 2.0" in metrics
    )


def test_openapi_types_every_endpoint(service):
    description = service().get("/openapi.json").json()
    typed = {
        f"{method} {path}"
        for path, methods in description["paths"].items()
        for method, operation in methods.items()
        if "$ref" in json.dumps(operation["responses"]["200"])
    }
    lookups = {"get /v1/lookup", "post /v1/lookup", "get /v1/snapshot", "get /healthz"}
    fleet = {"get /v1/results", "get /v1/history", "post /v1/rollback", "post /v1/workers"}
    assert typed == lookups | fleet | {"get /v1/misses", "post /v1/misses", "post /v1/results"}
    assert set(description["components"]["securitySchemes"]) == {"bearer", "basic"}


def test_the_service_loads_neither_torch_nor_the_compiler():
    code = """if True:
        import sys
        from tests.support.servers import served
        from tuner.api.access import Access
        from tuner.api.app import create_app
        from tuner.db.store import Store
        from tuner.spec import registry

        with served(create_app(Store(), Access())) as client:
            [client.get("/v1/lookup", params={"op": name}) for name in registry.names()]
            for query in ("op=grouped_gemm_glu&experts=8&k=64&n=64", "op=rmsnorm&cols=64&gpu=H100"):
                client.get(f"/v1/lookup?{query}&rows=8").raise_for_status()
        print([name for name in ("torch", "cutlass", "optuna") if name in sys.modules])
    """
    ran = python(code)
    assert ran.stdout.strip() == "[]", ran.stderr
