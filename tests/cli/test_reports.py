"""The commands that only read, and rollback."""

import sys
from dataclasses import replace

import pytest

from tests.support.scale import OLD, key, promote, trial, winner
from tuner.db.misses import add_misses
from tuner.spec import registry
from tuner.spec.choice import Miss

ASK = ("--op", "scale", "--gpu", "H100", "--shape")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (("lookup", "--op", "nope"), "unknown operator"),
        (("lookup", "--op", "no.such:thing"), "cannot import"),
        (("lookup", *ASK, "rows"), "not name=value"),
        (("explain", *ASK, "rows=many"), "whole number"),
        (("lookup", *ASK, "rows=1", "--arch", "sm_80"), "not sm_80"),
        (("lookup", *ASK, "rows=1", "--revision", 5), "no revision 5"),
        (("show", "--revision", 10**30), "no revision"),
        (("show", "--trials", "--misses"), "choose one"),
        (("rollback",), "no revision to roll back"),
        (("build", "--shape", "rows=1"), "needs its operator"),
    ],
)
def test_bad_input_gets_one_line_and_exit_2(command, args, cause):
    ran = command(*args)
    assert (ran.code, ran.out, ran.err.count("\n")) == (2, "", 1) and cause in ran.err


def test_help_gives_whole_summaries_and_there_is_a_version(command):
    assert "..." not in command("--help").out.partition("Commands:")[2]
    assert command("--version").out.startswith("cutedsl-tuner ")


def test_ops_prints_every_field_with_its_default(command):
    glu = next(op for op in command("ops", "--json").json() if op["name"] == "grouped_gemm_glu")
    assert {field["name"]: field["default"] for field in glu["fields"]}["dtype"] == "bf16"
    lines = [line.split()[:2] for line in command("ops", "--op", "scale").out.splitlines()]
    assert ["rows", "required"] in lines and ["dense", "true"] in lines


@pytest.fixture
def installed_operator(tmp_path, monkeypatch):
    """A package with the operator `plugged`, which nothing has imported."""
    (tmp_path / "plugged.py").write_text(
        "from tests.support.scale import Scale\nOP = Scale()\nOP.name = 'plugged'"
    )
    (info := tmp_path / "plugged-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugged\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[tuner.operators]\nplugged = plugged:OP\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "installed", registry.installed.__wrapped__)
    monkeypatch.setattr(registry, "_loaded", {})
    yield
    sys.modules.pop("plugged", None)


def test_an_installed_operators_stale_winners_are_shown(installed_operator, store, command):
    promote(store, winner(name="plugged", code=OLD), winner(name="absent", code=OLD))
    shown = command("show", "--stale", "--json").json()["winners"]
    assert [(one["op"], one["stale"]) for one in shown] == [("plugged", True)]


def test_a_sweep_says_in_a_line_that_an_operator_is_not_installed(store, command, caplog):
    promote(store, winner(name="absent", code=OLD))
    assert command("sweep", "--stale", "--dry-run", "--device", "cpu").code == 0
    [message] = caplog.messages
    assert "'absent': it is not installed here" in message and "grouped_gemm" not in message


def test_an_installed_package_adds_its_operator_by_an_entry_point(installed_operator, command, service):
    assert service().get("/v1/lookup?op=plugged&rows=1").status_code == 404 and "plugged" not in sys.modules
    assert command("lookup", "--op", "plugged", "--shape", "rows=1", "--json").json()["source"] == "heuristic"


def test_an_operator_in_the_current_folder_can_be_named(tmp_path, monkeypatch, command):
    (tmp_path / "beside.py").write_text("from tests.support.scale import SCALE")
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    monkeypatch.chdir(tmp_path)
    assert command("ops", "--op", "beside:SCALE", "--json").json()[0]["name"] == "scale"


def test_show_filters_winners_trials_and_misses(store, command):
    promote(store, winner(2, gpu="H100"), winner(4, rows=99, gpu="H100", code=OLD), winner(8, gpu="A100"))
    store.add_trials(key(gpu="H100"), [trial(2), trial(4, error="boom\nmore")])
    add_misses(store, [Miss(key(999, "A100"), {}, 77, 1.0)])

    def blocks(*args):
        return [one["config"]["block"] for one in command("show", "--json", *args).json()["winners"]]

    assert blocks() == [8, 2, 4]
    assert blocks("--gpu", "nvidia h100") == blocks("--arch", "sm_90") == blocks("--revision", 2) == [2, 4]
    assert blocks("--stale") == blocks("--shape", "rows=70,dense=true") == [4]
    assert ["2", "crash"] in [line.split()[:2] for line in command("show", "--trials").out.splitlines()]
    assert command("show", "--trials", "--json").json()[1]["error"] == "boom\nmore"
    assert "77" in command("show", "--misses").out
    assert command("show", "--misses", "--gpu", "H100", "--json").json() == []


def test_explain_gives_the_tier_the_skipped_the_runners_up_and_the_toolchain(store, command, tested_space):
    promote(store, winner(3, gpu="H100"), winner(4, rows=16, beat=(1, 2), gpu="H200"))
    store.add_trials(key(16, "H200"), [trial(), trial(), trial(error="boom")])
    report = command("explain", *ASK, "rows=8", "--json").json()
    assert (report["source"], report["winner"]["gpu"]) == ("nearest", "H200")
    assert [(one["config"]["block"], "not legal" in one["reason"]) for one in report["skipped"]] == [
        (3, True)
    ]
    assert [one["config"]["block"] for one in report["evidence"]["finalists"]] == [4, 1, 2]
    assert report["evidence"]["trials"] == {"ok": 2, "crash": 1}
    text = command("explain", *ASK, "rows=8").out
    assert all(part in text for part in ("nearest", "not legal", "2.50×", report["here"]["toolchain"]))
    assert "cost model's order" in command("explain", *ASK, "rows=999").out


def test_history_shows_what_rollback_did(store, command):
    promote(store, winner(2), winner(4))
    assert "rollback to revision 1" in command("rollback").out
    assert "already stand" in command("rollback", 1).out
    latest = command("history", "--limit", 1, "--json").json()
    assert [(one["revision"], one["changes"][0]["after"]["block"]) for one in latest] == [(3, 2)]
    assert command("history").out.count("Revision") == 3


def test_stored_text_cannot_drive_the_terminal(store, command):
    text = "[red]\x1b[2J[/nope]"
    promote(store, replace(winner(name=text, dtype=text), config={"a": text}))
    for args in (("show",), ("history",), ("rollback",)):
        out = command(*args).out
        assert out.count("[red]\\x1b[2J[/nope]") == 3 and "\x1b" not in out
