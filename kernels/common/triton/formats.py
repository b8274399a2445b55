"""The formats whose blocks lie within a row, in Triton: from stored tiles to numbers, and back."""

import triton
import triton.language as tl

from tuner.kernels.common.triton import fp8
from tuner.kernels.common.triton.memory import at

_ROUNDER, _ROUNDER_BITS = tl.constexpr(1.5 * 2**23), tl.constexpr(0x4B400000)
"""Beside this float32, the last bit is worth 1. So adding it rounds to a whole number."""


@triton.constexpr_function
def per_byte(name):
    """The values of a format in one byte."""
    return 2 if name.endswith("4") else 1


@triton.constexpr_function
def block_of(name):
    return 16 if name == "nvfp4" else 32


@triton.jit
def _from_e4m3(values):
    return (
        fp8.widen(values).to(tl.float32) * fp8.WIDENED if values.dtype == tl.uint8 else values.to(tl.float32)
    )


@triton.jit
def factors(scales, FORMAT: tl.constexpr, DTYPE: tl.constexpr):
    """The numbers that stored scales stand for."""
    if FORMAT == "nvfp4":
        numbers = _from_e4m3(scales).to(DTYPE)
    elif FORMAT == "mxfp4" or FORMAT == "mxfp8":
        # The byte is an exponent. But 0 is 2^-127, a subnormal, and the sum turns the infinity of 255 to NaN.
        if tl.bfloat16 == DTYPE:
            numbers = tl.maximum(scales.to(tl.int32) << 7, 0x40).to(tl.int16).to(DTYPE, bitcast=True)
        else:
            numbers = tl.maximum(scales.to(tl.int32) << 23, 0x400000).to(tl.float32, bitcast=True).to(DTYPE)
        numbers = tl.fma(numbers, tl.zeros_like(numbers), numbers)
    else:
        numbers = scales.to(DTYPE)
    return numbers


@triton.jit
def _halves(words, DTYPE: tl.constexpr):
    """Each word as two numbers, which stay in the one register that the tensor cores take them from."""
    pairs = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(DTYPE, bitcast=True)
    return pairs.reshape(words.shape[0], words.shape[1], 2 * words.shape[2])


@triton.jit
def _pairs(values, FORMAT: tl.constexpr):
    """A word for each two values along the last dimension: as integers, or in e2m1 as bf16 times 2^-126.

    The sign goes to the top, and the other three bits to where exponent meets mantissa. With the wider
    type's exponent bias that is the value times a power of two, subnormals included.
    """
    if values.dtype == tl.uint16:  # They are repacked.
        ROWS: tl.constexpr = values.shape[0]
        RUNS: tl.constexpr = values.shape[1] // 8
        low, high = values.reshape(ROWS, RUNS, 4, 2).split()
        word = low.to(tl.uint32) | high.to(tl.uint32) << 16
        if FORMAT == "int4":
            pairs = tl.join(tl.join(word, word >> 8), tl.join(word >> 4, word >> 12)) & 0x000F000F
        else:
            second, third = word >> 3 | word << 29, word >> 6 | word << 26
            pairs = tl.join(tl.join(word, third), tl.join(second, (word & 0x001B001B) * 0x4108)) & 0x81C081C0
        pairs = pairs.permute(0, 1, 3, 4, 2).reshape(ROWS, 16 * RUNS)
    else:
        pairs = values.to(tl.uint32) * 0x1001 & 0x000F000F
        if FORMAT != "int4":
            pairs = pairs * 0x1040 & 0x81C081C0
    return pairs


@triton.jit
def widen(values, scales, zeros, FORMAT: tl.constexpr, DTYPE: tl.constexpr):
    """The numbers of a tile, in bf16 or fp16. Its columns are divided evenly among those of `scales`."""
    ROWS: tl.constexpr = values.shape[0]
    BLOCKS: tl.constexpr = scales.shape[1]
    IS_BF16: tl.constexpr = tl.bfloat16 == DTYPE
    if FORMAT != "mxfp8":
        values = _pairs(values, FORMAT)
    values = values.reshape(ROWS, BLOCKS, values.shape[1] // BLOCKS)
    if FORMAT == "mxfp8":
        numbers = _from_e4m3(values).to(DTYPE)
    elif FORMAT == "int4":
        # Beside 128 in bf16, and 1024 in fp16, the last bit is worth 1.
        BASE: tl.constexpr = 0x4300 if IS_BF16 else 0x6400
        numbers = _halves(values | BASE * 0x10001, DTYPE)
        if zeros is None:
            numbers -= tl.full((), 136 if IS_BF16 else 1032, DTYPE)
        else:
            numbers -= (zeros.to(tl.int16) + BASE).to(DTYPE, bitcast=True)[:, :, None]
    elif IS_BF16:
        numbers = _halves(values, DTYPE) * tl.full((), 2.0**126, DTYPE)
    else:
        numbers = _halves(values * 9 & 0x8E008E00, DTYPE) * tl.full((), 2.0**14, DTYPE)
    numbers *= factors(scales, FORMAT, DTYPE)[:, :, None]
    return numbers.reshape(ROWS, BLOCKS * numbers.shape[2])


@triton.jit
def nearest(values):
    """The nearest whole number, and of two the even one, for values below 2^22."""
    return (values + _ROUNDER).to(tl.int32, bitcast=True) - _ROUNDER_BITS


@triton.jit
def reciprocal(values):
    return tl.div_rn(tl.full(values.shape, 1.0, tl.float32), values)


@triton.jit
def pack(codes):
    """A tile of numbers from 0 to 15, two to a byte."""
    low, high = codes.reshape(codes.shape[0], codes.shape[1] // 2, 2).split()
    return (low + 16 * high).to(tl.uint8)


@triton.jit
def _on_line(size, SLOPE: tl.constexpr, START: tl.constexpr):
    """`nearest(SLOPE * size + START)` in one instruction, still with the bits of the number that rounds."""
    slope, start = tl.full(size.shape, SLOPE, tl.float32), tl.full(size.shape, _ROUNDER + START, tl.float32)
    return tl.fma(size, slope, start).to(tl.uint32, bitcast=True)


@triton.jit
def _e2m1(values):
    """The code of the nearest value, and of two the even one. A NaN gets that of 6.

    The steps are 0.5 up to 2, then 1 up to 4, and then 2 up to 6, so a code lies on the lowest of four lines.
    """
    size = tl.abs(values)
    code = tl.minimum(_on_line(size, 2, 0), _on_line(size, 1, 2))
    code = tl.minimum(tl.minimum(_on_line(size, 0.5, 4), _ROUNDER_BITS + 7), code) - _ROUNDER_BITS
    return code + tl.where(values < 0, 8, 0)


@triton.jit
def quantise(values, FORMAT: tl.constexpr, BLOCK: tl.constexpr):
    """The bytes of a float32 tile in mxfp8, mxfp4 or nvfp4, and those of its scales."""
    ROWS: tl.constexpr = values.shape[0]
    WIDTH: tl.constexpr = values.shape[1]
    LARGEST: tl.constexpr = 448.0 if FORMAT == "mxfp8" else 6.0
    blocks = values.reshape(ROWS, WIDTH // BLOCK, BLOCK)
    bits = tl.max(fp8.magnitudes(blocks), 2)
    if FORMAT == "nvfp4":
        wanted = bits.to(tl.float32, bitcast=True) * (1 / LARGEST)
        scales = fp8.narrow(tl.where(wanted > 448.0, 448.0, wanted))
        factor = factors(scales, FORMAT, tl.float32)
        inverse = tl.where(factor == 0, 0.0, reciprocal(factor))
    else:  # The exponent of the block's largest over the format's, rounded up.
        LARGEST_BITS: tl.constexpr = 0x43E00000 if FORMAT == "mxfp8" else 0x40C00000
        exponents = tl.maximum(((bits - LARGEST_BITS + 0x7FFFFF) >> 23) + 127, 0)
        scales = tl.where(bits < 0x7F800000, exponents, 255).to(tl.uint8)
        inverse = factors(tl.where(bits < 0x7F800000, 254 - exponents, 255), FORMAT, tl.float32)
    scaled = (blocks * inverse[:, :, None]).reshape(ROWS, WIDTH)
    return (fp8.narrow(scaled) if FORMAT == "mxfp8" else pack(_e2m1(scaled))), scales


@triton.jit
def store(matrix, tile, rows, live, first, width):
    """Write a tile from the column `first` on. Bytes go unchanged to a matrix of any 8-bit type."""
    columns = first + tl.arange(0, tile.shape[1])
    pointers = at(matrix, rows, columns).to(tl.pointer_type(tile.dtype))
    tl.store(pointers, tile, live[:, None] & (columns < width)[None, :])


@triton.jit
def store_quantised(out, out_scale, values, rows, live, column, width, FORMAT: tl.constexpr):
    """Quantise a tile of whole blocks, which starts at this column of rows that have `width` values."""
    stored, scales = quantise(values, FORMAT, block_of(FORMAT))
    store(out, stored, rows, live, column // per_byte(FORMAT), width // per_byte(FORMAT))
    store(out_scale, scales, rows, live, column // block_of(FORMAT), width // block_of(FORMAT))
