"""What both kernels take: bare addresses, and `offsets` as the tensor that names device and stream."""

from typing import Any

from cutlass import Int32, Int64, cute
from cutlass.cute.runtime import make_fake_tensor


def array(address: Int64, dtype: Any, length: Any) -> cute.Tensor:
    """The values at an address that is aligned only to one of them."""
    pointer = cute.make_ptr(dtype, address, cute.AddressSpace.gmem, assumed_align=dtype.width // 8)
    return cute.make_tensor(pointer, cute.make_layout(length))


def fake_offsets() -> Any:
    return make_fake_tensor(Int32, (cute.sym_int32(),), (1,), assumed_align=4)
