"""Judges one output against its reference, row by row and relative to each row's own scale."""

import cmath
import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from tuner.measure import elements, memory
from tuner.spec.errors import InputError

Pieces = Callable[[], Iterable[Tensor]]
"""A reference that is too large to hold. Each call yields it in pieces, in order along dimension 0."""

# Three steps of a 16-bit type leave room for an intermediate that was rounded to it. Integers must be exact,
# and the FP8 and FP4 types are judged in steps.
TOLERANCES = {
    torch.bfloat16: 3 * 2**-7,
    torch.float16: 3 * 2**-10,
    torch.float32: 1e-4,
    torch.float64: 1e-10,
}
# A narrower row may be all cancellation, so it takes its scale from its neighbours too.
_NARROW = 32
# A row that should be zero may hold rounding noise, but never more than this share of a typical row.
_MOST_NOISE = 2**-8
# In a float64 reference, a row below this share of a typical row is the reference's own rounding noise.
_FLOAT64_NOISE = 2**-48
# In a narrower one, so small a value may be noise or may be meant, and only the reference's author can tell.
_FLOAT32_NOISE = 2**-20


class _Example(NamedTuple):
    """The worst value of the first wrong row."""

    row: int
    column: int
    got: complex
    wanted: complex
    may_be_noise: bool


def default_tolerance(dtype: torch.dtype) -> float:
    """The error that an output of this type may have, as a share of a row's scale."""
    return TOLERANCES.get(_real(dtype), 0.0)


class Expected:
    """The right value of one tensor. `tolerance` replaces the error that an output's type allows.

    `noise` is the share of a typical row by which the value may itself be off, in any row.
    """

    def __init__(self, value: Tensor | Pieces, tolerance: float | None = None, noise: float = 0) -> None:
        if isinstance(value, Tensor):
            value = elements.values(value) if elements.is_packed(value.dtype) else value.detach()
        self.value = value
        self._tolerance, self._noise = tolerance, noise
        self._accepted: tuple[object, Tensor] | None = None

    def mismatch(self, actual: Tensor) -> str | None:
        """What is wrong with `actual`, if anything.

        Most outputs equal the last one that passed, which a fingerprint shows in one pass over them.
        """
        form, checksum = (actual.dtype, actual.shape, actual.device), memory.fingerprint(actual)
        if self._accepted and self._accepted[0] == form and torch.equal(self._accepted[1], checksum):
            return None
        if not (problem := self._compare(actual.detach())):
            self._accepted = form, checksum
        return problem

    def _compare(self, actual: Tensor) -> str | None:
        shape = tuple(actual.shape)
        if elements.is_packed(actual.dtype):
            shape = (*shape[:-1], 2 * math.prod(shape[-1:]))
        if isinstance(self.value, Tensor) and shape != self.value.shape:
            return f"has shape {shape}, but the reference has {tuple(self.value.shape)}"
        width = max(1, math.prod(shape[-1:]))
        done, wrong_rows, last_wrong = 0, 0, -1
        example: _Example | None = None
        for got, wanted in self._block_pairs(actual):
            errors = _errors(got, wanted, actual.dtype)
            if len(wrong := self._wrong_rows(errors, wanted, actual.dtype)):
                first_row, at = done // width, int(wrong[0])
                wrong_rows += len(wrong) - (first_row + at == last_wrong)  # A very long row spans blocks.
                last_wrong = first_row + int(wrong[-1])
                column = int(errors[at].abs().nan_to_num(math.inf).argmax())
                example = example or _Example(
                    row=first_row + at,
                    column=done % width + column,
                    got=got[at, column].item(),
                    wanted=wanted[at, column].item(),
                    may_be_noise=self._may_be_noise(wanted[at]),
                )
            done += got.numel()
        if done != math.prod(shape):
            return f"has shape {shape}, but the reference has {done} values"
        if not example:
            return None
        kind = "NaN or unwritten" if cmath.isnan(example.got) else "wrong"
        return (
            f"is {kind} in {wrong_rows} of {done // width} rows: row {example.row}, column {example.column} "
            f"holds {_text(example.got)} where the reference has {_text(example.wanted)}"
        ) + ". If that row should be zero, compute the reference in float64" * example.may_be_noise

    def _may_be_noise(self, row: Tensor) -> bool:
        """Whether a row of the reference is so small that it may be only the rounding noise of float32."""
        if row.dtype != torch.float32 or self._noise:
            return False
        return 0 < float(row.abs().max()) < _FLOAT32_NOISE * float(self._typical_scale[0])

    def _pieces(self) -> Iterable[Tensor]:
        return [self.value] if isinstance(self.value, Tensor) else self.value()

    def _block_pairs(self, actual: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The output and the reference side by side, as matrices of a bounded size."""
        actual, start = torch.atleast_1d(actual), 0
        for piece in map(torch.atleast_1d, self._pieces()):
            if elements.is_packed(actual.dtype):  # This keeps the two values of a byte in one block.
                piece = piece.unflatten(-1, (-1, 2))
            part, start = actual[start : start + len(piece)], start + len(piece)
            if part.shape != piece.shape[: part.dim()]:
                raise InputError(
                    f"a reference gave a piece of shape {tuple(piece.shape)} that ends at {start}, which "
                    f"does not fit an output of shape {tuple(actual.shape)}"
                )
            for index in memory.blocks(part.shape) if part.numel() else ():
                got = _rows(elements.values(part[index]))
                yield got, elements.values(piece[index].to(got.device)).reshape(got.shape)

    def _wrong_rows(self, errors: Tensor, wanted: Tensor, dtype: torch.dtype) -> Tensor:
        """The positions of the rows whose errors are too large.

        The largest error is held against the row's largest value, which finds one bad element. The root mean
        square of the errors is held against the row's, which finds a small error in all of them.
        """
        real = _real(dtype)
        tolerance = default_tolerance(dtype) if self._tolerance is None else self._tolerance
        scales, sizes = _scales(wanted).to(errors.real.dtype), _norms(errors)
        if real in TOLERANCES:  # Below the normal range float16 has fixed steps, and others may flush to 0.
            sizes -= 2**-24 if real == torch.float16 else torch.finfo(real).tiny
        right = (sizes <= scales * tolerance).all(0)
        if not right.all() and tolerance and elements.is_inexact(dtype):
            typical = self._typical_scale.to(scales)
            precise = wanted.dtype in (torch.float64, torch.complex128)
            zero = scales[0] <= (_FLOAT64_NOISE * typical[0] if precise else 0)
            right |= zero & (sizes <= typical * min(tolerance, _MOST_NOISE)).all(0)
            right |= (sizes <= typical * min(tolerance, self._noise)).all(0)
        return right.logical_not().nonzero()[:, 0]

    @cached_property
    def _typical_scale(self) -> Tensor:
        """(2, 1): the median of `_scales` over the rows that are not zero."""
        medians = []
        for piece in self._pieces():
            for index in memory.blocks(piece.shape) if piece.numel() else ():
                scales = _scales(_rows(elements.values(piece[index]))).double()
                if (nonzero := scales[:, scales[0] > 0]).numel():
                    # On a GPU this median raises in a program that asks for deterministic algorithms.
                    medians.append(nonzero.cpu().median(1, keepdim=True).values)
        return torch.stack(medians).median(0).values if medians else torch.zeros(2, 1)


def _errors(got: Tensor, wanted: Tensor, dtype: torch.dtype) -> Tensor:
    """How far each value is from right, for an output whose type is `dtype`."""
    if not (elements.is_inexact(dtype) or wanted.is_complex()):
        (got_high, got_low), (wanted_high, wanted_low) = _halves(got), _halves(wanted)
        return (got_high - wanted_high) * 2**32 + (got_low - wanted_low)
    got, wanted = _widened(got), _widened(wanted)
    if elements.is_narrow_float(dtype) and not wanted.is_complex():
        lowest, highest = _allowed_range(wanted, dtype)
        errors = (got - got.clamp(lowest, highest)).masked_fill_(wanted.isnan(), math.nan)
    else:
        errors = got - wanted
    if errors.sum().isfinite():
        return errors
    same = (got == wanted) | (got.isnan() & wanted.isnan())
    if dtype in TOLERANCES and not wanted.is_complex():  # Beyond the type's range, infinity is right.
        same |= got == wanted.to(dtype)
    return errors.masked_fill_(same, 0)


def _allowed_range(wanted: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The lowest and highest value that an FP8 or FP4 output may hold.

    FP8 may be one step from the rounded reference. A step of FP4 or of e8m0 is a third of the value or more,
    so they must hold one of the two values on either side of the reference.
    """
    levels = elements.levels(dtype, wanted.device).to(wanted.dtype)
    if elements.is_packed(dtype) or torch.finfo(dtype).eps == 1:
        wanted = wanted.contiguous()
        below, above = torch.bucketize(wanted, levels, right=True) - 1, torch.bucketize(wanted, levels)
    else:
        nearest = elements.nearest_level(wanted, dtype)
        below, above = nearest - 1, nearest + 1
    return levels[below.clamp_(0, len(levels) - 1)], levels[above.clamp_(0, len(levels) - 1)]


def _halves(tensor: Tensor) -> tuple[Tensor | float, Tensor]:
    """Each value as high · 2³² + low, since float64 cannot hold every 64-bit integer."""
    if tensor.is_floating_point():
        high = (tensor.double() / 2**32).trunc_()
        return high, tensor - high * 2**32
    if tensor.dtype not in (torch.int64, torch.uint64):
        return 0.0, tensor.double()
    bits = tensor.view(torch.int64)
    high = bits >> 32 if tensor.dtype == torch.int64 else (bits >> 32) & 0xFFFFFFFF
    return high.double(), (bits & 0xFFFFFFFF).double()


def _widened(tensor: Tensor) -> Tensor:
    """The values as float32 or better."""
    if not elements.is_inexact(tensor.dtype):
        return tensor.double()
    return tensor.float() if tensor.itemsize < 4 else tensor


def _real(dtype: torch.dtype) -> torch.dtype:
    return dtype.to_real() if dtype.is_complex else dtype


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1] if tensor.dim() else 1)


def _norms(rows: Tensor) -> Tensor:
    """(2, rows): each row's largest magnitude, and its root mean square."""
    largest, length = rows.abs().amax(1), torch.linalg.vector_norm(rows, dim=1)
    return torch.stack([largest, torch.minimum(length / math.sqrt(rows.shape[1]), largest)])


def _scales(wanted: Tensor) -> Tensor:
    """The `_norms` of the reference's finite values."""
    scales = _norms(_widened(wanted))
    if not scales.isfinite().all():
        scales = _norms(_widened(wanted).nan_to_num(0, 0, 0))
    if (width := wanted.shape[1]) >= _NARROW:
        return scales
    reach = _NARROW // width
    return torch.nn.functional.max_pool1d(scales, 2 * reach + 1, stride=1, padding=reach)


def _text(number: complex) -> str:
    return str(number) if isinstance(number, int) else f"{number:.6g}"
