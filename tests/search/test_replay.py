import math
from pathlib import Path

import pytest

from tuner.search.recording import read_recording
from tuner.search.replay import slowdown
from tuner.search.sampler import SAMPLERS

SPACES = Path(__file__).parent / "spaces"
SPACE, OTHER = SPACES / "glu_gpt_oss_20b_2048.csv", SPACES / "glu_qwen3_30b_2048.csv"


def curve(command, *args):
    return command("replay", *args, "--json").json()["slowdown"]


@pytest.fixture
def small(tmp_path):
    (tmp_path / "small.csv").write_text("tile,ms\n1,\n2,4\n3,8\n4,2\n")
    return tmp_path / "small.csv"


def test_the_curve_is_best_over_optimum_with_one_value_for_each_trial(command, small):
    assert curve(command, small, "--sampler", "grid", "--trials", 6) == pytest.approx([4, 2, 2, 1, 1, 1])


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_sampler_reaches_the_optimum_of_a_space_that_it_exhausts(command, sampler):
    got = curve(command, SPACE, "--sampler", sampler, "--trials", 66, "--seeds", 2)
    assert got == sorted(got, reverse=True)
    assert got[0] > got[65] == 1


def test_seeds_are_averaged_geometrically(command):
    options = (SPACE, "--sampler", "random", "--trials", 5)
    first, second = (curve(command, *options, "--seeds", 1, "--seed", seed) for seed in (0, 1))
    assert first != second
    means = [math.sqrt(one * other) for one, other in zip(first, second, strict=True)]
    assert curve(command, *options, "--seeds", 2) == pytest.approx(means)


def test_a_warm_start_measures_the_other_winner_first(command, small, tmp_path):
    (tmp_path / "other.csv").write_text("tile,ms\n2,5\n3,1\n4,3\n9,2\n")
    assert curve(command, small, "--warm-start", tmp_path / "other.csv", "--trials", 2) == pytest.approx(
        [4, 1]
    )


def test_the_model_beats_chance_on_our_own_kernel_without_its_cost_model(tmp_path):
    excess = dict.fromkeys(["auto", "random"], 0)
    for path in SPACES.glob("*.csv"):
        (tmp_path / path.name).write_text(path.read_text().replace(",cost", ",remark"))
        recording = read_recording(tmp_path / path.name)
        for sampler in excess:
            excess[sampler] += slowdown(recording, 24, range(10), sampler=sampler)[-1] - 1
    assert excess["auto"] < 0.7 * excess["random"]


def test_the_report_names_the_knobs_and_the_trial_that_came_close(command, small):
    out = command("replay", small, "--sampler", "grid", "--trials", 5).out
    assert "4 configs, of which 1 failed. Knobs: tile" in out
    assert "Within 10% of the optimum at trial 4." in out


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (("--sampler", "best"), "unknown sampler"),
        (("--trials", 0), "--trials"),
        (("--seeds", 0), "--seeds"),
        (("--warm-start", OTHER), "shares no config"),
        (("--warm-start", "absent.csv"), "cannot read absent.csv"),
        (("--warm-start", SPACES), "cannot read"),
    ],
)
def test_bad_input_is_one_message(command, small, args, cause):
    ran = command("replay", small, *args)
    assert (ran.code, ran.out) == (2, "")
    assert cause in ran.err
