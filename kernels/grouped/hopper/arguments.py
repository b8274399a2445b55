"""What the kernel is launched with."""

from typing import Any, NamedTuple

from cutlass import BFloat16, Float16, Int32, Int64, cute

ELEMENTS = {"bf16": BFloat16, "fp16": Float16}


class Side(NamedTuple):
    """A small input of any strides. Its width is known only at run time, so it needs no binary of its own."""

    address: Int64
    row_bytes: Int64
    column_bytes: Int64
    element_bytes: Int32


class Arguments(NamedTuple):
    x: cute.Tensor  # (x rows, K)
    offsets: cute.Tensor  # (E,)
    out: cute.Tensor  # (rows, N)
    preact: Any  # (rows, 2N) or None
    bias: Any  # each of these four is a Side or None
    alpha: Any
    prob: Any
    gather: Any
    constants: Any
    stages: Int32
    band: Int32
    """Column tiles that the scheduler walks side by side; see `scheduler.locate`."""
    box_rows: Int32
    """Rows of x in one TMA load."""
