"""Reads sizes, strides and alignment off a call's tensors, in the form that the kernels take them."""

import math
from collections.abc import Sequence

from torch import Tensor

Dims = list[tuple[int, tuple[int, ...]]]
"""Outermost first: each dimension's size, and each tensor's stride along it in elements."""


def collapse(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> Dims:
    """The fewest dimensions that walk all the tensors in the same order."""
    dims: Dims = []
    for dim, size in enumerate(shape):
        if size == 1:
            continue
        steps = tuple(stride[dim] for stride in strides)
        if dims and dims[-1][1] == tuple(step * size for step in steps):
            size *= dims.pop()[0]
        dims.append((size, steps))
    return dims


def padded(dims: Dims, count: int, tensors: int) -> Dims:
    """`count` dimensions, of which any new ones come first and have size 1."""
    return [(1, (0,) * tensors)] * (count - len(dims)) + dims


def divisor(size: int, bits: int = 64) -> tuple[int, int, int]:
    """(size, m, s) such that n // size == (2·n·m >> bits) >> s while 2·n fits in `bits`; m is signed."""
    shift = (size - 1).bit_length()
    return size, -(-(1 << bits - 1 + shift) // size) - (1 << bits), shift


def start(tensor: Tensor) -> int:
    """How many elements past a 16-byte boundary the tensor starts."""
    return tensor.data_ptr() % 16 // tensor.itemsize


def row_dims(tensors: Sequence[Tensor]) -> Dims:
    return collapse(tensors[0].shape[:-1], [tensor.stride() for tensor in tensors])


def row_alignment(out: Tensor, x: Tensor, residual: Tensor | None, weights: Sequence[Tensor]) -> str | None:
    """The `alignment` field of a reduction, or None where the kernel cannot take the tensors as they lie."""
    tensors = (out, x, out if residual is None else residual)
    cols, grain, dims = x.shape[-1], 16 // x.itemsize, row_dims(tensors)
    if len(dims) > 2 or (cols > 1 and any(tensor.stride(-1) != 1 for tensor in (*tensors, *weights))):
        return None
    # For each tensor, its start and its strides modulo a vector. Equal phases mean rows that align alike.
    out_phase, x_phase, residual_phase = (
        [number % grain for number in (start(tensor), *(steps[index] for _, steps in dims))]
        for index, tensor in enumerate(tensors)
    )
    if residual_phase != out_phase:
        return None
    if not any([cols % grain, *out_phase, *x_phase, *(start(weight) % grain for weight in weights)]):
        return "aligned"
    return "peeled" if x_phase == out_phase and len(dims) < 2 else "skewed"


def reduction_geometry(out: Tensor, x: Tensor, residual: Tensor | None) -> list[int]:
    """Rows, the divisor of the inner row dimension, each tensor's two byte strides, and the width."""
    tensors = (out, x, out if residual is None else residual)
    (batch, outer), (heads, inner) = padded(row_dims(tensors), count=2, tensors=3)
    strides = [
        steps[index] * tensor.itemsize for index, tensor in enumerate(tensors) for steps in (outer, inner)
    ]
    return [batch * heads, *divisor(heads, bits=32), *strides, x.shape[-1]]


def broadcast_dims(shape: Sequence[int], inputs: Sequence[Tensor]) -> Dims:
    return collapse(shape, [tensor.expand(shape).stride() for tensor in inputs]) or [(1, (1,) * len(inputs))]


def accesses(dims: Dims, inputs: Sequence[Tensor]) -> list[str]:
    """For each input, the best of `expression.ACCESSES` that holds for vectors of up to 8 values."""
    sizes = [size for size, _ in dims]
    found = []
    for index, tensor in enumerate(inputs):
        strides = [steps[index] for _, steps in dims]
        aligned = tensor.data_ptr() % 16 == 0
        if strides == [math.prod(sizes[dim + 1 :]) for dim in range(len(dims))]:
            found.append("dense" if aligned else "offset")
        elif aligned and strides[-1] == 1 and math.gcd(8, sizes[-1], *strides[:-1]) == 8:
            found.append("sliced")
        else:
            found.append("strided" if sizes[-1] >= 8 or len(dims) == 1 else "scattered")
    return found


def elementwise_geometry(count: int, out: Tensor, *inputs: Tensor) -> list[int]:
    """Elements, a divisor for each of `count` dimensions but the first, and each input's byte strides."""
    dims = padded(broadcast_dims(out.shape, inputs), count, len(inputs))
    return [
        out.numel(),
        *(number for size, _ in dims[1:] for number in divisor(size)),
        *(steps[index] * tensor.itemsize for index, tensor in enumerate(inputs) for _, steps in dims),
    ]


def rope_align(x: Tensor, cos: Tensor, sin: Tensor) -> int:
    """The most values, up to 16 bytes of x, that every row, half row and table row is aligned to."""
    numbers = [16 // x.itemsize, x.shape[2], cos.shape[1]]
    for tensor in (x, cos, sin):
        numbers += [start(tensor), *(step for _, (step,) in row_dims([tensor]))]
    return math.gcd(*numbers)


def rope_geometry(x: Tensor, cos: Tensor, sin: Tensor) -> list[int]:
    """Rows, the heads' divisor, and the byte strides of x (token, head), cos and sin."""
    strides = [step * tensor.itemsize for tensor in (x, cos, sin) for step in tensor.stride()[:-1]]
    return [x.shape[0] * x.shape[1], *divisor(x.shape[1]), *strides]
