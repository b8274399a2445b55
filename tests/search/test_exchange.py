"""Export, import and push."""

import gzip
import json
import tracemalloc
from dataclasses import replace

import pytest

from tests.support.scale import OLD, SCALE, key, promote, trial, winner
from tuner.db.store import Store
from tuner.search import exchange
from tuner.spec.provenance import provenance
from tuner.spec.records import Final, Outcome

OLD_TOOLS = replace(provenance(SCALE), toolchain=OLD.toolchain)


@pytest.fixture
def exported(tmp_path, command):
    """Exports another database, which holds these winners and two trials of each."""

    def export(*winners):
        with Store(str(tmp_path / "other.db")) as other:
            for one in winners:
                other.add_trials(one.key, [trial(error='é\n"boom"'), trial(time_us=0.1 + 0.2)])
            promote(other, *winners)
        assert command("export", tmp_path / "other.json", "--trials", "--db", tmp_path / "other.db").code == 0
        return tmp_path / "other.json"

    return export


@pytest.fixture(params=["import", "push"])
def send(request, exported, command, service, monkeypatch, tmp_path):
    """Brings winners from another database into TUNER_DB, by each route."""
    if request.param == "push":
        monkeypatch.setenv("TUNER_PUBLISH_TOKEN", "publish")
        route = ("push", "--db", tmp_path / "other.db", "--url", service(publish_token="publish").base_url)
    else:
        route = ("import", tmp_path / "other.json")

    def run(*winners, force=False):
        exported(*winners)
        return command(*route, "--json", *["--force"] * force).json()

    return run


def test_an_export_round_trips_exactly(any_database, store, exported, command, tmp_path):
    file = exported(
        winner(8, rows=999, gpu="H100"), winner(2), winner(4), replace(winner(rows=1), floor_us=None)
    )
    assert command("import", file).code == command("export", tmp_path / "again.json", "--trials").code == 0
    assert (tmp_path / "again.json").read_bytes() == file.read_bytes()
    assert (store.revision(), store.winner(key())) == (4, winner(4))
    assert store.trials(key())[:2] == [trial(error='é\n"boom"'), trial(time_us=0.1 + 0.2)]


def test_a_brief_compressed_export_serves_and_imports(store, exported, command, tmp_path, monkeypatch):
    exported(winner(2, gpu="H100"))
    brief, other = tmp_path / "brief.json.gz", ("--db", tmp_path / "other.db")
    assert command("export", brief, "--brief", "--trials", *other).code == 2
    assert command("export", brief, "--brief", *other).code == command("import", brief).code == 0
    assert store.winners() == [replace(winner(2, gpu="H100"), final=Final([], []))]
    assert command("export", tmp_path / "again.gz", "--brief").code == 0
    assert (tmp_path / "again.gz").read_bytes() == brief.read_bytes()
    ask = ("--op", "scale", "--gpu", "H100", "--shape", "rows=8")
    assert command("lookup", *ask, "--url", brief, "--json").json()["source"] == "tuned"
    assert command("explain", *ask).code == 0
    packed = brief.read_bytes()
    for name, content in (("packed.json", packed), ("plain.gz", gzip.decompress(packed))):
        (tmp_path / name).write_bytes(content)
        assert command("import", tmp_path / name, "--json").json()["unchanged"] == 1
    assert "the database itself" in command("export", f"{store.name}-wal").err
    brief.write_bytes(brief.read_bytes()[:-9])
    assert "not a whole gzip file" in command("import", brief).err
    monkeypatch.setattr("tuner.runtime.files.MAX_EXPORT_BYTES", (tmp_path / "again.gz").stat().st_size)
    assert "larger than" in command("import", tmp_path / "again.gz").err


def test_sending_twice_changes_nothing(any_database, store, send):
    first = send(winner(), winner(rows=99))
    assert (first["promoted"], first["new_trials"]) == (2, 4)
    for force in (False, True):
        assert send(force=force) == first | {"promoted": 0, "unchanged": 2, "new_trials": 0}


@pytest.mark.parametrize(
    ("standing", "newcomer", "reason"),
    [
        (winner(2), winner(4, beat=(1, 2)), None),
        (winner(2, code=OLD_TOOLS), winner(4), None),
        (winner(2, code=OLD_TOOLS), winner(2), None),
        (winner(2, code=OLD_TOOLS, name="theirs"), winner(4, name="theirs"), None),
        (winner(2), winner(4), "did not meet"),
        (winner(2), replace(winner(2, beat=(4,)), config=winner(4).config), "did not beat"),
        (winner(2), winner(4, code=OLD_TOOLS), "did not meet"),
        (winner(2), winner(2), "already stands"),
    ],
)
def test_a_standing_winner_yields_only_if_beaten_or_stale_or_forced(store, send, standing, newcomer, reason):
    promote(store, standing)
    skipped = send(newcomer)["skipped"]
    assert store.winners() == [standing if reason else newcomer]
    if reason:
        assert reason in skipped[0]["reason"] and skipped[0]["bucket"]["rows"] == [5, 8]
        assert send(force=True)["promoted"] == 1 and store.winners() == [newcomer]


def test_sending_again_does_not_undo_a_rollback(store, send, command):
    promote(store, winner(2))
    send(winner(4, beat=(2,)))
    command("rollback")
    assert "rolled back" in send()["skipped"][0]["reason"]
    assert store.winners() == [winner(2)]


def test_force_is_advised_only_for_the_winners_that_it_would_promote(store, exported, command):
    promote(store, winner(2, rows=99))
    wrong = replace(trial(error="wrong"), outcome=Outcome.WRONG_RESULT, provenance=provenance(SCALE))
    store.add_trials(key(), [wrong])
    file = exported(winner(4), winner(4, rows=99))
    assert "--force promotes 1 of the skipped" in command("import", file).out
    forced = command("import", file, "--force").out
    assert "1 promoted, 0 unchanged, 1 skipped" in forced and "--force" not in forced


def test_an_import_of_many_batches_adds_only_what_is_new(any_database, store, exported, command, monkeypatch):
    monkeypatch.setattr("tuner.db.rows._BATCH_ROWS", 2)
    winners = [winner(rows=2**power, gpu=gpu) for power in range(3) for gpu in ("H100", "H200")]
    command("import", exported(*winners[:3]))
    merged = command("import", exported(*winners[3:]), "--json").json()
    assert (merged["promoted"], merged["unchanged"], merged["new_trials"]) == (3, 3, 6)
    assert store.winners() == winners and all(len(store.trials(one.key)) == 2 for one in winners)


def test_a_large_push_goes_in_batches(store, send, monkeypatch):
    monkeypatch.setattr(exchange, "_BATCH_BYTES", 900)
    sent = send(*(winner(rows=2**i) for i in range(5)))
    assert (sent["promoted"], sent["new_trials"], len(store.winners())) == (5, 10, 5)


def last_winner(**changes):
    return lambda data: data["winners"][-1].update(changes)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data.update(format_version=2), "newer release"),
        (lambda data: data.pop("format"), "not written by"),
        (lambda data: data["winners"].append(data["winners"][0]), "two winners"),
        (lambda data: data["trials"][-1].update(outcome="fine"), "trials.3.outcome"),
        (lambda data: data["winners"][-1]["final"].update(points=[{"x": float("nan")}]), "winners.1.final"),
        (
            lambda data: data["winners"][-1]["final"]["finalists"][0].update(samples_us=[[1e999]]),
            "samples_us",
        ),
        (last_winner(time_us=float("nan")), "winners.1.time_us"),
        (last_winner(time_us=-1), "winners.1.time_us"),
        (last_winner(tim_us=1), "winners.1.tim_us"),
        (last_winner(op="a\0"), "winners.1.op"),
        (last_winner(gpu="\udcff"), "winners.1.gpu"),
        (last_winner(gpu="NVIDIA"), "winners.1.gpu"),
        (last_winner(version=2**70), "winners.1.version"),
        (last_winner(bucket={"rows": [9, 1]}), "winners.1.bucket"),
        (last_winner(config={"a": "x" * 5000}), "longer than"),
    ],
)
def test_a_bad_file_changes_nothing(store, exported, command, damage, cause):
    file = exported(winner(), winner(rows=99))
    data = json.loads(file.read_text())
    damage(data)
    file.write_text(json.dumps(data))
    ran = command("import", file)
    assert ran.code == 2 and cause in ran.err
    assert (store.revision(), store.searched()) == (0, [])


@pytest.mark.parametrize("content", [None, b"", b"[]", b'{"format": "cutedsl', b"\xff\x00\x01", b"[" * 10**5])
def test_what_is_no_export_is_named_so(tmp_path, command, content):
    if content is not None:
        (tmp_path / "x.json").write_bytes(content)
    ran = command("import", tmp_path / "x.json")
    assert ran.code == 2 and "cannot import" in ran.err and not (tmp_path / "tuner.db").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_still_imports(store, exported, command, encoding):
    file = exported(winner())
    file.write_text(json.dumps(json.loads(file.read_text()), indent=2), encoding, newline="\r\n")
    assert command("import", file).code == 0 and store.winners() == [winner()]


def test_export_never_overwrites_the_database(store, command, tmp_path):
    promote(store, winner())
    assert command("export", tmp_path / "tuner.db").code == command("export", tmp_path).code == 2
    assert command("export", tmp_path / "missing" / "x.json").code == 1
    assert store.winners() == [winner()]


def test_push_says_what_it_lacks(store, command, service, monkeypatch):
    promote(store, winner())
    url = service(token="client", publish_token="publish").base_url
    assert "--url" in command("push").err
    assert "TUNER_PUBLISH_TOKEN" in command("push", "--url", url).err
    monkeypatch.setenv("TUNER_PUBLISH_TOKEN", "hunter2")
    ran = command("push", "--url", url)
    assert ran.code == 1 and "401" in ran.err and "hunter2" not in ran.err


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_an_export_keeps_the_permissions_of_the_file_that_it_replaces(exported, mode):
    exported(winner()).chmod(mode)
    assert exported(winner(rows=99)).stat().st_mode & 0o777 == mode


def test_a_long_list_of_another_name_is_refused_before_its_end(tmp_path, command):
    (path := tmp_path / "x.json").write_text('{"x":[' + "{}," * 100)
    assert "not written by" in command("import", path).err


@pytest.mark.parametrize(
    "items", [b'"winners":[', b'"trials":[', b'"winners":[{"final":[', b'"winners":[],"x":{"y":[']
)
@pytest.mark.parametrize("route", [("import",), ("lookup", "--op", "scale", "--shape", "rows=8", "--url")])
def test_a_small_file_that_unpacks_to_much_is_refused_in_little_memory(tmp_path, command, items, route):
    head = b'{"format":"cutedsl-tuner","format_version":1,"revision":1,'
    (bomb := tmp_path / "x.json.gz").write_bytes(gzip.compress(head + items + b'"ab",' * 8_000_000, 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tuner.spec.json_stream.MAX_ITEM_CHARS", 1000)
        patch.setattr("tuner.runtime.files.PIECE_BYTES", 1 << 16)
        command(*route, tmp_path / "missing.json")  # Imports are not counted.
        tracemalloc.start()
        ran, peak = command(*route, bomb), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert ran.code and str(bomb) in ran.err and peak < 10 << 20
