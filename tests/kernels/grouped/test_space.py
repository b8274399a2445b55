"""Every config of every operator computes the reference: a seeded sample of options, sizes and configs."""

import random

import pytest
import torch

from tuner.kernels.grouped.kinds import NAMES
from tuner.measure.tensors import SeededTensors
from tuner.measure.verify import Verifier
from tuner.runtime.devices import describe
from tuner.runtime.kernel_cache import build, compile_kernel
from tuner.spec import registry
from tuner.spec.device import H100
from tuner.spec.gpus import named

ARRANGEMENTS = [(layout, major) for layout in ("halves", "interleaved", "blocks32") for major in "kn"]


def samples(**counts):
    return pytest.mark.parametrize(
        ("kind", "seed"), [(kind, i) for kind in counts for i in range(counts[kind])]
    )


def draw(kind, seed, device, impl, scale, **fixed):
    """An operator, a problem with a random mix of options, and one of its configs."""
    rng, (kind, fp8, _) = random.Random(f"{kind}{seed}"), kind.partition("_fp8")
    op = registry.get(NAMES[kind])
    layout, major = ARRANGEMENTS[seed % len(ARRANGEMENTS)]
    experts = 1 if kind == "dense" else rng.choice([1, 5, 33, 130][: 4 if scale > 1 else 2])
    shape = {
        "experts": experts,
        "k": rng.choice([8, 111, 200, 128 * scale, 328 * scale]),
        "n": rng.choice([32, 96, 160 * scale] if layout == "blocks32" else [8, 111, 168, 120 * scale]),
        "rows": experts * rng.choice([1, 9, 70, 170 * scale]),
        "dtype": rng.choice(["bf16", "fp16"]),
        "activation": rng.choice(["swiglu", "swiglu_clamped", "gelu_tanh_glu"]),
        "layout": layout,
        "w_major": major,
        **{
            option: rng.random() < 0.4
            for option in ("bias", "alpha", "prob", "gather", "preact", "act", "dprob")
        },
    }
    shape |= {"gathered": ("none", "x", "dy")[seed % 3]} | fixed
    if fp8 or kind == "quant":
        out_dtype = rng.choice(["bf16", "fp16", "e4m3", "e4m3"])
        shape |= {"dtype": "e4m3", "out_dtype": out_dtype, "amax": rng.random() < 0.5, "w_major": "k"}
        shape["columnwise"] = out_dtype == "e4m3" and rng.random() < 0.5
        if shape["layout"] == "halves" and impl == "cute" and kind != "quant":
            shape["n"] = rng.choice([128, 384] if kind == "dglu" and out_dtype == "e4m3" else [64, 192, 512])
    problem = op.problem({field.name: shape[field.name] for field in op.fields if field.name in shape})
    return op, problem, rng.choice([c for c in op.configs(op.bucket(problem), device) if c["impl"] == impl])


def portable_device(where):
    """Of the GPUs, only those that Triton does not serve have a PyTorch config for every problem."""
    return describe(torch.device(where)) if where == "cpu" else named("sm_75", "")


def check(op, problem, config, where, device=None):
    launch = build(op, config, problem, device or describe(torch.device(where)))
    for scenario in ("skewed", "ragged")[: 1 + len(op.checked_scenarios)]:
        case = op.case(problem, scenario, SeededTensors(where))
        Verifier(op, problem, case).check(case.call(launch), repeats=2)
    runs = []
    for _ in range(2):
        case.call(launch)()
        runs.append([case.args[name].clone().view(torch.uint8) for name in case.outputs])
    assert all(map(torch.equal, *runs))


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@samples(glu=18, plain=8, dglu=18, wgrad=12, dense=6, glu_fp8=12, dglu_fp8=12, quant=8)
def test_portable_configs_match_the_reference(kind, seed, where):
    check(*draw(kind, seed, portable_device(where), "torch", scale=1), where)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["glu", "plain", "dglu", "wgrad"])
def test_pytorchs_grouped_product_matches_the_reference(kind, hopper):
    op = registry.get(NAMES[kind])
    problem = op.problem({"experts": 5, "k": 200, "n": 168, "rows": 350})
    check(op, problem, {"impl": "torch", "method": "grouped"}, "cuda:0")


@pytest.mark.gpu
@samples(glu=60, plain=14, dglu=24, wgrad=16, dense=12, glu_fp8=36, dglu_fp8=24, quant=18)
def test_hopper_configs_match_the_reference(kind, seed, hopper):
    check(*draw(kind, seed, hopper, "cute", scale=4), "cuda:0")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "fields"),
    [("plain", {"bias": True, "alpha": True, "gather": True}), ("wgrad", {"gathered": "dy", "k": 136})],
)
def test_results_that_leave_through_tma_stop_at_the_end_of_a_group_and_of_a_row(kind, fields, hopper):
    op = registry.get(NAMES[kind])
    problem = op.problem({"experts": 37, "k": 72, "n": 328, "rows": 5000, **fields})
    configs = op.configs(op.bucket(problem), hopper)
    check(op, problem, next(c for c in configs if c.get("pingpong") and c["tile_m"] == 192), "cuda:0")


@pytest.mark.gpu
@pytest.mark.parametrize("split", [2, 4, 8])
def test_split_k_matches_the_reference(split, hopper):
    op = registry.get("gemm")
    problem = op.problem({"rows": 27, "k": 2120, "n": 200})
    configs = [config for config in op.configs(op.bucket(problem), hopper) if config.get("split") == split]
    check(op, problem, random.Random(split).choice(configs), "cuda:0")


@samples(glu=6, plain=1, dglu=1, wgrad=2, dense=1, glu_fp8=3, dglu_fp8=1, quant=1)
def test_hopper_configs_compile_without_a_gpu(kind, seed):
    op, problem, config = draw(kind, seed, H100, "cute", scale=4)
    binary = compile_kernel(op, op.kernel(config, problem, H100), H100.arch).read_bytes()
    assert binary.startswith(b"\x7fELF")
    assert b"_grouped_gemm" in binary


@pytest.mark.parametrize("kind", ["glu", "plain", "quant", "dglu", "wgrad"])
def test_on_hopper_the_heuristic_runs_the_cute_kernel(kind):
    op = registry.get(NAMES[kind])
    for shape in op.workload(H100):
        best = op.ranked(op.bucket(op.problem(shape)), H100)[0]
        assert best["impl"] == "cute"
        assert op.cost(best, op.problem({**shape, "rows": 0}), H100) > 0


def test_expert_parallelism_is_tuned_for_the_live_rows():
    op, shape = registry.get("grouped_gemm_glu"), {"experts": 16, "k": 64, "n": 64}
    shared, alone = op.problem({**shape, "rows": 1024, "ep": 8}), op.problem({**shape, "rows": 128})
    assert op.case(shared, "skewed", SeededTensors("cpu")).args["offsets"][-1] == 128
    assert op.ranked(op.bucket(shared), H100)[0] == op.ranked(op.bucket(alone), H100)[0]


@pytest.mark.parametrize("rows", [1, 100, 20000])
def test_the_dense_heuristic_is_cublas(rows):
    op = registry.get("gemm")
    assert op.ranked(op.bucket(op.problem({"rows": rows, "k": 4096, "n": 4096})), H100)[0]["method"] == "mm"
