"""Quantising in plain PyTorch. The kernels follow it step for step, and so give the same bytes."""

from collections.abc import Callable
from math import frexp
from typing import Any

import torch
from torch import Tensor

from tuner.kernels.formats import RowFormat

_SMALLEST_SCALE = {torch.float16: 2.0**-24}
"""For the integer formats, by the scales' type. In others it is the least whose reciprocal is a float32."""


def pack(codes: Tensor) -> Tensor:
    """Numbers from 0 to 15, two to a byte."""
    codes = codes.to(torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4


def _e2m1(values: Tensor) -> Tensor:
    """The code of the nearest value, and of two the even one. The steps are 0.5 up to 2, then 1 up to 4."""
    size = values.abs().nan_to_num(6).clamp(max=6)
    codes = torch.where(
        size < 2, (2 * size).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4)
    )
    return codes + 8 * (values < 0)


def _largest(form: RowFormat, values: Tensor) -> Tensor:
    return values.abs().unflatten(-1, (-1, form.block)).amax(-1)


def _float_scales(form: RowFormat, largest: Tensor) -> Tensor:
    """In e4m3 the nearest to largest / form.largest, and in e8m0 the least that lets no value overflow."""
    if form.scale == "e4m3":
        return (largest * (1 / form.largest)).clamp(max=448).to(torch.float8_e4m3fn)
    mantissa, exponent = largest.frexp()
    top_mantissa, top_exponent = frexp(form.largest)
    codes = (
        (exponent - top_exponent + (mantissa > top_mantissa) + 127).clamp(min=0).masked_fill(largest == 0, 0)
    )
    return codes.where(largest.isfinite(), 255).to(torch.uint8)


def _over_scales(form: RowFormat, values: Tensor, scales: Tensor) -> Tensor:
    factors = form.factors(scales)
    inverse = factors.reciprocal().masked_fill(factors == 0, 0)
    return (values * form.spread(inverse, -1, values.shape[-1])).clamp(-form.largest, form.largest)


def quantise_floats(form: RowFormat, values: Tensor) -> tuple[Tensor, Tensor]:
    """The stored values and scales of float32 rows, in mxfp8, mxfp4 or nvfp4."""
    scales = _float_scales(form, _largest(form, values))
    scaled = _over_scales(form, values, scales)
    return pack(_e2m1(scaled)) if form.bits == 4 else scaled.to(torch.float8_e4m3fn), scales


def quantise_integers(
    form: RowFormat, values: Tensor, scale_type: torch.dtype, zero_points: bool
) -> tuple[Tensor, ...]:
    """The stored values, scales and any zero points of float32 rows, in int4 or int8."""
    blocks = values.unflatten(-1, (-1, form.block))
    if zero_points:
        low, high = blocks.amin(-1).clamp(max=0), blocks.amax(-1).clamp(min=0)
        scales = (high - low) * (1 / 15)
    else:
        scales = blocks.abs().amax(-1) * (1 / form.largest)
    scales = scales.clamp(min=_SMALLEST_SCALE.get(scale_type, 2.0**-126)).to(scale_type)
    inverse = scales.float().reciprocal()
    steps = (blocks * inverse[..., None]).nan_to_num(0).round()
    if form.bits == 8:
        return steps.clamp(-127, 127).to(torch.int8).flatten(-2), scales
    if not zero_points:
        return pack((steps + 8).clamp(0, 15).flatten(-2)), scales
    zeros = (-low * inverse).nan_to_num(0).round().clamp(0, 15)
    return pack((steps + zeros[..., None]).clamp(0, 15).flatten(-2)), scales, zeros.to(torch.uint8)


def expected(form: RowFormat, values: Tensor, scales: Callable[[], Tensor]) -> tuple[Any, Tensor]:
    """For the verifier, the unrounded values and scales of rows that a kernel computes and then quantises.

    A tiny error can tip a scale to its neighbour, so the values are held against the `scales` that the
    kernel wrote, which are read anew for each comparison.
    """

    def pieces() -> list[Tensor]:
        return [_over_scales(form, values, scales())]

    vars(pieces)["reads_results"] = True
    return pieces, _largest(form, values) / form.largest


def as_numbers(stored: Tensor, is_scale: bool) -> Tensor:
    """The bytes of a floating-point format in the type that tells the verifier what they mean."""
    if stored.dtype != torch.uint8:
        return stored
    return stored.view(torch.float8_e8m0fnu if is_scale else torch.float4_e2m1fn_x2)


def swizzled_places(rows: int, blocks: int, device: torch.device) -> Tensor:
    """(rows, blocks): where each scale lies among tiles of 128 × 4, as Blackwell's tensor cores read them."""
    row, block = torch.arange(rows, device=device)[:, None], torch.arange(blocks, device=device)
    return (row // 128 * -(-blocks // 4) + block // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4


def unswizzle(swizzled: Tensor, rows: int, blocks: int) -> Tensor:
    return swizzled.view(torch.uint8)[swizzled_places(rows, blocks, swizzled.device)].view(swizzled.dtype)
