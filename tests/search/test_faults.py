"""Candidates that crash, hang, cheat or are wrong only sometimes never win, and never end the sweep."""

import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

import tuner
from tests import toys
from tests.toys import Toy
from tuner.db.store import Store
from tuner.spec.errors import StorageError

HONEST = {"how": "right", "delay": 4}


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def swept(op, device="cpu", **options):
    """The one bucket's result, and its trials."""
    (result,) = tuner.sweep(op, device=device, sampler="grid", **options).results
    with Store() as store:
        assert store.winner(result.key) == result.winner
        return result, store.trials(result.key)


def assert_rejected(op, faults, device="cpu", **options):
    """Each fault's config is the fastest, and comes after an honest one that filled the output."""
    result, trials = swept(
        op((("right", 12), *((how, 0) for how in faults), ("right", 4))), device, **options
    )
    last = {trial.config["how"]: trial for trial in trials}
    assert {how: (last[how].outcome, words in last[how].error) for how, (_, words) in faults.items()} == {
        how: (outcome, True) for how, (outcome, _) in faults.items()
    }, last
    assert all(last[how].time_us is None for how in faults)
    assert result.winner.config == HONEST


def test_a_candidate_that_dies_is_stored_and_the_sweep_goes_on():
    faults = {
        "segfault": ("crash", "Segmentation fault"),
        "abort": ("crash", "last words"),
        "raises": ("crash", "RuntimeError: too many resources"),
        "greedy": ("out_of_memory", "allocate"),
        "crashes_in_the_final": ("crash", "Abort"),
    }
    assert_rejected(Toy, faults)


def test_a_candidate_that_never_returns_is_killed_with_its_children(tmp_path, monkeypatch):
    monkeypatch.setenv("TOY_PIDS", str(tmp_path / "pids"))
    assert_rejected(Toy, {"hang": ("timeout", "no answer after 1.5 s")}, timeout=1.5)
    worker, _, helper = (tmp_path / "pids").read_text().split()
    assert all_end([worker, helper])


def test_a_failed_compile_is_stored_and_its_fallback_gets_no_time():
    faults = {
        "raises": ("compile_error", "too many resources"),
        "abort": ("compile_error", "last words"),
        "hang": ("timeout", "of compiling"),
    }
    assert_rejected(toys.Compiled, faults, timeout=1.5)


def test_a_fast_wrong_candidate_is_rejected(device):
    faults = {
        "skips_a_row": ("wrong_result", "unwritten in 1 of 8 rows"),
        "slightly_off": ("wrong_result", "wrong in 8 of 8 rows"),
        "overruns": ("wrong_result", "outside its output"),
        "changes_its_input": ("wrong_result", "read-only input x"),
        "needs_even_rows": ("wrong_result", "unwritten in 1 of"),
        "fails_when_empty": ("wrong_result", "wrong in"),
    }
    assert_rejected(Toy, faults, device)


def test_a_candidate_that_is_wrong_only_at_the_lower_edge_is_rejected_there():
    _, trials = swept(Toy((("right", 4), ("needs_even_rows", 0))), shapes="rows=16")
    assert (trials[-1].outcome, trials[-1].problem["rows"]) in [("wrong_result", 9), ("wrong_result", 13)]


def test_a_candidate_that_is_wrong_one_run_in_ten_is_rejected():
    assert_rejected(Toy, {"flaky": ("wrong_result", "wrong in")})


def test_a_candidate_that_keeps_an_input_of_an_earlier_call_is_rejected():
    found = "wrong_result", "called again with other values, out is wrong in"
    assert_rejected(toys.Remembering, dict.fromkeys(["keeps_x", "keeps_w", "keeps_order"], found))


@pytest.mark.gpu
def test_faults_that_only_a_gpu_has():
    faults = {
        "other_stream": ("wrong_result", "unwritten"),
        "illegal_access": ("crash", "CUDA error"),
        "synchronises": ("crash", "captur"),
        "spins": ("timeout", "no answer"),
    }
    assert_rejected(Toy, faults, "cuda:0", timeout=4)


def test_every_run_of_an_in_place_operator_starts_from_the_same_inputs(device):
    result, trials = swept(toys.InPlace(), device)
    assert [trial.outcome for trial in trials] == ["ok"] * 3
    assert result.winner.config["delay"] == 1


def test_the_winner_holds_in_every_timed_scenario():
    result, _ = swept(Toy((("right", 12), ("slow_when_even", 3), ("right", 4))))
    assert result.winner.config == HONEST
    assert [point["scenario"] for point in result.winner.final.points] == ["skewed", "even", "skewed"]


def test_a_broken_reference_is_blamed_on_no_config():
    result, trials = swept(toys.BrokenReference())
    assert (result.status, trials) == ("failed", [])
    assert "KeyError: 'bias'" in result.error


def test_a_standing_winner_that_turns_out_wrong_is_withdrawn(monkeypatch):
    monkeypatch.setenv("TOY_FIXED", "1")
    assert swept(Toy((("needs_a_fix", 0),)))[0].winner
    monkeypatch.delenv("TOY_FIXED")
    assert swept(Toy((("needs_a_fix", 0), ("raises", 0))))[0].winner is None


def test_timings_on_a_loaded_device_promote_nothing(monkeypatch):
    op = Toy((("right", 4), ("loads_the_device", 0)))
    result, _ = swept(op)
    assert result.winner is None and "another process is loading cpu" in result.error
    monkeypatch.setenv("TOY_FIXED", "1")
    assert swept(op)[0].winner.config["how"] == "loads_the_device"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_worker_memory_stays_bounded_over_thousands_of_candidates(tmp_path, monkeypatch):
    monkeypatch.setenv("TOY_SIZES", str(tmp_path / "sizes"))
    _, trials = swept(toys.Leaky(tuple(("right", i) for i in range(2100))))
    sizes = [int(pages) * resource.getpagesize() >> 20 for pages in (tmp_path / "sizes").read_text().split()]
    assert len(trials) == 2100
    assert max(sizes) - sizes[0] < 1100


def test_a_full_disk_in_a_worker_is_not_held_against_the_config(monkeypatch):
    op = Toy((("right", 4), ("full_disk", 0)))
    with pytest.raises(StorageError, match="No space left"):
        swept(op)
    monkeypatch.setenv("TOY_FIXED", "1")
    result, trials = swept(op)
    assert (result.trials, [trial.outcome for trial in trials]) == (1, ["ok", "ok"])


def test_a_database_that_cannot_grow_keeps_what_it_has_and_the_sweep_resumes(tmp_path):
    limits, seen = resource.getrlimit(resource.RLIMIT_FSIZE), []

    def fill_the_disk(event):
        if hasattr(event, "trial"):
            seen.append(event.trial)
            resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))

    try:
        with pytest.raises(StorageError, match="cannot use the database"):
            swept(Toy(), progress=fill_the_disk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    result, trials = swept(Toy())
    assert (trials[:1], result.trials, result.winner.config["delay"]) == (seen, 2, 1)


@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_sweep_leaves_no_process_and_resumes(tmp_path, monkeypatch, blow):
    pids = tmp_path / "pids"
    monkeypatch.setenv("TOY_PIDS", str(pids))
    command = [sys.executable, "-m", "tuner", "sweep", "--op", "tests.toys:HANGS_ONCE", "--sampler", "grid"]
    with subprocess.Popen(
        [*command, "--device", "cpu"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not pids.exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        process.send_signal(blow)
        said = process.stderr.read()
    assert all_end(pids.read_text().split())
    if blow == signal.SIGINT:
        assert process.returncode == 130 and "resumes" in said and "Traceback" not in said
    result, trials = swept(toys.HANGS_ONCE)
    assert (len(trials), result.trials, result.winner.config["delay"]) == (3, 1, 1)


def test_a_crash_is_reported_to_an_owner_that_ignores_its_children_as_a_ray_actor_may():
    code = (
        "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)\n"
        "from tuner.measure.worker import Worker\n"
        "print(Worker(background=True).call('os:abort').error)"
    )
    assert "Abort" in subprocess.check_output([sys.executable, "-c", code], text=True)


def all_end(pids):
    def running(pid):
        with suppress(OSError):
            os.kill(int(pid), 0)
            return sys.platform != "linux" or ") Z " not in Path(f"/proc/{pid}/stat").read_text()

    deadline = time.monotonic() + 20
    while any(map(running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(running, pids))
