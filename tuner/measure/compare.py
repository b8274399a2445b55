"""Judges one output against its reference, row by row and relative to each row's own scale."""

import math

import torch
from torch import Tensor

# Three steps of a 16-bit type leave room for an intermediate rounded to it. Other types must be exact,
# or for 8-bit floats within one step.
_TOLERANCES = {
    torch.bfloat16: 3 * 2**-7,
    torch.float16: 3 * 2**-10,
    torch.float32: 1e-4,
    torch.float64: 1e-10,
}
# A narrower row may be all cancellation, so it takes its scale from its neighbours too.
_NARROW = 32


class Expected:
    """A reference value, with what every comparison needs worked out once."""

    def __init__(self, value: Tensor, tolerance: float | None = None) -> None:
        if value.is_floating_point() and value.dtype.itemsize < 4:
            value = value.float()
        self.value = value
        self._tolerance = tolerance
        rows = _rows(value if value.is_floating_point() else value.double())
        norms = _norms(rows)
        self._finite = bool(norms.isfinite().all())
        self._scales = _shared(norms if self._finite else _norms(rows.nan_to_num(0, 0, 0)), rows.shape[1])
        self._accepted: Tensor | None = None

    def mismatch(self, actual: Tensor) -> str | None:
        """What is wrong with `actual`, if anything.

        In each row, the largest error is held against the largest value, which finds one bad element, and
        the error's length against the row's, which finds a small error in all of them. Most outputs equal the
        last one that passed, which takes a quarter of the memory traffic to see.
        """
        if actual.shape != self.value.shape:
            return f"has shape {tuple(actual.shape)}, but the reference has {tuple(self.value.shape)}"
        accepted = self._accepted
        if accepted is not None and accepted.dtype == actual.dtype and torch.equal(accepted, actual):
            return None
        tolerance = _TOLERANCES.get(actual.dtype, 0.0) if self._tolerance is None else self._tolerance
        errors = _rows(self._errors(actual))
        limits = self._scales * tolerance
        if actual.dtype == torch.float16:  # Small values are subnormal, and their steps stop shrinking.
            limits[0] += 2**-24
            limits[1] += 2**-24 * math.sqrt(errors.shape[1])
        right = (_norms(errors) <= limits).all(0)
        if right.all():
            self._accepted = actual.clone()
            return None
        wrong = right.logical_not().nonzero()[:, 0]
        row = int(wrong[0])
        column = int(errors[row].abs().nan_to_num(math.inf).argmax())
        got, wanted = (float(_rows(tensor)[row, column].double()) for tensor in (actual, self.value))
        return (
            f"is {'NaN or unwritten' if math.isnan(got) else 'wrong'} in {len(wrong)} of {len(right)} rows: "
            f"row {row}, column {column} holds {got:.6g} where the reference has {wanted:.6g}"
        )

    def _errors(self, actual: Tensor) -> Tensor:
        wanted = self.value
        if not actual.is_floating_point():
            return (actual.long() - wanted.long()).double()
        if actual.dtype.itemsize == 1:
            info = torch.finfo(actual.dtype)
            actual, wanted = actual.float(), wanted.clamp(info.min, info.max).to(actual.dtype).float()
            smaller = torch.minimum(actual.abs(), wanted.abs()).clamp_(min=info.tiny)
            step = torch.exp2(torch.frexp(smaller).exponent - 1.0) * info.eps
            errors = ((actual - wanted).abs_() - step * 1.001).clamp_(min=0)
        else:
            errors = wanted - actual
        if not self._finite:
            errors.masked_fill_((actual == wanted) | (actual.isnan() & wanted.isnan()), 0)
        return errors


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1] if tensor.dim() and tensor.numel() else 1)


def _norms(rows: Tensor) -> Tensor:
    """(2, rows): each row's largest magnitude, and its length."""
    return torch.stack([torch.linalg.vector_norm(rows, order, dim=1) for order in (math.inf, 2)])


def _shared(scales: Tensor, width: int) -> Tensor:
    if width >= _NARROW or not scales.numel():
        return scales
    reach = _NARROW // width
    return torch.nn.functional.max_pool1d(scales, 2 * reach + 1, stride=1, padding=reach)
