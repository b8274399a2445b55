"""A winner that was tuned on a warm-up's zeros, on which a wrong config agrees with the right ones."""

import time

import pytest
import torch

import tuner
from tests.live.chunks import CHUNKS, failures
from tuner.live import decorator, state, warm_up


def factor(chunk):
    """The fastest config is the wrong one."""
    if chunk != 16:
        time.sleep(0.001)
    return 3 if chunk == 16 else 2


def doubling():
    return tuner.autotune(CHUNKS)(lambda x, scale=1.0, *, chunk: x * scale * factor(chunk))


@pytest.mark.parametrize(
    "blank", [(torch.zeros(4),), (torch.full((4,), torch.nan),), (torch.ones(0),), (torch.ones(4), 0.0)]
)
def test_the_first_real_call_is_tuned_again(store, blank):
    double = doubling()
    for _ in range(3):
        double(*blank)
    assert store.revision() == 1 and store.winners()[0].config == {"chunk": 16}
    for _ in range(3):
        assert double(torch.ones(4), 1.0).tolist() == [2] * 4
    assert store.revision() == 2 and store.winners()[0].live["verified"]
    assert failures(store) == {16: "wrong_result"}


def test_so_is_a_stored_winner(store):
    doubling()(torch.zeros(4))
    assert doubling()(torch.ones(4)).tolist() == [2] * 4 and store.winners()[0].live["verified"]


def test_a_second_output_with_values_does_not_hide_the_warm_up(store):
    @tuner.autotune(CHUNKS)
    def normalise(x, weight, out, chunk):
        torch.mul(x, weight * factor(chunk), out=out)
        return (x.square().mean(1) + 1).rsqrt()

    for fill in (0.0, 1.0):
        normalise(torch.full((3, 4), fill), torch.ones(4), out := torch.zeros(3, 4))
        assert store.winners()[0].live["verified"] == bool(fill)
    assert out.tolist() == [[2] * 4] * 3


def test_a_small_input_of_zeros_is_no_warm_up(store):
    add = tuner.autotune(CHUNKS)(lambda x, bias, chunk: x + bias)
    for fill in (0.0, 1.0):
        add(torch.ones(3, 4), torch.full((4,), fill))
    assert store.revision() == 1 and store.winners()[0].live["verified"]


def test_inputs_may_get_their_values_one_after_the_other(store):
    double = doubling()
    for x, scale in [(0.0, 0.0), (1.0, 0.0), (0.0, 0.0), (1.0, 0.0)]:
        double(torch.full((4,), x), torch.full((4,), scale))
    assert store.revision() == 2
    assert double(torch.ones(4), torch.ones(4)).tolist() == [2] * 4


def test_a_result_that_is_always_zero_is_not_watched_for_ever(store, monkeypatch):
    looks = []
    monkeypatch.setattr(warm_up, "_MOST_CALLS", 3)
    nothing = tuner.autotune(CHUNKS)(lambda x, chunk: x * 2)
    nothing(torch.zeros(4))
    monkeypatch.setattr(warm_up, "is_blank", lambda value: not looks.append(value))
    for _ in range(10):
        nothing(torch.zeros(4))
    assert len(looks) == 3 and store.revision() == 1


def test_watched_calls_share_one_launch_as_it_may_take_a_compile(monkeypatch):
    double = doubling()
    double(torch.zeros(4))
    monkeypatch.setattr(decorator._FunctionCall, "first_launch", None)
    assert double(torch.zeros(4)).tolist() == [0] * 4


def test_without_memory_for_copies_the_winner_stays(store, monkeypatch):
    double = tuner.autotune(CHUNKS)(lambda x, chunk: x.mul_(2))
    double(torch.zeros(4))
    monkeypatch.setattr(state, "free_bytes", lambda device: 0)
    assert double(torch.ones(4)).tolist() == [2] * 4 and store.revision() == 1
