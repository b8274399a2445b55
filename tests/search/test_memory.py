"""A sweep's peak memory stays near the size of one case."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import tuner
from tests.toys import Toy
from tuner.kernels.grouped import reference
from tuner.kernels.grouped.portable import launch
from tuner.measure.failures import WrongResultError
from tuner.measure.tensors import SeededTensors
from tuner.measure.verify import Verifier
from tuner.runtime.devices import describe
from tuner.spec import registry

# The tasks of a worker, with every fixed allowance a 256th of its size. It prints the growth of its peak.
SCALED_DOWN = """
import resource, sys
from tuner.kernels.grouped import reference
from tuner.measure import memory, rig, tasks
from tuner.measure.protocol import Subject
from tuner.spec import registry
memory.BLOCK_VALUES >>= 8; rig._EXTRA_BYTES >>= 8
reference._BATCH_VALUES >>= 8; reference._MOST_HELD_VALUES >>= 8
op, config = registry.get(sys.argv[1]), {"impl": "torch", "method": "loop", "upcast": True, "chunk": 4096}
rig.rig_for("cpu")._tensors._limit_bytes >>= 8
tasks._REPEATS = 0
op.implementation(config).space_tested = sys.argv[3] == "tested"
for experts in (2, 64):
    before = int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() >> 10
    problem = op.problem({"experts": experts, "k": 1024, "n": int(sys.argv[2]), "rows": 6})
    tasks.trial(Subject(op, problem, "cpu"), config, 1.0)
    timings = tasks.final(Subject(op, problem, "cpu"), [config], [0], False)
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(peak - before, len(timings.samples[0]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="relies on glibc's allocator")
@pytest.mark.parametrize(
    ("name", "n", "timed_points"), [("grouped_gemm_glu", 256, 3), ("grouped_gemm_wgrad", 512, 1)]
)
@pytest.mark.parametrize("space", ["tested", "untested"])
def test_large_weights_are_shared_and_large_outputs_take_turns(name, n, timed_points, space):
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", SCALED_DOWN, name, str(n), space]
    printed = subprocess.check_output(command, env=environment)
    growth_kib, points = map(int, printed.split())
    assert 64 <= growth_kib / 1024 < 1.5 * 64 + 16
    assert points == timed_points


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("scenario", ["skewed", "ragged"])
def test_a_weight_gradient_in_pieces_is_the_same(monkeypatch, device, scenario):
    op = registry.get("grouped_gemm_wgrad")
    problem = op.problem({"experts": 7, "k": 64, "n": 32, "rows": 90})
    case = op.case(problem, scenario, SeededTensors(device))
    whole = Verifier(op, problem, case)
    monkeypatch.setattr(reference, "_MOST_HELD_VALUES", 0)
    monkeypatch.setattr(reference, "_BATCH_VALUES", 2 * 64 * 32)
    monkeypatch.setattr(launch, "_GRADIENT_VALUES", 3 * 64 * 32)
    in_pieces = Verifier(op, problem, case)
    portable, where = op.implementation({"impl": "torch"}), describe(torch.device(device))
    for config in portable.configs(op.bucket(problem), where):
        call = case.call(portable.bind(config, problem, where, None))
        whole.check(call)
        in_pieces.check(call)
    with pytest.raises(WrongResultError, match="out is wrong"):
        in_pieces.check(lambda: (call(), case.args["out"][5, -1].add_(1)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_reference_on_the_host_judges_alike(device):
    op = Toy()
    problem = op.problem({"rows": 8})
    case = op.case(problem, "even", SeededTensors(device))
    x, out = case.args["x"], case.args["out"].fill_(1)
    verifier = Verifier(op, problem, replace(case, in_place=("out",)))
    verifier.offload()
    verifier.check(lambda: out.mul_(2 * x), repeats=2)
    with pytest.raises(WrongResultError):
        verifier.check(lambda: out.mul_(x))


def test_running_out_of_memory_is_one_line():
    (result,) = tuner.sweep(Toy(), {"rows": 2**30, "cols": 2**20}, device="cpu").results
    assert result.status == "failed" and "allocate" in result.error and "\n" not in result.error
