"""Rounding to FP8, and the scales of its blocks."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import cutlass
from cutlass import Float32, Int32, Uint32, cute
from cutlass.cute import TensorSSA

from tuner.kernels.common.vectors import Words, choose, items, vector
from tuner.kernels.fp8.format import LARGEST, SMALLEST_SCALE

_FP8 = {"e4m3": (3, 7, LARGEST), "e5m2": (2, 15, 57344.0)}  # mantissa bits, exponent bias, largest value


def larger(a: Any, b: Any) -> Float32:
    """The maximum, which is NaN if either is."""
    return cute.arch.fmax(a, b, nan=True)


def largest(values: Iterable[Float32]) -> Float32:
    """The largest magnitude."""
    return reduce(larger, map(cute.math.absf, values))


def scale_of(magnitude: Float32) -> Float32:
    """The scale of a block whose largest magnitude is this."""
    return choose(magnitude == 0, Float32(1), larger(magnitude * (1 / LARGEST), SMALLEST_SCALE))


def quantised(values: Sequence[Float32], scales: Sequence[Float32], native: bool = True) -> Words:
    """Each value over its scale, in e4m3."""
    ratios = [value * cute.arch.rcp_approx(scale) for value, scale in zip(values, scales, strict=True)]
    return to_fp8(vector(ratios), "e4m3", native)


def to_fp8(values: TensorSSA, name: str, native: bool) -> Words:
    """The nearest FP8 values, saturating. GPUs before sm_89 have no `native` conversion."""
    return _converted(values, name) if native else _emulated(values, name)


def _converted(values: TensorSSA, name: str) -> Words:
    code = f"cvt.rn.satfinite.{name}x2.f32 {{$w0}}, {{$r1}}, {{$r0}};"
    pairs = [
        cute.arch.inline_ptx(
            code, write_only_types=[cutlass.Int16], read_only_args=[values[index], values[index + 1]]
        )
        for index in range(0, cute.size(values.shape), 2)
    ]
    return items(vector(pairs).bitcast(Int32))


def _emulated(values: TensorSSA, name: str) -> Words:
    mantissa, bias, limit = _FP8[name]
    dropped = 23 - mantissa
    # Scaled so, a float32's exponent field is the FP8 one, subnormals included; then round to even.
    size = cute.math.absf(values)
    bits = (cute.where(size > limit, Float32(limit), size) * 2.0 ** (bias - 127)).bitcast(Uint32)
    codes = [
        choose(
            size[index] <= float("inf"),  # Only a NaN fails this.
            (bits[index] + ((1 << dropped - 1) - 1) + (bits[index] >> dropped & 1)) >> dropped,
            0x7F,
        )
        | (values.bitcast(Uint32)[index] >> 24 & 0x80)
        for index in range(cute.size(values.shape))
    ]
    return items(vector([cutlass.Uint8(code) for code in codes]).bitcast(Int32))
