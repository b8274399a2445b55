"""Configs with `dynamic`, whose blocks claim their tiles from an atomic counter."""

import random
import subprocess
import sys

import pytest
import torch

from tests.kernels.grouped.test_space import check
from tuner.kernels.grouped.kinds import NAMES
from tuner.measure.tensors import SeededTensors
from tuner.ops import grouped_gemm
from tuner.spec import registry
from tuner.spec.device import H100

# With k=8 a tile is one stage, so that one producer gets as far ahead of another as it can.
SHAPES = [
    ("glu", {"k": 8}),
    ("glu", {"k": 712, "gather": True}),
    ("plain", {"k": 8, "gather": True}),
    ("plain", {"k": 328, "prob": True}),
    ("dglu", {"k": 392, "prob": True, "dprob": True, "act": True}),
    ("quant", {"k": 16, "n": 1008}),
    ("glu", {"k": 656, "n": 1088, "gather": True, "dtype": "e4m3", "out_dtype": "e4m3"}),
    ("wgrad", {"k": 1032, "rows": 900}),
    ("wgrad", {"k": 1032}),
]


def dynamic_configs(op, problem, device):
    return [config for config in op.configs(op.bucket(problem), device) if config.get("dynamic")]


def sample(kind, fields, device):
    """An operator, a problem, and a config for each cluster shape."""
    op, rng = registry.get(NAMES[kind]), random.Random(f"{kind}{fields}")
    problem = op.problem({"experts": 70, "n": 1000, "rows": 20000, **fields})
    configs = dynamic_configs(op, problem, device)
    return op, problem, list({one["cluster"]: one for one in rng.sample(configs, len(configs))}.values())


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "fields"), SHAPES, ids=str)
def test_claimed_tiles_match_the_reference_and_repeat_exactly(kind, fields, hopper):
    op, problem, configs = sample(kind, fields, hopper)
    assert len(configs) > 1
    for config in configs:
        check(op, problem, config, "cuda:0")


@pytest.mark.gpu
def test_graphs_that_replay_at_once_do_not_share_a_counter(hopper):
    op, problem, (config, *_) = sample("plain", {"k": 328}, hopper)
    args = op.case(problem, "skewed", SeededTensors("cuda:0")).args
    operands = [args[name] for name in ("x", "w", "offsets")]
    expected = grouped_gemm(*operands, config={k: v for k, v in config.items() if k != "dynamic"})
    grouped_gemm(*operands, config=config)
    graphs, streams, results = [torch.cuda.CUDAGraph() for _ in "ab"], [torch.cuda.Stream() for _ in "ab"], []
    for graph in graphs:
        with torch.cuda.graph(graph):
            results.append(grouped_gemm(*operands, config=config))
    for _ in range(8):
        for graph, stream, result in zip(graphs, streams, results, strict=True):
            with torch.cuda.stream(stream):
                result.fill_(float("nan"))
                graph.replay()
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected) for result in results)


IN_A_GREEN_CONTEXT = """
import torch, torch.cuda.green_contexts
from cuda.bindings import driver
from tests.kernels.grouped.test_tile_counter import SeededTensors, grouped_gemm, sample
from tuner.runtime.devices import describe

op, problem, configs = sample("plain", {"k": 328}, describe(torch.device("cuda:0")))
configs += [{knob: value for knob, value in config.items() if knob != "dynamic"} for config in configs]
assert any(config["cluster"] != (1, 1) for config in configs)
args = op.case(problem, "skewed", SeededTensors("cuda:0")).args
operands = [args[name] for name in ("x", "w", "offsets")]
expected = [grouped_gemm(*operands, config=config) for config in configs]
torch.cuda.synchronize()
green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
green.set_context()
context = int(driver.cuCtxGetCurrent()[1])
for config, wanted in zip(configs, expected):
    out = torch.full_like(wanted, torch.nan)
    assert torch.equal(grouped_gemm(*operands, out=out, config=config), wanted), config
assert int(driver.cuCtxGetCurrent()[1]) == context
green.pop_context()
"""


@pytest.mark.gpu
def test_a_green_context_that_holds_only_some_blocks_at_once_gives_the_same_bits(hopper, pytestconfig):
    script = [sys.executable, "-c", IN_A_GREEN_CONTEXT]
    subprocess.run(script, cwd=pytestconfig.rootpath, check=True, timeout=120)


@pytest.mark.parametrize("dtype", ["bf16", "e4m3"])
def test_only_calls_of_several_waves_are_offered_the_counter(dtype):
    op, shape = registry.get("grouped_gemm_glu"), {"experts": 128, "k": 2048, "n": 768, "dtype": dtype}
    assert not dynamic_configs(op, op.problem({**shape, "rows": 128}), H100)
    assert dynamic_configs(op, op.problem({**shape, "rows": 131072}), H100)


def test_the_weight_gradient_uses_the_counter_by_default():
    op = registry.get("grouped_gemm_wgrad")
    problem = op.problem({"experts": 512, "k": 2048, "n": 1024, "rows": 163840})
    assert op.ranked(op.bucket(problem), H100)[0]["dynamic"]
