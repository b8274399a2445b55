import copy
import json
import pickle
from dataclasses import replace

import pytest

import tuner
from tests.support.scale import OLD, SCALE, Order, config, promote, winner
from tuner.spec.errors import InputError, UnknownOperatorError
from tuner.spec.provenance import provenance


def answer(rows=8, **more):
    choice = tuner.lookup("scale", rows=rows, **more)
    return choice.source, choice.config["block"]


@pytest.mark.usefixtures("tested_space")
def test_the_tiers_answer_in_order(store):
    promote(store, winner(2, 128, gpu="H100"), winner(4, 128, gpu="H200"), winner(8, 256, gpu="H200"))
    assert answer(100, gpu="H100") == ("tuned", 2)
    assert answer(200, gpu="H100") == ("nearest", 8), "the same bucket of a sibling comes before a neighbour"
    assert answer(64, gpu="H100") == ("nearest", 2)
    assert answer(32, gpu="H100") == ("heuristic", 1)
    assert answer(100, gpu="H100", cols=9) == answer(100, gpu="A100") == ("heuristic", 1)
    assert answer(100, arch="sm_90", gpu="H999") == ("nearest", 2)


def test_the_sibling_with_the_closest_sm_count_stands_in(store):
    promote(store, winner(2, gpu="H100"), winner(4, gpu="H20"))
    assert answer(gpu="H100 PCIe") == ("nearest", 2)
    assert answer(gpu="NVIDIA H100 80GB HBM3 MIG 3g.40gb") == ("nearest", 4)


def test_of_equally_near_siblings_the_one_with_the_closer_bandwidth_stands_in(store):
    promote(store, winner(2, gpu="H100"), winner(4, gpu="H200"))
    assert (answer(gpu="H800"), answer(gpu="H200 NVL")) == (("nearest", 2), ("nearest", 4))


def test_a_model_has_its_winner_under_any_spelling(store):
    promote(store, winner(2, gpu="NVIDIA H100 80GB HBM3"))
    assert {answer(gpu=name) for name in ("h100", "NVIDIA-H100-80GB-HBM3", " H100 SXM5 80GB")} == {
        ("tuned", 2)
    }


def test_tuples_enums_and_booleans_come_back_as_they_went_in(store):
    promote(store, winner(2))
    got = tuner.lookup("scale", rows=8, arch="cpu").config
    assert (
        got == config(2)
        and got["tile"] == (2, (1, 2))
        and got["order"] is Order.COLUMNS
        and got["fused"] is False
    )


@pytest.mark.usefixtures("tested_space")
def test_a_config_that_is_not_legal_is_skipped(store):
    promote(store, winner(3, 8), winner(2, 16), winner(64, 128))
    assert answer(8, arch="cpu") == ("nearest", 2)
    assert answer(64, arch="cpu") == ("heuristic", 1), "block 64 is legal where it won, but not here"


def test_another_version_of_the_operator_has_other_winners(store):
    promote(store, replace(winner(), key=replace(winner().key, version=2)))
    assert answer(arch="cpu") == ("heuristic", 1)


@pytest.mark.parametrize(
    ("changed", "tested", "served"),
    [("toolchain", False, True), ("source_hash", True, True), ("source_hash", False, False)],
)
def test_a_stale_winner_is_served_unless_untested_code_changed(store, monkeypatch, changed, tested, served):
    monkeypatch.setattr(SCALE, "space_tested", tested)
    promote(store, winner(code=replace(provenance(SCALE), **{changed: getattr(OLD, changed)})))
    choice = tuner.lookup(SCALE, rows=8, arch="cpu")
    assert (choice.source, choice.stale) == (("tuned", True) if served else ("heuristic", False))


def test_a_caller_cannot_change_anothers_choice():
    choice = tuner.lookup("rmsnorm", rows=8, cols=64, gpu="H100")
    with pytest.raises(TypeError, match="read-only"):
        choice.config["impl"] = "mine"
    assert pickle.loads(pickle.dumps(choice)) == copy.deepcopy(choice) == choice
    assert json.loads(json.dumps(choice.config)) == choice.to_json()["config"]


@pytest.mark.parametrize(
    "bad",
    [
        {"rows": 8.0},
        {"rows": True},
        {"rows": [8]},
        {"rows": -1},
        {"row": 8},
        {"rows": 1, "gpu": 5},
        {"rows": 1, "arch": "hopper"},
    ],
)
def test_a_bad_lookup_raises_even_after_an_equal_good_one(bad):
    answer(8), answer(1)
    with pytest.raises(InputError):
        tuner.lookup("scale", **bad)


def test_an_unknown_operator_is_named():
    with pytest.raises(UnknownOperatorError, match="grouped_gemm_glu"):
        tuner.lookup("nope", rows=1)


def test_a_shape_without_a_size_is_told_so_also_for_an_operator_that_is_only_stored(store, command):
    promote(store, winner(name="elsewhere"))
    for name in ("scale", "elsewhere"):
        ran = command("explain", "--op", name, "--arch", "cpu")
        assert ran.code and f"the shape of {name} lacks rows: add name=value for each" in ran.err
