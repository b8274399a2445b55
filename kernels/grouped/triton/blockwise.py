"""The main loops for formats whose blocks lie within a row, be it the weights alone or both operands."""

import triton
import triton.language as tl

from tuner.kernels.common.triton import formats
from tuner.kernels.grouped.triton import weights


@triton.jit
def multiply(call, expert, sources, live, column, last, plan: tl.constexpr):
    """(rows, tile_n) of x·wᵀ in float32, over the depths before `last`."""
    HEIGHT: tl.constexpr = live.shape[0]
    WIDTH: tl.constexpr = plan.tile_n
    SWAP: tl.constexpr = plan.swap_below > HEIGHT
    IS_INT8: tl.constexpr = plan.format == "int8"
    total = tl.zeros((WIDTH, HEIGHT) if SWAP else (HEIGHT, WIDTH), tl.int32 if IS_INT8 else tl.float32)
    if plan.widened:
        total = _add_widened(total, call, expert, sources, live, column, last, SWAP, plan)
    else:
        total = _add_as_stored(total, call, expert, sources, live, column, last, SWAP, plan)
    total = (total.T if SWAP else total).to(tl.float32)
    if IS_INT8:  # The sums are exact, and each row has one scale.
        x_scale = _of_rows(call.x_scale, sources, live, 0, last, plan.tile_k, plan)
        total *= x_scale * _of_weights(call.w_scale, call, expert, column, 0, last, plan.tile_k, plan).T
    return total


@triton.jit
def _add_as_stored(total, call, expert, sources, live, column, last, SWAP: tl.constexpr, plan: tl.constexpr):
    """The tensor cores take int8 everywhere, and block-scaled operands on Blackwell."""
    ELEMENT: tl.constexpr = "e4m3" if plan.format == "mxfp8" else "e2m1"
    for depth in range(0, last, plan.tile_k):
        x = _of_rows(call.x, sources, live, depth, last, plan.per_item, plan)
        w = _of_weights(call.w, call, expert, column, depth, last, plan.per_item, plan)
        left, right = (w, x.T) if SWAP else (x, w.T)
        if plan.format == "int8":
            total = _awaited(tl.dot(left, right, total, out_dtype=tl.int32), plan)
        else:
            x_scale = _of_rows(call.x_scale, sources, live, depth, last, plan.block, plan)
            w_scale = _of_weights(call.w_scale, call, expert, column, depth, last, plan.block, plan)
            left_scale, right_scale = (w_scale, x_scale) if SWAP else (x_scale, w_scale)
            total = tl.dot_scaled(left, left_scale, ELEMENT, right, right_scale, ELEMENT, total)
    return total


@triton.jit
def _add_widened(total, call, expert, sources, live, column, last, SWAP: tl.constexpr, plan: tl.constexpr):
    """Each step turns its tiles to 16 bits in registers.

    Scales are too narrow for the compiler to load ahead, so each step loads those of the next.
    """
    FORMAT: tl.constexpr = plan.format
    w_scale = _of_weights(call.w_scale, call, expert, column, 0, last, plan.block, plan)
    if call.w_zero is not None:
        zero = _of_weights(call.w_zero, call, expert, column, 0, last, plan.block, plan)
    if call.x_scale is not None:
        x_scale = _of_rows(call.x_scale, sources, live, 0, last, plan.block, plan)
    for depth in range(0, last, plan.tile_k):
        ahead = depth + plan.tile_k
        if call.x_scale is None:
            x = _of_rows(call.x, sources, live, depth, last, 1, plan)
        else:
            following = _of_rows(call.x_scale, sources, live, ahead, last, plan.block, plan)
            x = _of_rows(call.x, sources, live, depth, last, plan.per_item, plan)
            x, x_scale = formats.widen(x, x_scale, None, FORMAT, tl.bfloat16), following
        next_scale = _of_weights(call.w_scale, call, expert, column, ahead, last, plan.block, plan)
        w = _of_weights(call.w, call, expert, column, depth, last, plan.per_item, plan)
        if call.w_zero is None:
            w = formats.widen(w, w_scale, None, FORMAT, x.dtype)
        else:
            next_zero = _of_weights(call.w_zero, call, expert, column, ahead, last, plan.block, plan)
            w, zero = formats.widen(w, w_scale, zero, FORMAT, x.dtype), next_zero
        w, w_scale = w if plan.w_major == "k" else w.T, next_scale
        total = _awaited(tl.dot(w, x.T, total) if SWAP else tl.dot(x, w.T, total), plan)
    return total


@triton.jit
def _awaited(total, plan: tl.constexpr):
    """Triton leaves a WGMMA running into the next step, which may refill the registers that it still reads.

    A use of the result, if only by an empty instruction, makes it wait.
    """
    if plan.awaits:
        total = tl.inline_asm_elementwise("", "=r,0", [total], total.dtype, True, 1)
    return total


@triton.jit
def _of_rows(matrix, sources, live, depth, last, PER: tl.constexpr, plan: tl.constexpr):
    """A step's part of x or of its scales."""
    return _load(matrix, sources, live, depth, last, plan.tile_k, PER, plan.ragged_k, plan)


@triton.jit
def _of_weights(tensor, call, expert, column, depth, last, PER: tl.constexpr, plan: tl.constexpr):
    """A step's part of the weights, their scales or their zero points, with the packed dimension last."""
    pointer, expert_stride, row_stride, depth_stride = tensor
    pointer += expert.to(tl.int64) * expert_stride
    if plan.w_major == "k" or plan.format == "int8":
        rows, exists = weights.rows_of(column, tl.arange(0, plan.tile_n), call.n, plan)
        tile = _of_rows((pointer, row_stride, depth_stride), rows, exists, depth, last, PER, plan)
    else:
        steps, turned = depth + tl.arange(0, plan.tile_k), (pointer, depth_stride, row_stride)
        tile = _load(turned, steps, steps < last, column, call.n, plan.tile_n, PER, plan.ragged_n, plan)
    return tile


@triton.jit
def _load(
    matrix, rows, live, first, last, WIDTH: tl.constexpr, PER: tl.constexpr, RAGGED: tl.constexpr,
    plan: tl.constexpr,
):  # fmt: skip
    """What some rows store for `WIDTH` values from `first` on, where an item stands for `PER` of them.

    It is zero from the value `last` on, which lies within the tile only if that is `RAGGED`.
    """
    # A group of int4 may be wider than the tile, or no divisor of it. Its scale is then read repeatedly.
    UNIT: tl.constexpr = min(PER & -PER, WIDTH)
    items = tl.arange(0, WIDTH // UNIT)
    mask = (live & (first < last))[:, None]
    if RAGGED and UNIT < WIDTH:
        left = (last - first) // UNIT
        mask &= (
            items < (tl.multiple_of(left, 32 // PER) if plan.aligned and PER <= 4 and PER > 1 else left)
        )[None, :]
    pointer, row_stride, item_stride = matrix
    if UNIT == PER:
        pointer += tl.cast(first // WIDTH * (WIDTH // UNIT), tl.int64) * item_stride
    else:
        items = (first + items * UNIT) // PER
    places = rows.to(tl.int64)[:, None] * row_stride + items.to(tl.int64)[None, :] * item_stride
    return tl.load(pointer + places, mask, 0.0)
