"""The FP8 products through their functions, against float64 code that shares nothing with them."""

from itertools import pairwise

import pytest
import torch
from torch.nn.functional import silu

from tests.kernels.grouped.oracle import block_scaled, products
from tuner.measure.tensors import SeededTensors
from tuner.measure.verify import Verifier
from tuner.ops import grouped_gemm, grouped_gemm_dglu, grouped_gemm_glu, grouped_gemm_quant, quantize_fp8
from tuner.runtime.devices import describe
from tuner.runtime.kernel_cache import build
from tuner.spec import registry
from tuner.spec.errors import InputError

E4M3 = torch.float8_e4m3fn
SIZES, SPARE = (3, 0, 300, 128, 1), 5
EVERYTHING = {"out_dtype": E4M3, "return_columnwise": True, "return_amax": True}


class Operands:
    """For a product with `width` weight rows. `x` and `w` are exact in float64."""

    def __init__(self, where, width, k=384):
        x = torch.randn(sum(SIZES) + SPARE, k, device=where) * torch.rand(k, device=where).mul(4).exp2()
        self.x8, self.x_scale, self.x = block_scaled(x / 7, 1)
        self.w8, self.w_scale, self.w = block_scaled(
            torch.randn(len(SIZES), width, k, device=where) / k**0.5, 128
        )
        self.offsets = torch.tensor(SIZES, device=where).cumsum(0).int()
        self.preact = torch.randn(len(x), 2 * width, device=where, dtype=torch.bfloat16)

    def call(self, kind, **options):
        if kind == "quant":
            return grouped_gemm_quant(self.x8, self.w8, self.offsets, self.x_scale, self.w_scale, **options)
        if kind == "glu":
            return grouped_gemm_glu(
                self.x8, self.w8, self.offsets, x_scale=self.x_scale, w_scale=self.w_scale, **options
            )
        scales = {"x_scale": self.x_scale, "w_scale": self.w_scale.mT}
        return grouped_gemm_dglu(self.x8, self.w8.mT, self.offsets, self.preact, **scales, **options)

    def exact(self, kind):
        product = products(self.x, self.w, self.offsets)
        if kind == "quant":
            return product
        preact = product if kind == "glu" else self.preact.double().requires_grad_()
        gate, up = preact.chunk(2, dim=1)
        return silu(gate) * up if kind == "glu" else torch.autograd.grad(silu(gate) * up, preact, product)[0]

    def configs(self, kind, **fields):
        op = registry.get(f"grouped_gemm_{kind}")
        shape = {"experts": len(SIZES), "k": self.x.shape[1], "n": self.w.shape[1] >> (kind == "glu")}
        bucket = op.bucket(op.problem({**shape, "rows": len(self.x), "dtype": "e4m3", **fields}))
        return list(op.configs(bucket, describe(self.x.device)))


def assert_close_by_row(actual, exact, share=0.005):
    assert ((actual.double() - exact).norm(dim=1) <= share * exact.norm(dim=1)).all()


def assert_quantises(values, scale, block):
    """`values` and `scale` (broadcast to them) stand for `block`, along its last dimension."""
    largest = block.abs().amax(-1, keepdim=True)
    noise = 0.004 * block.abs().nan_to_num().max()
    zero, nan = largest == 0, largest.isnan()
    assert (scale[zero] == 1).all() and scale[nan].isnan().all()
    assert ((448 * scale - largest).abs() <= noise)[~zero & ~nan & (scale != 1)].all()
    error = (values.double() * scale - block).abs()
    assert torch.where(nan, values.float().isnan(), error <= block.abs() / 16 + noise).all()


kinds = pytest.mark.parametrize("kind", ["glu", "dglu", "quant"])


@kinds
@pytest.mark.parametrize(("width", "k"), [(256, 384), (128, 2880), (222, 111)])
def test_every_row_is_within_half_a_percent(kind, width, k, where):
    given = Operands(where, width, k)
    result = given.call(kind)
    assert result.dtype == torch.bfloat16
    assert_close_by_row(result, given.exact(kind))


@kinds
def test_every_scale_is_right_under_every_config_with_zeros_and_nan(kind, where):
    given = Operands(where, 384 if kind == "quant" else 256)
    given.x8[:3], given.x[:3] = 0, 0  # The first expert's blocks are zero, along rows and down columns.
    given.x_scale[140, 1] = given.x[140] = torch.nan  # In the second block of the third expert.
    given.x_scale[-SPARE:] = torch.nan
    exact, ends = given.exact(kind), [0, *given.offsets.tolist()]
    blocks = [
        slice(row, min(row + 128, end)) for start, end in pairwise(ends) for row in range(start, end, 128)
    ]
    for config in given.configs(kind, out_dtype="e4m3", columnwise=True, amax=True):
        out, scale, columnwise, column_scale, amax = given.call(kind, **EVERYTHING, config=config)
        assert_quantises(out.view(len(out), -1, 128), scale[..., None], exact.view(len(out), -1, 128))
        for rows, scales in zip(blocks, column_scale, strict=False):
            assert_quantises(columnwise[rows].T, scales[:, None], exact[rows].T)
        assert (column_scale[len(blocks) :] == 1).all() and not columnwise[-SPARE:].float().any()
        largest = [float(exact[start:end].abs().max()) if end > start else 0 for start, end in pairwise(ends)]
        torch.testing.assert_close(amax.cpu(), torch.tensor(largest), rtol=0.004, atol=0, equal_nan=True)
    for config in given.configs(kind, out_dtype="e4m3"):
        out, scale = given.call(kind, out_dtype=E4M3, config=config)
        assert_quantises(out.view(len(out), -1, 128), scale[..., None], exact.view(len(out), -1, 128))


def test_scales_and_weights_may_lie_any_way(where):
    given = Operands(where, 256)
    expected = given.call("quant")
    given.x_scale, given.w_scale = given.x_scale.T.contiguous().T, given.w_scale.mT.contiguous().mT
    assert torch.equal(given.call("quant"), expected)
    given.w8 = given.w8.mT.contiguous().mT
    assert_close_by_row(given.call("quant"), given.exact("quant"))


def test_gathered_rows_bring_their_scales_and_prob_scales_a_row(where):
    given = Operands(where, 256)
    gather, prob = torch.randint(len(given.x), (440,), device=where), torch.rand(440, device=where)
    given.x = given.x[gather]
    out = torch.empty(440, 512, device=where, dtype=torch.float16)[:, :256]
    assert given.call("quant", gather=gather, prob=prob, out=out) is out
    assert_close_by_row(out, given.exact("quant") * prob[:, None])


def test_dglu_gives_its_further_results(where):
    given = Operands(where, 128)
    grad, dprob, dbias, amax = given.call("dglu", return_dprob=True, return_dbias=True, return_amax=True)
    gate, up = given.preact.double().chunk(2, dim=1)
    assert_close_by_row(dprob[None], (given.exact("quant") * silu(gate) * up).sum(1)[None])
    assert_close_by_row(dbias[2:3], grad[3:303].double().sum(0, keepdim=True))
    assert amax[2].bfloat16() == grad[3:303].abs().max()


def test_no_rows_still_give_every_result(where):
    given = Operands(where, 256)
    given.x8, given.x_scale = given.x8[:0], given.x_scale[:0]
    out, scale, _, column_scale, amax = given.call("quant", **EVERYTHING)
    assert (out.shape, scale.shape) == ((0, 256), (0, 2))
    assert (column_scale == 1).all() and not amax.any()


def test_the_chain_compiles_whole_with_dynamic_rows(where):
    given = Operands(where, 256)

    def chain(x, offsets):
        values, scale = quantize_fp8(x)
        return grouped_gemm_glu(values, given.w8, offsets, x_scale=scale, w_scale=given.w_scale, **EVERYTHING)

    compiled = torch.compile(chain, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (437, 200):
        arguments = given.x[:rows].bfloat16(), given.offsets.clamp(max=rows)
        for ours, eager in zip(compiled(*arguments), chain(*arguments), strict=True):
            assert torch.equal(ours.float(), eager.float())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x_scale": None}, "x_scale is a NoneType"),
        ({"x_scale": None, "w_scale": None}, "give x_scale and w_scale"),
        (
            {"x_scale": torch.ones(437, 12)},
            r"x_scale has shape \(437, 12\), but must be \(rows=437, K/128=3\)",
        ),
        ({"w_scale": torch.ones(5, 2, 3).half()}, r"w_scale is torch\.float16"),
        ({"x": torch.ones(437, 384).bfloat16()}, "are for operands in torch.float8_e4m3fn"),
        ({"w": torch.ones(5, 256, 384).bfloat16()}, r"w is torch\.bfloat16"),
        ({"out_dtype": torch.float32}, r"out_dtype is torch\.float32"),
        ({"out": torch.ones(437, 128).half(), "out_dtype": E4M3}, r"out is torch\.float16"),
        ({"return_columnwise": True}, "set out_dtype to e4m3"),
    ],
)
def test_a_misfit_is_named(change, message):
    given = Operands("cpu", 256)
    arguments = {"x": given.x8, "w": given.w8, "x_scale": given.x_scale, "w_scale": given.w_scale}
    grouped_gemm_glu(offsets=given.offsets, **arguments)
    with pytest.raises(InputError, match=message):
        grouped_gemm_glu(offsets=given.offsets, **arguments | change)


def test_other_operators_and_gradients_are_refused():
    given = Operands("cpu", 256)
    with pytest.raises(InputError, match="call grouped_gemm_quant"):
        grouped_gemm(given.x8, given.w8, given.offsets)
    with pytest.raises(NotImplementedError, match="in FP8 has no backward"):
        given.call("quant", prob=torch.ones(437, requires_grad=True))


@kinds
def test_bad_offsets_and_indices_reach_nothing_outside(kind, where):
    op = registry.get(f"grouped_gemm_{kind}")
    options = {"dtype": "e4m3", "out_dtype": "e4m3", "columnwise": True, "amax": True, "gather": True}
    problem, device = (
        op.problem({"experts": 6, "k": 256, "n": 128, "rows": 300, **options}),
        describe(torch.device(where)),
    )
    case = op.case(problem, "even", SeededTensors(where))
    case.args["offsets"][:] = torch.tensor([300, -5, 2**31 - 1, 0, 299, 1])
    case.args["gather"][:2] = torch.tensor([-1, 2**30])
    verifier = Verifier(op, problem, case)
    case.call(build(op, op.ranked(op.bucket(problem), device)[0], problem, device))()
    assert case.args["out"][0].float().isfinite().all()
    verifier.check_untouched()


@pytest.mark.gpu
def test_more_than_two_to_the_31_elements(hopper):
    rows, given = 2**20 + 200, Operands("cuda:0", 2048, k=2048)
    x, x_scale = (
        given.x8[:200].repeat(rows // 200 + 1, 1)[:rows],
        given.x_scale[:200].repeat(rows // 200 + 1, 1)[:rows],
    )
    offsets = torch.tensor([0, 0, 0, 0, rows], dtype=torch.int32, device="cuda:0")
    out, scale = grouped_gemm_quant(x, given.w8, offsets, x_scale, given.w_scale, out_dtype=E4M3)
    exact = given.x[torch.arange(rows - 200, rows) % 200] @ given.w[-1].T
    assert_quantises(out[-200:].view(200, -1, 128), scale[-200:, :, None], exact.view(200, -1, 128))
