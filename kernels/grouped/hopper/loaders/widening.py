"""Turns 4-bit weights into pairs of 16-bit ones, in registers.

Of each 16 along K, a WGMMA wants from a thread two neighbours, and the two that lie 8 further. That is the
same byte of two words, so a checkpoint's order serves as it is, at the price of picking the bytes out: 20
instructions for four pairs of e2m1 in bf16. Repacked, one word holds the four, and they take 12.

No step converts. The bits of a value are put where a 16-bit type reads them as a subnormal number or as the
end of a mantissa, and the multiplication by the scale does the rest. A thread has two rows of a box, and a
word holds a factor for each.
"""

from typing import Any

import numpy as np
from cutlass import Int32

from tuner.kernels.grouped.hopper import ptx
from tuner.kernels.grouped.hopper.parts import Format

_MANTISSA_BITS = {"bf16": 7, "fp16": 10}
_BIAS = {"bf16": 127, "fp16": 15}
_BOTH = 0x10001
"""A number times this is in both halves of a word."""
_LARGEST_AT_ONCE = 133
"""The largest mxfp4 scale, 64, that one factor in bf16 can apply while the smallest still loses no bit."""


def gain(form: Format) -> float:
    """What the sums must be multiplied by: the weights come out smaller, or their scales would overflow."""
    exponents = {"mxfp4": (_LARGEST_AT_ONCE - 128, 0), "nvfp4": (7, 7), "int4": (6, 0)}
    return 2.0 ** exponents[form.weights][form.dtype == "fp16"]


def _constant(dtype: str, low: float, high: float | None = None) -> int:
    """The word that holds two numbers, or one twice."""
    pair = np.array([low, low if high is None else high], np.float32)
    halves = pair.astype(np.float16) if dtype == "fp16" else (pair.view(np.uint32) >> 16).astype(np.uint16)
    return int(halves.view(np.int32)[0])


def _joined(scales: Any) -> Int32:
    return scales[0] + scales[1] * 0x10000


def factors(form: Format, scales: Any, zeros: Any = ()) -> list[Int32]:
    """What `widen` needs for a group, from the bits of the two rows' scales, and of any zero points."""
    dtype = form.dtype
    if form.weights == "int4":
        return [_joined(scales), *(_negated_zero(dtype, zero) for zero in zeros)]
    if form.weights == "nvfp4":  # Here a word is for one row, whose run has two scales.
        boost = _constant(dtype, 2.0 ** (_BIAS[dtype] - 1) / gain(form))
        return [ptx.multiply_pairs(dtype, ptx.widen_e4m3(dtype, scale), boost) for scale in scales]
    if dtype == "fp16":
        return [ptx.permute(ptx.exponent_to_fp16(scales[0]), ptx.exponent_to_fp16(scales[1]), 0x5410)]
    exponents = ptx.minimum_halves(_joined(scales), _LARGEST_AT_ONCE * _BOTH)
    return [exponents * 128 + (254 - _LARGEST_AT_ONCE) * 128 * _BOTH]


def may_exceed(form: Format) -> bool:
    """Whether a scale can be too large for `factors`, and so leave an `excess`."""
    return (form.weights, form.dtype) == ("mxfp4", "bf16")


def excess(scales: Any) -> Int32:
    """The part of each row's exponent that `factors` leaves out. Few weights have any."""
    return _joined(scales) - ptx.minimum_halves(_joined(scales), _LARGEST_AT_ONCE * _BOTH)


def further_factors(exponents: Int32) -> Int32:
    """Two to the power of each row's excess, or NaN where the scale is 255."""
    is_nan = (exponents + (_LARGEST_AT_ONCE + 1) * _BOTH) >> 8 & _BOTH
    return (exponents * 128 + _constant("bf16", 1)) | is_nan * 0x7FC0


def _negated_zero(dtype: str, zero: Int32) -> Int32:
    """What takes the zero point off the integers in a byte's low half, and off those in its high half."""
    if dtype == "bf16":
        return ptx.multiply_pairs(dtype, _constant(dtype, -(2.0**127)), zero, half=0)
    offset = zero * _BOTH + _constant(dtype, 1024)
    return ptx.add_products(dtype, offset, _constant(dtype, -1), _constant(dtype, 0, 1024 - 64))


def _integers(dtype: str, word: Int32, nibble: int | None, negated_zero: Any) -> Int32:
    """An integer from each half of the word, less the zero point. In bf16 they are divided by 64.

    They are the lowest or the second `nibble` of both halves, or by default one and then the other.
    """
    low, high = (0, 1) if nibble is None else (nibble, nibble)
    mask = 15 << 4 * low | 15 << 16 + 4 * high
    if negated_zero is None:
        negated_zero = _constant(dtype, -8 / 64) if dtype == "bf16" else _constant(dtype, -1024 - 8, -64 - 8)
    if dtype == "bf16":  # Masked, they are subnormal: multiples of 2⁻¹³³ or of 2⁻¹²⁹.
        pair, units = word & mask, _constant(dtype, 2.0**127 / 16**low, 2.0**127 / 16**high)
    else:
        pair = ptx.mask_into(word, mask, _constant(dtype, 1024 / 16**low, 1024 / 16**high))
        units = _constant(dtype, 1)
    return ptx.add_products(dtype, pair, units, negated_zero, nibble)


def _float_mask(dtype: str) -> int:
    """The bits that an e2m1 value takes when it is multiplied by the type's smallest normal number."""
    return _constant(dtype, -6 * 2.0 ** (1 - _BIAS[dtype]))


def _picked_floats(dtype: str, words: Any, byte: Int32) -> list[Int32]:
    """The pairs of e2m1 values in that byte of each of two words."""
    highs = ptx.permute(words[0], words[1], byte * 0x11 + 0x40)
    lows, shift = highs << 4, _MANTISSA_BITS[dtype] - 5
    # Each value goes to the top of a byte, and its sign fills the byte above.
    return [(ptx.permute(lows, highs, picks) << shift) & _float_mask(dtype) for picks in (0xC480, 0xD591)]


def _repacked_floats(dtype: str, word: Int32) -> list[Int32]:
    """The multiplication adds three shifted copies of the leftover bits, which meet only outside the mask."""
    placed = (word, ptx.rotate_right(word, 3), ptx.rotate_right(word, 6), (word & 0x1B * _BOTH) * 0x4108)
    pairs = [one & _float_mask("bf16") for one in placed]
    return pairs if dtype == "bf16" else [pair * 9 & _float_mask(dtype) for pair in pairs]


def _unscaled(form: Format, words: Any, byte: Int32, negated_zero: Any) -> list[Int32]:
    dtype = form.dtype
    if form.weights == "int4" and form.repacked:
        return [
            _integers(dtype, words[0] >> shift, nibble, negated_zero) for shift in (0, 8) for nibble in (0, 1)
        ]
    if form.weights == "int4":
        return [
            _integers(dtype, ptx.permute(word, word, byte * 0x1111), None, negated_zero) for word in words
        ]
    if form.repacked:
        return _repacked_floats(dtype, words[0])
    return [*_picked_floats(dtype, words[:2], byte), *_picked_floats(dtype, words[2:], byte)]


def widen(form: Format, words: Any, byte: Int32, row: int, scales: Any) -> list[Int32]:
    """A thread's four scaled pairs of a run of its `row` 0 or 1, with the group's `factors`.

    `words` are the run's four, of which it takes that `byte`, or its own one of a repacked run.
    """
    dtype, pairs = form.dtype, _unscaled(form, words, byte, scales[1 + row] if form.zeros else None)
    if form.weights == "nvfp4":
        return [ptx.multiply_pairs(dtype, pair, scales[row], place // 2) for place, pair in enumerate(pairs)]
    if (form.weights, dtype) == ("mxfp4", "fp16"):  # Its range is too narrow to leave a factor for later.
        pairs = [ptx.multiply_pairs(dtype, pair, _constant(dtype, 2.0**14)) for pair in pairs]
    return [ptx.multiply_pairs(dtype, pair, scales[0], row) for pair in pairs]
