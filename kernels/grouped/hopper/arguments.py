"""What the kernel is launched with."""

from typing import Any, NamedTuple

from cutlass import BFloat16, Float8E4M3FN, Float16, Int32, Int64, cute

ELEMENTS = {"bf16": BFloat16, "fp16": Float16, "e4m3": Float8E4M3FN}


class Side(NamedTuple):
    """A small input of any strides. Its width is known only at run time, so it needs no binary of its own."""

    address: Int64
    row_bytes: Int64
    column_bytes: Int64
    element_bytes: Int32


class Scaled(NamedTuple):
    """The further tensors of an FP8 product."""

    x_scale: cute.Tensor  # (rows of x, K / 128), of any strides
    w_scale: cute.Tensor  # (groups, weight rows / 128, K / 128), of any strides
    out_scale: Any  # each of these four is a tensor or None
    columnwise: Any
    column_scale: Any
    amax: Any


class Arguments(NamedTuple):
    """The kernel computes x·wᵀ, with x (rows, K) and w (groups or 1, weight rows, K), read by tensor maps."""

    x: cute.Tensor
    offsets: Any  # (groups,), or None for the dense case
    out: cute.Tensor  # with `segmented`, the groups' matrices one below the other
    preact: Any  # each of these three is a matrix or None
    act: Any
    dprob: Any  # (partial sums, rows)
    bias: Any  # each of these four is a Side or None
    alpha: Any
    prob: Any
    gather: Any
    constants: Any
    scaled: Any  # a Scaled or None
    groups: Int32
    rows: Int32
    columns: Int32
    """N: for GLU, half of the weight rows."""
    stages: Int32
    band: Int32
    """Column tiles that the scheduler walks side by side; see `scheduler.locate`."""
    box_rows: Int32
    """Rows of x in one TMA load."""
    counter: Int64
    """The address of a zero that the blocks draw `tickets` from, or 0 for each to take every n-th tile."""
