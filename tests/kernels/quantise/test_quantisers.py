"""The quantisers, against tables and the definitions of their layouts."""

import pytest
import torch

import tuner
from tests.kernels.grouped.oracle import E2M1, decoded
from tuner.kernels.formats import ROW_FORMATS
from tuner.kernels.quantise.reference import quantise_floats
from tuner.ops import add_rmsnorm_fp4quant, quantize, rmsnorm_fp4quant


@pytest.mark.parametrize(
    ("format", "options", "error"),
    [
        ("mxfp8", {}, 0.03),
        ("mxfp4", {}, 0.13),
        ("nvfp4", {}, 0.1),
        ("int4", {}, 0.1),
        ("int4", {"group_size": 128, "zero_points": True}, 0.11),
        ("int8", {}, 0.008),
    ],
)
def test_values_come_back_within_the_formats_error(format, options, error, where):
    x = (
        torch.randn(3, 20, 256, device=where) * torch.tensor([1e-4, 1, 1e4], device=where)[:, None, None]
    ).bfloat16()
    x[:, 0] = 0
    stored = quantize(x, format, **options)
    back = (
        decoded(format, *stored[:2]) * stored[2][:, None, None]
        if format == "nvfp4"
        else decoded(format, *stored)
    )
    assert ((back - x).norm(dim=(1, 2)) < error * x.double().norm(dim=(1, 2))).all() and not back[:, 0].any()
    strided = quantize(x.repeat_interleave(2, 2)[..., ::2], format, **options)
    assert torch.equal(strided[0].view(torch.uint8), stored[0].view(torch.uint8))
    assert quantize(x[:, :0], format, **options)[0].shape == (3, 0, stored[0].shape[2])


def check_e2m1_rounding(where):
    """Every value is kept, a tie goes to the even code, and a NaN spoils only its own block."""
    ties = (E2M1[1:8] + E2M1[:7]) / 2
    x = torch.cat([E2M1, ties, -ties, torch.zeros(2)]).float().repeat(3).to(where)
    x[32:64] *= 2.0**-100
    x[64] = torch.nan
    back = decoded("mxfp4", *quantize(x, "mxfp4")).cpu()
    even = E2M1[[0, 2, 2, 4, 4, 6, 6]]
    assert torch.equal(back[:30], torch.cat([E2M1, even, -even]))
    assert torch.equal(back[32:64], back[:32] * 2.0**-100) and back[64:].isnan().all()


def check_bytes_beside_the_ties(where):
    """The floats on either side of each tie give the reference's bytes, at the extreme scales too."""
    ties = ((E2M1[1:8] + E2M1[:7]) / 2).float()
    beside = torch.cat([ties.nextafter(torch.tensor(edge)) for edge in (0.0, 8.0)])
    block = torch.cat([beside, -beside, torch.tensor([6.0, -6.0, 0.0, -0.0])])
    x = torch.outer(2.0 ** torch.tensor([-140.0, -127, -126, -3, 0, 60, 125]), block)
    for format in ("mxfp4", "mxfp8"):
        pairs = zip(quantize(x.to(where), format), quantise_floats(ROW_FORMATS[format], x), strict=True)
        assert all(torch.equal(got.cpu().view(torch.uint8), want.view(torch.uint8)) for got, want in pairs)


def test_e2m1_is_rounded_to_the_nearest_even(where):
    check_e2m1_rounding(where)
    check_bytes_beside_the_ties(where)


def norm(x, weight):
    return torch.nn.functional.rms_norm(x.double(), weight.shape, weight.double(), 1e-6)


@pytest.mark.parametrize(("block_size", "format"), [(16, "nvfp4"), (32, "mxfp4")])
def test_a_norm_in_fp4(block_size, format, where):
    x, weight = torch.randn(2, 5, 192, device=where).half(), torch.randn(192, device=where).half()
    gain = {"global_scale": torch.tensor([8.0], device=where)} if format == "nvfp4" else {}
    values, scales = rmsnorm_fp4quant(x, weight, block_size=block_size, **gain)
    assert values.dtype == torch.float4_e2m1fn_x2 and scales.shape == (2, 5, 192 // block_size)
    expected = norm(x, weight) * (8 if gain else 1)
    assert (decoded(format, values, scales) - expected).norm() < 0.15 * expected.norm()
    given = torch.empty_like(values.view(torch.uint8)), torch.empty_like(scales.view(torch.uint8))
    rmsnorm_fp4quant(x, weight, *given, block_size=block_size, **gain)
    assert torch.equal(
        decoded(format, given[0], given[1].view(scales.dtype)), decoded(format, values, scales)
    )


def test_the_residual_is_added_in_place_and_scales_are_swizzled_in_tiles_of_128_by_4(where):
    x, residual = torch.randn(2, 130, 96, device=where).bfloat16()
    weight, total, normed = (
        torch.randn(96, device=where).bfloat16(),
        x.float() + residual,
        torch.empty_like(x),
    )
    values, swizzled, scales = add_rmsnorm_fp4quant(
        x, residual, weight, output_both_sf_layouts=True, y_out=normed
    )
    expected = norm(total, weight)
    assert torch.equal(residual, total.bfloat16()) and (normed - expected).norm() < 0.004 * expected.norm()
    assert (decoded("nvfp4", values, scales) - expected).norm() < 0.11 * expected.norm()
    padded = torch.nn.functional.pad(scales.view(torch.uint8), (0, 2, 0, 126))
    assert torch.equal(
        swizzled.view(torch.uint8), padded.view(2, 4, 32, 2, 4).permute(0, 3, 2, 1, 4).flatten()
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: quantize(x, "fp4"), "give one of mxfp8"),
        (lambda x: quantize(x[:, :48], "mxfp4"), "K is 48.*multiple of 32"),
        (lambda x: quantize(x, "int4", group_size=128), "K is 64.*multiple of 128"),
        (lambda x: quantize(x, "mxfp4", zero_points=True), "are for int4"),
        (lambda x: quantize(x, "nvfp4", alpha=torch.ones(3)), "one for each matrix"),
        (
            lambda x: rmsnorm_fp4quant(x, x[0].float()),
            "weight is torch.float32: convert it to torch.bfloat16",
        ),
        (lambda x: rmsnorm_fp4quant(x, x[0], block_size=64), "give 16 or 32"),
        (lambda x: rmsnorm_fp4quant(x, x[0], block_scale=torch.empty(4, 3)), "block_scale has shape"),
    ],
)
def test_wrong_arguments_are_refused(call, message):
    with pytest.raises(tuner.InputError, match=message):
        call(torch.ones(4, 64).bfloat16())


def test_the_heuristic_keeps_the_rows_that_a_norm_reads_twice_within_l2():
    def warps(name, cols):
        shape = {"rows": 70000, "cols": cols, "format": "nvfp4"}
        return tuner.lookup(name, gpu="H100", **shape).config["warps"]

    assert warps("quantize", 2560) == warps("rmsnorm_fp4quant", 2560) == 1
    assert warps("add_rmsnorm_fp4quant", 2560) == 4
