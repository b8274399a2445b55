import subprocess
import sys
import time
from statistics import median

import pytest
import torch

from tuner.measure.clock import Clock


def test_every_round_runs_each_call_once_in_a_new_order():
    order = []
    calls = {name: (lambda name=name: order.append(name)) for name in "abcd"}
    samples = Clock("cpu").time(calls, rounds=10, warm_s=0, before=lambda: order.append("-"))
    rounds = {"".join(order[start : start + 8]) for start in range(0, len(order), 8)}
    assert {name: len(times) for name, times in samples.items()} == dict.fromkeys("abcd", 10)
    assert len(rounds) > 4
    assert all(one[::2] == "----" and sorted(one[1::2]) == list("abcd") for one in rounds)


def test_samples_are_microseconds_of_the_named_call():
    samples = Clock("cpu").time({"idle": lambda: None, "nap": lambda: time.sleep(0.005)}, rounds=5, warm_s=0)
    assert median(samples["idle"]) < 5000 <= min(samples["nap"])


@pytest.mark.gpu
def test_the_l2_is_cold_and_the_host_is_not_timed():
    small, large = (torch.ones(size << 18, device="cuda") for size in (1, 512))
    calls = {"small": small.sum, "large": large.sum, "slow host": lambda: (time.sleep(0.05), small.sum())}
    times = {name: median(samples) for name, samples in Clock("cuda").time(calls, warm_s=0).items()}
    assert times["large"] > 4 * times["small"]
    assert times["slow host"] == pytest.approx(times["small"], rel=0.3)


@pytest.mark.gpu
def test_another_process_is_noticed_only_while_it_loads_the_gpu():
    load = (
        "import torch; a = torch.randn(4096, 4096, device='cuda'); (a @ a).sum().item(); print(flush=True)\n"
        "input(); (a @ a).sum().item(); print(flush=True)\n"
        "while True: a @ a"
    )
    clock = Clock("cuda")
    with subprocess.Popen(
        [sys.executable, "-c", load], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        try:
            other.stdout.readline()
            assert not clock.contended()
            other.stdin.write(b"\n")
            other.stdin.flush()
            other.stdout.readline()
            assert clock.contended()
        finally:
            other.kill()
