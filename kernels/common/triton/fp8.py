"""Loads, quantises and stores e4m3 in Triton. A GPU that lacks the type gets its bytes, and integer code."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tuner.kernels.common.triton.memory import strided, strided_bytes
from tuner.kernels.common.triton.program import Program, has_fp8, has_pdl
from tuner.kernels.fp8 import format
from tuner.spec.device import Device

BLOCK = tl.constexpr(format.BLOCK)
_BLOCKS_AT_ONCE = tl.constexpr(16)
_LARGEST = tl.constexpr(format.LARGEST)
_SMALLEST_SCALE = tl.constexpr(format.SMALLEST_SCALE)
WIDENED = tl.constexpr(256.0)
"""What multiplies a result of `widen` to give the value."""


@triton.jit
def widen(byte):
    """The value over 256 in fp16, whose lowest exponents and subnormals then line up with those of e4m3."""
    bits = (byte.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
    # Only a NaN, all ones, carries into the exponent's top bit, which makes it a NaN of fp16.
    return (bits | ((bits + 0x80) & 0x4000)).to(tl.float16, bitcast=True)


@triton.jit
def narrow(values):
    """The bytes of float32 values of at most 448, rounded to the nearest even."""
    bits = values.to(tl.uint32, bitcast=True)
    size = bits & 0x7FFFFFFF
    normal = ((size + 0x7FFFF + ((size >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    # Beside 2^14, the last bit of a float32 is worth the step between the subnormals of e4m3.
    subnormal = (tl.abs(values) + 16384.0).to(tl.uint32, bitcast=True) & 0xF
    byte = tl.where(tl.abs(values) < 0.015625, subnormal, tl.minimum(normal, 0x7F))
    return (byte | ((bits >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def store(pointers, values, mask):
    """Round float32 values to the pointers' type, where bytes stand for e4m3."""
    if pointers.dtype.element_ty == tl.uint8:
        tl.store(pointers, narrow(values), mask)
    else:
        tl.store(pointers, values.to(pointers.dtype.element_ty), mask)


@triton.jit
def magnitudes(values):
    """As integers, which order as the magnitudes do, with NaN on top where `tl.max` would drop it."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def quantise(values, axis: tl.constexpr):
    """A tile over the scales of its blocks, which run along `axis`, and those scales."""
    largest = tl.max(magnitudes(values), axis).to(tl.float32, bitcast=True)
    scale = tl.div_rn(largest, tl.full(largest.shape, _LARGEST, tl.float32))
    scale = tl.where(largest == 0, 1.0, tl.where(scale < _SMALLEST_SCALE, _SMALLEST_SCALE, scale))
    return values * tl.expand_dims(1 / scale, axis), scale


@triton.jit
def _quantise_rows(x, out, scale, rows, width, PDL: tl.constexpr):
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    block = tl.program_id(0).to(tl.int64) * _BLOCKS_AT_ONCE + tl.arange(0, _BLOCKS_AT_ONCE)
    row, first = block // tl.cdiv(width, BLOCK), block % tl.cdiv(width, BLOCK) * BLOCK
    columns = first[:, None] + tl.arange(0, BLOCK)[None, :]
    mask = (row < rows)[:, None] & (columns < width)
    pointer, row_stride, column_stride = x
    values = tl.load(pointer + row[:, None] * row_stride + columns * column_stride, mask, 0.0)
    values, scales = quantise(values.to(tl.float32), 1)
    pointer, row_stride, column_stride = out
    store(pointer + row[:, None] * row_stride + columns * column_stride, values, mask)
    tl.store(scale + block, scales, row < rows)


def row_quantiser(device: Device, *, vary: bool, warps: int = 4) -> Callable[[Tensor, Tensor, Tensor], None]:
    """A launch that quantises `x` along its rows into `out`, and writes the contiguous `scale`."""
    pdl, matrix = has_pdl(device), strided if has_fp8(device) else strided_bytes
    hinted = ("x", "out", "width")
    program = Program(_quantise_rows, pdl, device, hinted=hinted, vary=vary, pdl=pdl, num_warps=warps)

    def launch(x: Tensor, out: Tensor, scale: Tensor) -> None:
        blocks = -(-scale.numel() // _BLOCKS_AT_ONCE.value)
        program(x.device, blocks, strided(x), matrix(out), scale, *x.shape)

    return launch
