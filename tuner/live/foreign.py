"""Other libraries' arrays as PyTorch tensors on the same memory, which can then be saved and compared."""

import inspect
import sys
from array import array
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tuner.live.signals import ignoring_errors


def as_tensor(value: Any) -> Any:
    """A tensor on the array's memory. What is no array, or hides its memory, comes back as it is."""
    if isinstance(value, array | memoryview):
        value = np.asarray(value)
    if isinstance(value, np.ndarray):
        return _from_numpy(value) if value.flags.writeable and not value.dtype.hasobject else value
    if not isinstance(value, Tensor) and hasattr(type(value), "__dlpack__"):
        with ignoring_errors():
            # `from_dlpack` aborts the process on a negative stride.
            if all(step >= 0 for step in getattr(value, "strides", None) or ()):
                return torch.from_dlpack(value)
    return from_cute(value)


def is_array(value: Any) -> bool:
    """Whether it stands for memory that a kernel could write, and is neither PyTorch's nor NumPy's."""
    return not isinstance(value, Tensor | np.ndarray | type) and any(
        inspect.getattr_static(value, name, None) is not None
        for name in ("data_ptr", "__dlpack__", "__cuda_array_interface__")
    )


def from_cute(value: Any) -> Any:
    """The same for a tensor of CuTe DSL's `from_dlpack` alone."""
    runtime = sys.modules.get("cutlass.cute.runtime")
    if not (runtime and type(value) is runtime._Tensor):
        return value
    kind = next((ours for ours, theirs in cute_types().items() if theirs is value.element_type), None)
    if kind is None:
        return value
    shape, stride = value.shape, value.stride
    size = (sum((extent - 1) * step for extent, step in zip(shape, stride, strict=True)) + 1) * kind.itemsize
    device = (
        torch.device("cuda", torch.cuda.current_device())
        if value.memspace.name == "gmem"
        else torch.device("cpu")
    )
    storage = torch._C._construct_storage_from_data_pointer(value.data_ptr, device, size)
    return torch.empty(0, dtype=kind, device=device).set_(storage, 0, shape, stride)


@cache
def cute_types() -> dict[torch.dtype, Any]:
    import cutlass

    names = {"bfloat16": "BFloat16", "float8_e4m3fn": "Float8E4M3FN", "float8_e5m2": "Float8E5M2"}
    plain = ("float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8")
    names |= {name: name.capitalize() for name in plain}
    return {getattr(torch, ours): getattr(cutlass, theirs) for ours, theirs in names.items()}


def _from_numpy(values: np.ndarray) -> Tensor:
    backwards = tuple(axis for axis, step in enumerate(values.strides) if step < 0)
    forwards = np.flip(values, backwards) if backwards else values
    try:
        return torch.from_numpy(forwards)
    except (TypeError, ValueError):  # PyTorch lacks some of NumPy's types.
        return torch.from_numpy(forwards[..., None].view(np.uint8))
