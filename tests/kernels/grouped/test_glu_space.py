"""Every config of the operator computes the reference."""

import random

import pytest
import torch

from tuner.kernels.grouped.glu import GROUPED_GEMM_GLU as OP
from tuner.measure.tensors import SeededTensors
from tuner.measure.verify import Verifier
from tuner.runtime.devices import describe
from tuner.runtime.kernel_cache import build, compile_kernel
from tuner.spec.device import H100

ARRANGEMENTS = [(layout, major) for layout in ("halves", "interleaved", "blocks32") for major in "kn"]


def draw(seed, device, impl, scale):
    """A problem with a random mix of options, and one of its configs."""
    rng = random.Random(seed)
    layout, major = ARRANGEMENTS[seed % len(ARRANGEMENTS)]
    experts = rng.choice([1, 5, 33, 130][: 4 if scale > 1 else 2])
    problem = OP.problem(
        {
            "experts": experts,
            "k": rng.choice([8, 111, 200, 128 * scale]),
            "n": rng.choice([32, 96, 160 * scale] if layout == "blocks32" else [8, 111, 168, 120 * scale]),
            "rows": experts * rng.choice([1, 9, 70, 170 * scale]),
            "dtype": rng.choice(["bf16", "fp16"]),
            "activation": rng.choice(["swiglu", "swiglu_clamped", "gelu_tanh_glu"]),
            "layout": layout,
            "w_major": major,
            **{option: rng.random() < 0.4 for option in ("bias", "alpha", "prob", "gather", "preact")},
        }
    )
    return problem, rng.choice([c for c in OP.configs(OP.bucket(problem), device) if c["impl"] == impl])


def check(problem, config, where):
    launch = build(OP, config, problem, describe(torch.device(where)))
    for scenario in ("skewed", "ragged"):
        case = OP.case(problem, scenario, SeededTensors(where))
        Verifier(OP, problem, case).check(case.call(launch), repeats=2)
    results = []
    for _ in range(2):
        case.call(launch)()
        results.append(case.args["out"].clone())
    assert torch.equal(*results)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", range(18))
def test_portable_configs_match_the_reference(seed, where):
    check(*draw(seed, describe(torch.device(where)), "torch", scale=1), where)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(72))
def test_hopper_configs_match_the_reference(seed, hopper):
    check(*draw(seed, hopper, "cute", scale=4), "cuda:0")


@pytest.mark.parametrize("seed", range(len(ARRANGEMENTS)))
def test_hopper_configs_compile_without_a_gpu(seed):
    problem, config = draw(seed, H100, "cute", scale=4)
    binary = compile_kernel(OP, OP.kernel(config, problem, H100), H100.arch).read_bytes()
    assert binary.startswith(b"\x7fELF")
    assert b"_grouped_gemm" in binary
