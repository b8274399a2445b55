"""How a product's tensors lie in memory, and the views that make every kind the same x·wᵀ."""

from math import prod
from typing import Any

from tuner.spec.signature import Array, Facts

MATRICES = ("x", "w", "out", "preact", "act", "columnwise")
"""The arguments that kernels move 16 bytes at a time."""


def contiguous_dimension(array: Array, w_major: str) -> int:
    """The one that kernels need contiguous: the last, but in weights the one that `w_major` names."""
    if array.name not in ("w", "w_scale", "w_zero"):
        return len(array.shape) - 1
    return next(index for index, label in enumerate(array.shape) if w_major.upper() in label)


def is_aligned(tensor: Any, contiguous: int) -> bool:
    """Whether one dimension is contiguous, and every run of it starts at a multiple of 16 bytes."""
    strides = list(tensor.stride())
    return (
        strides.pop(contiguous) == 1
        and tensor.data_ptr() % 16 == 0
        and all(stride > 0 and stride * tensor.element_size() % 16 == 0 for stride in strides)
    )


def block_scales(facts: Facts) -> tuple[str, ...]:
    """The arguments that have several values for each row, which kernels read together."""
    return () if facts.get("format") in (None, "int8") else ("x_scale", "w_scale", "w_zero")


def is_dense(scales: Any, contiguous: int) -> bool:
    """Whether scales lie as a new tensor would, with this dimension last."""
    scales = scales.transpose(contiguous, -1)
    strides = tuple(prod(scales.shape[dim + 1 :]) for dim in range(scales.dim()))
    return bool(scales.stride() == strides and scales.data_ptr() % 16 == 0)


def as_product(kind: str, x: Any, w: Any) -> tuple[Any, Any]:
    """Views of the two operands as x (rows, K) and w (groups or 1, weight rows, K) of x·wᵀ."""
    if kind == "wgrad":
        return w.T, x.T[None]
    return x, as_weights(kind, w)


def as_weights(kind: str, w: Any) -> Any:
    """The same view of the weights alone, or of their scales if there are any."""
    if w is None or kind not in ("dense", "dglu"):
        return w
    return w.mT if kind == "dglu" else w.T[None]
