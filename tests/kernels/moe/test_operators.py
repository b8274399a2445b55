"""Every config of the sort and the combine computes its reference."""

import pytest
import torch

from tuner.kernels.moe.operators import MOE_COMBINE, MOE_SORT
from tuner.measure.tensors import SeededTensors
from tuner.measure.verify import Verifier
from tuner.runtime.devices import describe
from tuner.runtime.kernel_cache import build, compile_kernel
from tuner.spec.errors import InputError
from tuner.spec.gpus import named

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


def check(op, shape, token_counts, where):
    device, tensors = describe(torch.device(where)), SeededTensors(where)
    for tokens in token_counts:
        problem = op.problem({**shape, "tokens": tokens})
        launches = [build(op, config, problem, device) for config in op.ranked(op.bucket(problem), device)]
        for scenario in op.timed_scenarios + op.checked_scenarios:
            case = op.case(problem, scenario, tensors)
            verifier = Verifier(op, problem, case)
            for launch in launches:
                verifier.check(case.call(launch), repeats=2)


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize(
    "shape",
    [
        {"experts": 128, "top_k": 8},
        {"experts": 1, "top_k": 1},
        {"experts": 37, "top_k": 3, "index_dtype": "int32"},
        {"experts": 512, "top_k": 10},
        {"experts": 1024, "top_k": 6},
        {"experts": 5000, "top_k": 2},
    ],
    ids=str,
)
def test_the_sort_matches_its_reference(shape, where):
    check(MOE_SORT, shape, (1, 4, 33, 700, *(() if where == "cpu" else (4224, 40001))), where)


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize(
    "shape",
    [
        {"top_k": 8, "cols": 2048},
        {"top_k": 2, "cols": 2880, "dtype": "fp16"},
        {"top_k": 3, "cols": 111},
        {"top_k": 1, "cols": 70},
        {"top_k": 10, "cols": 36, "dtype": "fp16"},
        {"top_k": 40, "cols": 8},
    ],
    ids=str,
)
def test_the_combine_matches_its_reference(shape, where):
    check(MOE_COMBINE, shape, (1, 67), where)


@pytest.mark.gpu
def test_the_combine_reaches_past_two_to_the_31_elements():
    problem = MOE_COMBINE.problem({"top_k": 8, "cols": 2048, "tokens": 2**17 + 3})
    device = describe(torch.device("cuda:0"))
    case = MOE_COMBINE.case(problem, "weighted", SeededTensors("cuda:0"))
    launch = build(MOE_COMBINE, MOE_COMBINE.ranked(MOE_COMBINE.bucket(problem), device)[0], problem, device)
    Verifier(MOE_COMBINE, problem, case).check(case.call(launch))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_120a"])
@pytest.mark.parametrize("op", [MOE_SORT, MOE_COMBINE], ids=lambda op: op.name)
def test_the_first_choice_is_a_kernel_that_compiles_without_a_gpu(op, arch):
    device = named(arch, "some GPU")
    problem = op.problem(op.workload(device)[0])
    kernel = op.kernel(op.ranked(op.bucket(problem), device)[0], problem, device)
    assert op.name.encode() in compile_kernel(op, kernel, arch).read_bytes()


def test_too_many_rows_are_refused():
    with pytest.raises(InputError, match="fewer tokens"):
        MOE_SORT.problem({"experts": 8, "top_k": 8, "tokens": 2**28})
