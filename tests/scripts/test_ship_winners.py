"""The script that writes the shipped winners, and the files that it has written."""

import gzip
import json
from dataclasses import replace
from itertools import product

import pytest

import tuner
from scripts import ship_winners
from scripts.ship_winners import MODELS, MORE_MODELS
from tests.support.scale import OLD, SCALE, promote, trial, winner
from tuner.db.entries import standing_entries
from tuner.runtime import shipped
from tuner.runtime.devices import find_device
from tuner.search.exchange import import_file
from tuner.search.jobs import key_for
from tuner.spec import registry
from tuner.spec.device import H100
from tuner.spec.errors import InputError
from tuner.spec.provenance import provenance


@pytest.fixture
def small_plan(monkeypatch):
    def part(*sizes):
        return lambda: [(SCALE, SCALE.problem({"rows": rows})) for rows in sizes]

    monkeypatch.setattr(ship_winners, "PARTS", {"first": part(4, 8), "second": part(8, 16, 32)})


@pytest.mark.parametrize("arch", shipped.architectures())
def test_every_shipped_winner_still_serves(arch, monkeypatch):
    """If this fails, `python -m scripts.ship_winners` drops the dead ones, and a sweep replaces them."""
    monkeypatch.delenv("TUNER_SHIPPED")
    path, whole = shipped.FOLDER / f"{arch}{shipped.SUFFIX}", shipped.winners(arch)
    assert arch != "cpu" and path.stat().st_size <= ship_winners.MAX_BYTES
    assert import_file(path, None, force=False).promoted == len(whole) > 0
    assert {one: shipped.family(one) for one in whole.families} == whole.families
    assert [entry.key for entry in whole if not ship_winners.serves(entry)] == []
    assert len({entry.key for entry in whole}) == len(whole)
    assert {json.loads(entry.config)["impl"] for entry in whole} == {"cute"}


@pytest.mark.parametrize("gpu", ["H100", "H200"])
def test_a_new_user_is_tuned_with_no_sweep(gpu, monkeypatch):
    monkeypatch.delenv("TUNER_SHIPPED")
    promised = ship_winners.plan().values()
    assert {tuner.lookup(op.name, gpu=gpu, **problem).source for _, op, problem in promised} == {"tuned"}


@pytest.mark.parametrize(
    ("models", "changes", "train", "counts"),
    [
        (MORE_MODELS, {}, False, (1, 3, 100, 700, 16384)),
        (MODELS | MORE_MODELS, {"fp8": True, "transposed": False}, False, (4, 100, 700, 16384)),
        (
            ["gpt-oss-20b"],
            {"format": "mxfp4", "repacked": True, "transposed": False},
            False,
            (1, 3, 100, 700, 16384),
        ),
        (MODELS, {}, True, (2048, 3000, 16384)),
    ],
    ids=["more", "fp8", "mxfp4", "train"],
)
def test_every_second_bucket_covers_the_token_counts_between(models, changes, train, counts, monkeypatch):
    monkeypatch.delenv("TUNER_SHIPPED")
    for model, tokens in product(models, counts):
        for name, shape in replace((MODELS | MORE_MODELS)[model], **changes).calls(tokens, train):
            choice = tuner.lookup(name, gpu="H100", **shape)
            assert choice.shipped and choice.origin.gpu == H100.name, (name, shape)


def test_the_plan_has_every_token_bucket_of_the_four_models():
    planned, glu = ship_winners.plan(), registry.get("grouped_gemm_glu")
    oss = {"experts": 32, "k": 2880, "n": 2880, "activation": "swiglu_clamped", "layout": "interleaved"}
    oss |= {"w_major": "n", "bias": True, "gather": True}
    for part, shape in (("forward", oss), ("glu", {"experts": 8, "k": 4096, "n": 14336})):
        for rows in (4, 100, 65536):
            assert planned[glu.name, glu.version, glu.bucket(glu.problem({**shape, "rows": rows}))][0] == part


def test_only_planned_winners_that_serve_are_written(ship, small_plan, store):
    ship(winner(2, 4, gpu="H100"), winner(3, 8, gpu="H100"), winner(2, 16, gpu="H100", code=OLD))
    outdated = replace(winner(rows=32, gpu="H200"), key=replace(winner(rows=32, gpu="H200").key, version=0))
    promote(store, winner(4, 8, gpu="H200"), winner(4, 999, gpu="H200"), winner(4, 8), outdated)
    ship_winners.main(["--db", store.name])
    assert shipped.architectures() == ["sm_90a"]
    shipped.reset()
    kept = [(one.gpu[:4], one.key.bucket.upper["rows"]) for one in shipped.winners("sm_90a")]
    assert kept == [("H100", 4), ("H200", 8)]


def test_a_winner_of_another_implementation_is_not_shipped(ship, store):
    op = registry.get("moe_sort")
    triton, cute = {"impl": "triton", "chunk": 256}, {"impl": "cute", "warps": 8}
    for tokens, config in ((8, triton), (16, cute), (16, triton)):
        key = key_for(op, op.problem({"experts": 512, "top_k": 10, "tokens": tokens}), H100)
        promote(
            store, replace(winner(), key=key, config=config, provenance=provenance(op.implementation(config)))
        )
    ship_winners.main(["--db", store.name])
    shipped.reset()
    (kept,) = shipped.winners("sm_90a")
    assert (kept.key.bucket.upper["tokens"], json.loads(kept.config)) == (16, cute)


def test_only_this_codes_winner_is_written_with_its_date_and_failed_trials(ship, small_plan, store):
    promote(store, new := winner(4, gpu="H100"))
    (stored,) = standing_entries(store)[1]
    ship(winner(2, gpu="H100", code=OLD))
    store.add_trials(new.key, [trial(4), trial(8, error="illegal address")])
    ship_winners.main(["--db", store.name])
    written = json.loads(gzip.decompress((shipped.FOLDER / f"sm_90a{shipped.SUFFIX}").read_bytes()))
    assert [(one["config"]["block"], one["measured_at"]) for one in written["winners"]] == [
        (4, stored.measured_at)
    ]
    assert [one["config"]["block"] for one in written["trials"]] == [8]


def test_a_sweep_goes_on_where_the_last_one_stopped(ship, monkeypatch, tmp_path, capsys):
    op = registry.get("moe_combine")
    targets = [(op, op.problem({"tokens": tokens, "top_k": 2, "cols": 64})) for tokens in (1, 2, 4)]
    monkeypatch.setattr(ship_winners, "PARTS", {"first": lambda: targets[:1], "second": lambda: targets})

    def run(*args):
        ship_winners.main([*args, "--trials", "1", "--out", str(tmp_path / "out")])
        return capsys.readouterr().out

    assert "first: 1 of 1" in run("first")
    assert "second:" not in run("second", "--budget", "0.001s")
    last = run("first", "second")
    assert last.startswith("2 buckets") and "3 winners" in last and not shipped.architectures()


def test_a_cpu_sweeps_nothing_into_the_package(ship, monkeypatch):
    monkeypatch.setattr(ship_winners, "find_device", lambda: find_device("cpu"))
    with pytest.raises(InputError, match="not shipped"):
        ship_winners.main(["forward"])
