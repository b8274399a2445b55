"""How tensors reach a kernel: a function for the host, and beside it the kernel's counterpart."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


def strided(tensor: Tensor | None) -> tuple[Any, ...] | None:
    """The tensor, which becomes a pointer, followed by its strides."""
    return None if tensor is None else (tensor, *tensor.stride())


def strided_bytes(tensor: Tensor | None) -> tuple[Any, ...] | None:
    """`strided`, for a GPU whose compiler may not know e4m3."""
    if tensor is not None and tensor.dtype == torch.float8_e4m3fn:
        return strided(tensor.view(torch.uint8))
    return strided(tensor)


@triton.jit
def at(matrix, rows, columns):
    """The pointers to a tile of a `strided` matrix."""
    pointer, row_stride, column_stride = matrix
    return pointer + rows.to(tl.int64)[:, None] * row_stride + columns.to(tl.int64)[None, :] * column_stride


def untyped(tensor: Tensor | None) -> tuple[int, int, int, int] | None:
    """A small tensor of float32 or of 16 bits, for a binary that reads either."""
    if tensor is None:
        return None
    strides = tensor.stride()
    return tensor.data_ptr(), strides[0], strides[-1], tensor.element_size()


@triton.jit
def load_untyped(tensor, first_index, last_index, mask, IS_FP16: tl.constexpr):
    """Values of an `untyped` tensor in float32. Of a vector, give the index as `first_index` and then 0."""
    address, first_stride, last_stride, size = tensor
    address, offset = address.to(tl.int64), first_index.to(tl.int64) * first_stride + last_index * last_stride
    if size == 4:
        values = tl.load(address.to(tl.pointer_type(tl.float32)) + offset, mask, 0.0)
    else:
        pointer = address.to(tl.pointer_type(tl.float16 if IS_FP16 else tl.bfloat16))
        values = tl.load(pointer + offset, mask, 0.0).to(tl.float32)
    return values
