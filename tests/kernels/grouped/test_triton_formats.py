"""The Triton kernels for 4-bit weights, block-scaled operands, int8, lists of weights and the quantisers."""

import os
import random
import re
import subprocess
import sys

import pytest
import torch

from tests.kernels.grouped.oracle import decoded
from tests.kernels.grouped.test_space import check
from tests.kernels.grouped.test_triton import A100, B200, MI300, RTX_5090, compiled, forced, pose_as  # noqa: F401
from tests.kernels.quantise.test_quantisers import check_bytes_beside_the_ties, check_e2m1_rounding
from tuner import ops
from tuner.kernels.formats import ROW_FORMATS
from tuner.kernels.grouped.triton import plan
from tuner.measure.tensors import SeededTensors
from tuner.measure.verify import Verifier
from tuner.runtime import dispatch
from tuner.runtime.kernel_cache import build
from tuner.spec import registry
from tuner.spec.device import H100
from tuner.spec.provenance import version

GPT_OSS = {"activation": "swiglu_clamped", "layout": "interleaved", "bias": True, "gather": True}
BACKWARD = {"prob": True, "dprob": True, "act": True}
CASES = [
    ("grouped_gemm_glu", {"w_dtype": "mxfp4", **GPT_OSS}),
    ("grouped_gemm_glu", {"w_dtype": "nvfp4", "alpha": True, "preact": True, "dtype": "fp16", "n": 40}),
    ("grouped_gemm_glu", {"w_dtype": "int4", "group": 96, "w_zero": True, "layout": "blocks32"}),
    ("grouped_gemm", {"w_dtype": "nvfp4", "k": 208, "prob": True}),
    ("grouped_gemm", {"w_dtype": "int4", "group": 128, "k": 384, "dtype": "fp16"}),
    ("grouped_gemm", {"w_dtype": "mxfp4", "w_major": "n", "dtype": "fp16"}),
    ("grouped_gemm_dglu", {"w_dtype": "int4", "w_zero": True, **BACKWARD}),
    ("grouped_gemm_dglu", {"w_dtype": "nvfp4", "alpha": True, "layout": "interleaved", "k": 111}),
    ("grouped_gemm_glu", {"dtype": "mxfp8", "out_dtype": "mxfp8", "gather": True}),
    ("grouped_gemm_glu", {"dtype": "nvfp4", "out_dtype": "nvfp4", **GPT_OSS}),
    ("grouped_gemm_quant", {"dtype": "mxfp4", "out_dtype": "mxfp4", "bias": True}),
    ("grouped_gemm_quant", {"dtype": "nvfp4", "out_dtype": "fp16", "alpha": True, "k": 208}),
    ("grouped_gemm_dglu", {"dtype": "mxfp4", "out_dtype": "mxfp4", **BACKWARD}),
    ("grouped_gemm_dglu", {"dtype": "mxfp8"}),
    ("grouped_gemm_glu", {"dtype": "int8", "gather": True, "bias": True}),
    ("grouped_gemm_quant", {"dtype": "int8", "k": 111, "n": 50}),
    ("gemm", {"dtype": "int8"}),
    ("grouped_gemm_glu", {"w_list": True, "gather": True}),
    ("grouped_gemm_dglu", {"w_list": True, "k": 111}),
    ("grouped_gemm_glu", {"w_dtype": "nvfp4", "w_repacked": True, "dtype": "fp16"}),
    ("grouped_gemm_dglu", {"w_dtype": "mxfp4", "w_repacked": True}),
    ("grouped_gemm", {"w_dtype": "int4", "w_repacked": True, "group": 96, "w_zero": True, "w_major": "n"}),
]
QUANTISERS = [
    *(("quantize", {"format": name}) for name in ("mxfp8", "mxfp4", "int4")),
    ("quantize", {"format": "nvfp4", "gain": True, "dtype": "fp32"}),
    ("quantize", {"format": "int4", "block": 128, "zero": True, "dtype": "fp16"}),
    ("quantize", {"format": "int8", "cols": 333}),
    ("rmsnorm_fp4quant", {"format": "mxfp4", "cols": 96}),
    ("add_rmsnorm_fp4quant", {"gain": True, "swizzled": True, "normed": True, "cols": 336}),
]


def draw(index, device, rows, **fixed):
    """One of the cases, with one of its configs."""
    name, shape = CASES[index]
    op, experts = registry.get(name), {} if name == "gemm" else {"experts": 4}
    problem = op.problem({**experts, "k": 288, "n": 96, "rows": rows, **shape, **fixed})
    configs = [one for one in op.configs(op.bucket(problem), device) if one["impl"] == "triton"]
    return op, problem, random.Random(f"{index} {rows}").choice(configs)


def check_once(op, problem, config, device, where):
    case = op.case(problem, (*op.timed_scenarios, *op.checked_scenarios)[-1], SeededTensors(where))
    Verifier(op, problem, case).check(case.call(build(op, config, problem, device)))


def check_quantiser(name, shape, device, where):
    op = registry.get(name)
    problem = op.problem({"rows": 3, "cols": 384, **shape})
    check_once(op, problem, {"impl": "triton", "warps": 1, "chunk": 256}, device, where)


def check_every_code(where):
    """Each 4-bit value is read exactly under the smallest scales and the largest, and NaN stays NaN."""
    x, offsets = torch.eye(32, device=where).bfloat16(), torch.tensor([32], device=where).int()
    w = (torch.arange(16, device=where) * 0x11 ^ 0xF0).byte().repeat(1, 16, 1)
    powers = torch.tensor([3, 4, 30, 100, 126, 127, 128, 129, 200, 252, 255] + [127] * 5)
    bytes_of_e4m3 = torch.tensor([0, 1, 7, 8, 0x38, 0x3F, 0x7E, 0x7F] * 4)
    for format, scales in (
        ("mxfp4", powers.byte().view(1, 16, 1)),
        ("nvfp4", bytes_of_e4m3.byte().view(2, 16).T.contiguous()[None].view(torch.float8_e4m3fn)),
        ("int4", 2.0 ** torch.arange(-8, 8).bfloat16().view(1, 16, 1)),
    ):
        out = ops.grouped_gemm(x, w, offsets, format=format, w_scale=scales.to(where))
        expected = decoded(format, w.cpu(), scales)[0].T
        torch.testing.assert_close(out.double().cpu(), expected, rtol=0, atol=0, equal_nan=True)


def interpret():
    """Each case takes a config of another GPU, and one of each block-scaled format also one of Blackwell."""
    plan.SEARCHED_EXPERTS = (4, 4)
    for index, (name, shape) in enumerate(CASES):
        native = [B200] * (shape.get("out_dtype") in ROW_FORMATS and name != "grouped_gemm_dglu")
        for device in [(H100, A100, MI300)[index % 3], *native]:
            check_once(*draw(index, device, rows=14), device, "cpu")
    for name, shape in QUANTISERS:
        check_quantiser(name, shape, MI300, "cpu")
    dispatch.describe = lambda where: MI300
    check_every_code("cpu")
    check_e2m1_rounding("cpu")
    check_bytes_beside_the_ties("cpu")


@pytest.mark.skipif(
    version("triton").startswith("3.6."), reason="its interpreter cannot loop with a new NumPy"
)
def test_results_in_the_interpreter():
    code = "import tests.support.triton_interpreter, tests.kernels.grouped.test_triton_formats as t"
    subprocess.run(
        [sys.executable, "-c", f"{code}; t.interpret()"],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        check=True,
    )


def binary_of(shape, device, compiled):  # noqa: F811
    op = registry.get("grouped_gemm_glu")
    problem = op.problem({"experts": 8, "k": 2880, "n": 2880, "rows": 16, **shape})
    op.warmup(op.ranked(op.bucket(problem), device)[0], problem, device)()
    return compiled[0].asm


@pytest.mark.parametrize(
    ("device", "shape", "instruction"),
    [
        (B200, {"dtype": "mxfp8"}, r"tcgen05\.mma\S*kind::mxf8f6f4\.block_scale"),
        (B200, {"dtype": "mxfp4"}, r"tcgen05\.mma\S*kind::mxf4\.block_scale"),
        (B200, {"dtype": "nvfp4"}, r"tcgen05\.mma\S*kind::mxf4nvf4\.block_scale"),
        (A100, {"dtype": "int8"}, r"mma\.sync\S*s32\.s8\.s8"),
    ],
    ids=["mxfp8", "mxfp4", "nvfp4", "int8"],
)
def test_the_tensor_cores_take_the_operands_as_they_are(device, shape, instruction, compiled):  # noqa: F811
    assert re.search(instruction, binary_of(shape, device, compiled)["ptx"])


@pytest.mark.parametrize("repacked", [False, True])
def test_wgmma_that_reads_decoded_weights_from_registers_is_awaited(repacked, compiled):  # noqa: F811
    code = binary_of({"w_dtype": "mxfp4", "w_repacked": repacked}, H100, compiled)["ttgir"]
    assert re.search(r"warp_group_dot .*dot_op", code) and set(re.findall(r"pendings = (\d)", code)) == {"0"}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("index", "rows"),
    [*((at, 700) for at in range(len(CASES))), *((at, 30) for at in range(0, len(CASES), 2))],
)
def test_configs_match_the_reference(index, rows, monkeypatch):
    check(*draw(index, pose_as(None, monkeypatch), rows), "cuda:0")


@pytest.mark.gpu
@pytest.mark.parametrize("index", [0, 7, 8, 14])
def test_they_match_it_with_amperes_instructions(index, monkeypatch):
    check(*draw(index, pose_as(A100, monkeypatch), 200), "cuda:0", A100)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "shape"), QUANTISERS)
def test_the_quantisers_match_the_reference(name, shape, monkeypatch):
    check_quantiser(name, shape, pose_as(None, monkeypatch), "cuda:0")


@pytest.mark.gpu
def test_every_code_on_the_gpu():
    check_every_code("cuda:0")


@pytest.mark.gpu
def test_decoded_weights_repeat_their_bits_under_load(hopper):
    """With several blocks to a multiprocessor, a WGMMA may start late enough to find its registers reused."""
    op, problem, config = draw(0, hopper, 256 * 20, experts=256, k=4096, n=256)
    launch, case = build(op, config, problem, hopper), op.case(problem, "even", SeededTensors("cuda:0"))
    Verifier(op, problem, case).check(case.call(launch), repeats=50)


@pytest.mark.gpu
def test_a_graph_keeps_the_addresses_of_a_list():
    x, *w = (torch.randn(64, 64, device="cuda:0").bfloat16() for _ in range(71))
    offsets = torch.arange(70, device="cuda:0").int()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ops.grouped_gemm(x, w, offsets)
    ops.grouped_gemm(x, w[::-1], offsets)
    w[5].neg_()
    graph.replay()
    assert torch.equal(out, ops.grouped_gemm(x, torch.stack(w), offsets))
