"""4-bit weights on the Hopper kernel."""

import random
import re
import subprocess

import numpy as np
import pytest
import torch

from tests.kernels.grouped import pairs
from tests.kernels.grouped.oracle import decoded
from tests.kernels.grouped.test_space import check
from tuner import lookup, ops
from tuner.kernels.grouped.hopper import ptx
from tuner.kernels.grouped.hopper.loaders import widening
from tuner.kernels.grouped.hopper.parts import Format
from tuner.runtime.kernel_cache import compile_kernel
from tuner.spec import registry
from tuner.spec.device import H100

EACH_FORMAT = pytest.mark.parametrize(
    ("format", "zeros"), [("mxfp4", False), ("nvfp4", False), ("int4", False), ("int4", True)]
)
EACH_TYPE = pytest.mark.parametrize("dtype", ["bf16", "fp16"])
EACH_ORDER = pytest.mark.parametrize("repacked", [False, True])


def weights(format, zeros, dtype, rows, k):
    """Random values with scales of the whole range that the type holds, and what they stand for in it."""
    torch.manual_seed(0)
    kind, shape = pairs.TYPES[dtype], (1, rows, k // 32)
    values, points = torch.randint(256, (1, rows, k // 2)).byte(), torch.randint(17, shape).byte()
    scales = {
        "mxfp4": torch.randint(*((0, 255) if dtype == "bf16" else (104, 141)), shape).byte(),
        "nvfp4": torch.randint(127, (1, rows, k // 16)).byte().view(torch.float8_e4m3fn),
        "int4": (torch.randn(shape) * 2.0 ** torch.randint(-12, 8, shape)).to(kind),
    }[format]
    points = points if zeros else None
    return values, scales, points, decoded(format, values, scales, points)[0].to(kind)


def widened(form, values, scales, points):
    """Rows of 32 weights, as four threads each make their four pairs of two of them."""
    stored = ops.repack(values, form.weights) if form.repacked else values
    words = stored[0].view(torch.int32).long().numpy().reshape(2, -1, 4)
    tables = [one[0].view(torch.uint8).long().numpy() for one in (scales, points) if one is not None]
    items = [(one @ 256 ** np.arange(one.shape[1])).reshape(2, -1) for one in tables]

    def pairs_of(row, thread):
        own = [words[row, :, thread]] if form.repacked else list(words[row].T)
        made = widening.widen(form, own, np.full(words.shape[1], thread), row, widening.factors(form, *items))
        if widening.may_exceed(form):
            further = widening.further_factors(widening.excess(*items))
            made = [pairs.multiply_pairs(form.dtype, pair, further, row) for pair in made]
        return made

    made = pairs.values(form.dtype, [[pairs_of(row, thread) for thread in range(4)] for row in (0, 1)])
    return torch.from_numpy(widening.gain(form) * made.transpose(0, 3, 2, 1, 4).reshape(-1, 32))


@pytest.fixture
def on_arrays(monkeypatch):
    for instruction in pairs.INSTRUCTIONS:
        monkeypatch.setattr(ptx, instruction.__name__, instruction)


@EACH_ORDER
@EACH_TYPE
@EACH_FORMAT
def test_the_bit_tricks_give_each_weight_exactly(format, zeros, dtype, repacked, on_arrays):
    *stored, exact = weights(format, zeros, dtype, rows=4096, k=32)
    made = widened(Format(dtype, weights=format, zeros=zeros, repacked=repacked), *stored)
    # Only in the sums, which are float32, do the largest of mxfp4 overflow.
    assert torch.equal(made.where(made.abs() < 2.0**128, made * torch.inf), exact.double())


@EACH_TYPE
def test_the_scale_that_is_nan_gives_nan(dtype, on_arrays):
    values, scales, _, _ = weights("mxfp4", False, dtype, rows=16, k=32)
    scales[0, ::3] = 255
    made = widened(Format(dtype, weights="mxfp4"), values, scales, None)
    assert torch.equal(made.isnan(), (scales[0] == 255).expand(-1, 32))


@pytest.mark.gpu
@EACH_ORDER
@EACH_TYPE
@EACH_FORMAT
def test_one_hot_rows_read_each_weight_and_no_other_rows_scale(format, zeros, dtype, repacked, hopper):
    values, scales, points, exact = weights(format, zeros, dtype, rows=288, k=352)
    scales.view(torch.uint8)[0, 5] = 255  # This is NaN in every format.
    # Like experts of four rows each get a low tile, which compiles quickly.
    x, offsets = torch.eye(352, dtype=exact.dtype).cuda(), torch.arange(4, 353, 4).int().cuda()
    w, scales, points = (
        one if one is None else torch.cat([one] * 88).cuda() for one in (values, scales, points)
    )
    w = ops.repack(w, format) if repacked else w
    out = ops.grouped_gemm(x, w, offsets, format=format, w_scale=scales, w_zero=points)
    exact[5] = torch.nan
    torch.testing.assert_close(out.T.cpu(), exact, rtol=0, atol=0, equal_nan=True)


def draw(seed, device):
    """An operator, a problem with a random mix of options, and one of its configs."""
    rng, op = random.Random(seed), registry.get("grouped_gemm_glu" if seed % 2 else "grouped_gemm")
    experts, format = rng.choice([1, 5, 33]), ("mxfp4", "nvfp4", "int4")[seed % 3]
    group = rng.choice([32, 64, 128, 512]) if format == "int4" else 32
    activation = rng.choice(["swiglu", "swiglu_clamped", "relu2"])
    shape = {
        "experts": experts,
        "k": group * rng.choice([1, 3, 11, 2880 // group]),
        "n": rng.choice([32, 96, 608]),
        "rows": experts * rng.choice([1, 9, 70, 680]),
        "dtype": rng.choice(["bf16", "fp16"]),
        "w_dtype": format,
        "w_repacked": seed % 4 > 1,
        "activation": activation,
        "layout": "halves" if activation == "relu2" else rng.choice(["halves", "interleaved", "blocks32"]),
        **{option: rng.random() < 0.4 for option in ("bias", "alpha", "prob", "gather", "preact")},
        **({"group": group, "w_zero": rng.random() < 0.5} if format == "int4" else {}),
    }
    problem = op.problem({field.name: shape[field.name] for field in op.fields if field.name in shape})
    return op, problem, rng.choice([c for c in op.configs(op.bucket(problem), device) if c["impl"] == "cute"])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_configs_match_the_reference(seed, hopper):
    check(*draw(seed, hopper), "cuda:0")


@pytest.mark.parametrize(
    "fields",
    [
        {"w_dtype": "mxfp4"},
        {"w_dtype": "nvfp4", "w_repacked": True},
        {"w_dtype": "int4", "w_zero": True, "dtype": "fp16"},
    ],
)
def test_wgmmas_take_the_weights_from_registers_and_run_four_at_a_time(fields, tmp_path):
    """With the most warpgroups, which leaves each the fewest registers."""
    disassembler = pytest.importorskip("triton").knobs.nvidia.cuobjdump.path
    op = registry.get("grouped_gemm_glu")
    problem = op.problem({"experts": 4, "k": 2880, "n": 2880, "rows": 64, "gather": True, **fields})
    configs = op.configs(op.bucket(problem), H100)
    config = next(one for one in configs if (one.get("warpgroups"), one["tile_m"]) == (4, 64))
    binary = compile_kernel(op, op.kernel(config, problem, H100), H100.arch).read_bytes()
    (cubin := tmp_path / "kernel.cubin").write_bytes(binary[binary.index(b"\x7fELF", 1) :])
    code = subprocess.check_output([disassembler, "-sass", cubin], text=True)
    widths = set(re.findall(r"HGMMA\.64x(\d+)x16\S* R\d+, R\d+, gdesc", code))
    assert widths == {"16", "32", "48", "64"}
    # An assembler that is short of registers waits after every WGMMA, or spills.
    assert 4 * code.count("WARPGROUP.DEPBAR") == code.count("HGMMA")
    assert " STL" not in code


@pytest.mark.parametrize("rows", [4, 1024, 65536])
@pytest.mark.parametrize(
    ("op", "fields", "impl"),
    [
        ("grouped_gemm_glu", {"w_dtype": "mxfp4"}, "cute"),
        ("grouped_gemm", {"w_dtype": "int4", "group": 64}, "cute"),
        ("grouped_gemm", {"w_dtype": "int4", "group": 96}, "triton"),
        ("grouped_gemm", {"w_dtype": "nvfp4", "aligned": False}, "triton"),
        ("grouped_gemm", {"w_dtype": "mxfp4", "w_major": "n"}, "triton"),
        ("grouped_gemm_dglu", {"w_dtype": "mxfp4"}, "triton"),
    ],
)
def test_the_kernel_serves_forward_products_and_leaves_the_rest_to_triton(op, fields, impl, rows):
    choice = lookup(op, arch="sm_90a", experts=32, k=2880, n=2880, rows=rows, **fields)
    assert choice.config["impl"] == impl
