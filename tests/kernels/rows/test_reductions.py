import math

import pytest
import torch

from tests.kernels.rows.definitions import (
    REDUCTIONS,
    agree,
    arguments,
    check,
    define,
    normal,
    offset,
    run,
    sliced,
    transposed,
)
from tuner import ops
from tuner.spec.errors import InputError

SKELETONS = ["fused_add_rmsnorm_quant", "layernorm", "softmax"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_each_operator_matches_its_definition(name, dtype, device):
    for cols in (111, 2880):
        check(name, *arguments((37, cols), device, dtype))


@pytest.mark.parametrize("cols", [1, 2, 7, 8, 9, 128, 1023, 3584, 5001, 32768, 131071, 262144, 2**20 + 3])
def test_any_width(cols, device):
    for name in SKELETONS:
        check(name, *arguments((11 if cols < 10**5 else 3, cols), device))


@pytest.mark.parametrize("shape", [(64,), (3, 5, 64), (2, 1, 3, 4, 64), (0, 64), (3, 0, 64), (4, 0)])
def test_any_leading_dimensions(shape, device):
    for name in ("rmsnorm", "fused_add_rmsnorm", "softmax"):
        tensors = arguments(shape, device)
        if math.prod(shape):
            check(name, *tensors)
        else:
            assert run(name, *tensors)[0].shape == shape


@pytest.mark.parametrize("lay", [offset, sliced, lambda t: sliced(t, 3), transposed, lambda t: offset(t, 4)])
@pytest.mark.parametrize("name", ["layernorm", "fused_add_rmsnorm", "fused_add_rmsnorm_quant"])
def test_any_strides_and_alignment(name, lay, device):
    for moved in ([0], [1], [0, 1], [2, 3]):
        tensors = arguments((9, 1536), device)
        check(name, *(lay(t) if index in moved else t for index, t in enumerate(tensors)))


@pytest.mark.parametrize("dim", [128, 111])
def test_a_slice_of_qkv_is_normalised_where_it_lies(dim, device):
    qkv, weight = normal((7, 12 * dim), device), normal((dim,), device, seed=1)
    before = qkv.clone()
    q = qkv[:, 2 * dim : 7 * dim].view(7, 5, dim)
    (wanted,) = define("rmsnorm", q, None, weight, None)
    agree(ops.rmsnorm(q, weight), wanted)
    assert ops.rmsnorm(q, weight, out=q) is q
    agree(q, wanted)
    assert torch.equal(qkv[:, : 2 * dim], before[:, : 2 * dim])
    assert torch.equal(qkv[:, 7 * dim :], before[:, 7 * dim :])


def test_three_unmergeable_leading_dimensions_and_expanded_rows(device):
    x, residual, weight, bias = arguments((4, 5, 6, 64), device)
    check("fused_add_rmsnorm", x[:3, :4, :5], residual[:3, :4, :5], weight, bias)
    check("rmsnorm", x[0, 0, :1].expand(9, 64), None, weight, bias)


@pytest.mark.parametrize(("start", "step"), [(0, 1), (1, 1), (0, 2)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_strided_output_keeps_its_gaps(dtype, start, step, device):
    buffer = torch.full((6, 2 * 256 + 8 + start), 2.0, device=device).to(dtype)
    columns = slice(start, start + 256 * step, step)
    name = "rmsnorm" if dtype == torch.bfloat16 else "rmsnorm_quant"
    check(name, *arguments((6, 256), device), out=buffer[:, columns])
    gaps = buffer.float()
    gaps[:, columns] = 2
    assert (gaps == 2).all()


def test_an_output_that_overlaps_its_input_is_right(device):
    buffer, weight = normal((3001, 64), device), normal((64,), device, seed=1)
    check("rmsnorm", buffer[:-1], None, weight, None, out=buffer[1:])


def test_weights_in_another_dtype_and_eps_are_honoured(device):
    x, residual, weight, bias = arguments((5, 520), device, torch.float32)
    check("layernorm", x.bfloat16(), None, weight, bias, eps=0.5)
    check("layernorm", offset(x.half()), None, offset(weight, 3), offset(bias, 2), eps=2)
    check("gemma_fused_add_rmsnorm", x, residual, offset(weight.bfloat16()), None, eps=0.5)


def test_the_norm_is_taken_of_the_unrounded_sum(device):
    x = torch.full((1, 64), 256.0, dtype=torch.bfloat16, device=device)
    residual, weight = torch.zeros_like(x), torch.ones_like(x[0])
    residual[0, 0] = -0.5  # The sum rounds to 256 in bf16, but its norm does not round to 1.
    weight[0] = 1.9921875
    (wanted, _) = define("fused_add_rmsnorm", x, residual, weight, None)
    ops.fused_add_rmsnorm(x, residual, weight)
    assert (residual == 256).all()
    assert abs(float(x[0, 0]) - float(wanted[0, 0])) < 0.005
    x, residual = (
        torch.full_like(x, 60000, dtype=torch.float16),
        torch.full_like(x, 60000, dtype=torch.float16),
    )
    ops.fused_add_rmsnorm(x, residual, torch.ones_like(x[0]))
    assert (x == 1).all() and residual.isinf().all()


def test_layernorm_survives_a_large_mean(device):
    x, _, weight, bias = arguments((4, 4096), device, torch.float32)
    (wanted,) = define("layernorm", x + 1000, None, weight, bias)
    assert (ops.layernorm(x + 1000, weight, bias) - wanted).abs().max() < 5e-3


@pytest.mark.parametrize("cols", [111, 32768])
def test_softmax_takes_masked_and_huge_entries(cols, device):
    x = normal((6, cols), device)
    x[0, 1:], x[1], x[2, : cols // 2] = -math.inf, -math.inf, torch.finfo(x.dtype).min
    x[3] *= 1e30
    x[4, 5], x[5] = math.nan, torch.finfo(x.dtype).min
    torch.testing.assert_close(ops.softmax(x), torch.softmax(x.float(), -1).to(x.dtype), equal_nan=True)


def test_nan_in_one_row_stays_there(device):
    x, _, weight, bias = arguments((9, 111), device)
    x[4] = math.nan
    assert ops.layernorm(x, weight, bias).isnan().any(1).tolist() == [row == 4 for row in range(9)]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8_saturates_and_reads_a_scale_tensor(dtype, device):
    x, _, weight, _ = arguments((8, 256), device)
    limit, out = torch.finfo(dtype).max, torch.empty(8, 256, dtype=dtype, device=device)
    ops.rmsnorm_quant(out, x, weight, torch.tensor([1 / limit], device=device))
    agree(out, define("rmsnorm", x, None, weight, None)[0] * limit)
    assert out.float().max() == limit and out.float().min() == -limit


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: ops.rmsnorm(x, w[:-1]), r"weight has shape \(63,\), but must be \(64,\)"),
        (lambda x, w: ops.rmsnorm(x, None), "weight is a NoneType"),
        (lambda x, w: ops.rmsnorm([1.0], w), "input is a list"),
        (lambda x, w: ops.rmsnorm(x.double(), w), "input is torch.float64"),
        (lambda x, w: ops.rmsnorm(x, w.to("meta")), "weight is on meta"),
        (lambda x, w: ops.rmsnorm(x, w, out=x.float()), "out is torch.float32"),
        (lambda x, w: ops.rmsnorm(x, w, out=w.expand(4, 64)), "share memory"),
        (lambda x, w: ops.softmax(x[0, 0]), "no dimensions"),
        (lambda x, w: ops.layernorm(x, w, w.float()), "beta is torch.float32"),
        (lambda x, w: ops.fused_add_rmsnorm(x, x[:2], w), "residual has shape"),
        (lambda x, w: ops.fused_add_rmsnorm(x, x, w), "same memory"),
        (lambda x, w: ops.rmsnorm_quant(x.clone(), x, w, 1.0), "float8_e4m3fn"),
        (lambda x, w: ops.rmsnorm_quant(x.to(torch.float8_e5m2), x, w, w.float()), "one value"),
        (lambda x, w: ops.rmsnorm(x, w, config={"impl": "none"}), "not a legal config"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(call, message):
    x, _, weight, _ = arguments((4, 64), "cpu")
    before = x.clone()
    with pytest.raises(InputError, match=message):
        call(x, weight)
    assert torch.equal(x, before)


@pytest.mark.gpu
@pytest.mark.parametrize("cols", [4096, 5001])
def test_more_than_two_billion_elements(cols):
    x = torch.empty(2**31 // cols + 9, cols, dtype=torch.bfloat16, device="cuda").normal_()
    weight = normal((cols,), "cuda")
    ends = x[:40].clone(), x[-40:].clone()
    ops.rmsnorm(x, weight, out=x)
    for actual, given in zip((x[:40], x[-40:]), ends, strict=True):
        agree(actual, define("rmsnorm", given, None, weight, None)[0])


@pytest.mark.gpu
def test_a_batch_stride_past_32_bits():
    buffer = torch.empty(2**31 + 4096, dtype=torch.bfloat16, device="cuda")
    x = buffer.as_strided((2, 3, 128), (2**31 + 8, 128, 1)).copy_(normal((2, 3, 128), "cuda"))
    check("rmsnorm", x, None, normal((128,), "cuda"), None)
    cos = normal((2, 64), "cuda")
    assert torch.equal(ops.rope(x, cos, cos), ops.rope(x.contiguous(), cos, cos))
    assert torch.equal(ops.elementwise(abs, x), x.abs())
