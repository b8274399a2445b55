"""The main loop. A block multiplies one tile of x·wᵀ, as `strides.as_product` views each kind."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tuner.kernels.common.triton import formats, fp8
from tuner.kernels.grouped.triton import blockwise, epilogue, groups, weights

_BAND = tl.constexpr(16)
"""The tiles down a group that advance together, and so find each other's weights in L2."""


class Call(NamedTuple):
    """The kernel's arguments. A tensor is its pointer and its strides, or None where it is left out."""

    x: Any
    w: Any
    preact: Any
    out: Any
    act: Any
    x_scale: Any
    w_scale: Any
    w_zero: Any
    """These come first, as Triton 3.6 forgets a stride of 1 unless a later field is None."""
    w_starts: Any
    """For weights in a list: how many values after those of the first each expert's begin."""
    out_scale: Any
    offsets: Any
    gather: Any
    """Its address and its stride in 32-bit words, as only the low word of an index is read."""
    bias: Any
    alpha: Any
    prob: Any
    """These three are `untyped`, as they may be float32 or of 16 bits."""
    constants: Any
    dprob: Any
    """(column tiles, rows), which the host sums: atomic adds would not repeat bit for bit."""
    experts: int
    tokens: int
    """The rows of the operand that `gather` picks from."""
    rows: int
    n: int
    k: int


@triton.jit
def product(call, x_boxes, w_boxes, plan: tl.constexpr):
    """`x_boxes` and `w_boxes` are TMA descriptors, or None for operands that are read through pointers."""
    if plan.pdl:
        gdc_wait()
    column_tiles = tl.cdiv(call.n, plan.parts * plan.tile_columns)
    tile = tl.program_id(0) // column_tiles
    if plan.kind == "wgrad":  # Here the groups divide the depth, and each has a whole result.
        expert = tile // tl.cdiv(call.rows, plan.tile_m)
        start, end, first_tile = 0, call.rows, expert * tl.cdiv(call.rows, plan.tile_m)
        depths = groups.of_expert(call.offsets, call.experts, call.k, expert, plan.searched_experts)
    elif plan.kind == "dense":
        expert, start, end, first_tile, depths = 0 * tile, 0, call.rows, 0, (0, call.k)
    else:
        expert, start, end, first_tile = groups.of_tile(
            call.offsets, call.experts, call.rows, tile, plan.tile_m, plan.searched_experts
        )
        depths = 0, tl.where(expert < call.experts, call.k, 0)
    row_tiles = tl.cdiv(end - start, plan.tile_m)
    if tile - first_tile < row_tiles:  # The grid is sized for the worst routing.
        row_tile, column_tile = tl.swizzle2d(
            tile - first_tile, tl.program_id(0) % column_tiles, row_tiles, column_tiles, _BAND
        )
        row, column = start + row_tile * plan.tile_m, column_tile * plan.parts * plan.tile_columns
        if plan.short_tiles and end - row <= plan.tile_m // 2:
            _tile(call, None, w_boxes, expert, row, end, column, depths, plan.tile_m // 2, plan)
        else:
            _tile(call, x_boxes, w_boxes, expert, row, end, column, depths, plan.tile_m, plan)


@triton.jit
def _tile(call, x_boxes, w_boxes, expert, row, end, column, depths, HEIGHT: tl.constexpr, plan: tl.constexpr):
    rows = row + tl.arange(0, HEIGHT)
    live, rows = rows < end, rows.to(tl.int64)
    sources = rows
    if plan.kind == "wgrad":
        rows += expert.to(tl.int64) * call.rows
    elif call.gather is not None:
        sources = _read_gather(call, rows, live)

    if plan.format is None:
        total = _multiply(call, x_boxes, w_boxes, expert, row, sources, live, column, depths, plan)
    else:
        total = blockwise.multiply(call, expert, sources, live, column, depths[1], plan)
    if plan.pdl:
        gdc_launch_dependents()
    if plan.kind == "dglu":
        epilogue.store_gradients(call, total, expert, rows, live, column, plan)
    else:
        values = epilogue.result(call, total, expert, rows, live, column, plan)
        if plan.parts == 2:
            beside = column + plan.tile_columns
            total = _multiply(call, x_boxes, w_boxes, expert, row, sources, live, beside, depths, plan)
            values = tl.join(values, epilogue.result(call, total, expert, rows, live, beside, plan))
            values = values.permute(0, 2, 1).reshape(HEIGHT, 2 * plan.tile_columns)
        if plan.format is not None and call.out_scale is not None:
            FORMAT: tl.constexpr = plan.format
            formats.store_quantised(call.out, call.out_scale, values, rows, live, column, call.n, FORMAT)
        else:
            epilogue.store_rows(call.out, call.out_scale, values, rows, live, column, call.n)


@triton.jit
def _multiply(call, x_boxes, w_boxes, expert, row, sources, live, column, depths, plan: tl.constexpr):
    """(rows, tile_n) of x·wᵀ in float32. `sources` are the rows of x, and `live` those in the group."""
    first, last = depths
    HEIGHT: tl.constexpr = live.shape[0]
    WIDTH: tl.constexpr = plan.tile_n
    SWAP: tl.constexpr = plan.swap_below > HEIGHT
    total = tl.zeros((WIDTH, HEIGHT) if SWAP else (HEIGHT, WIDTH), tl.float32)
    for stage_depth in tl.range(first, last, plan.tile_k, num_stages=plan.scale_stages):
        for step in tl.static_range(plan.tile_k // plan.step_k):
            depth = tl.cast(stage_depth + step * plan.step_k, tl.int32)
            if plan.gathered == "dy":
                x = _load_gathered(call, call.x, sources, live, depth, last, plan)
            elif x_boxes is None:
                x = _load_rows(call.x, sources, live, depth, last, plan)
            else:  # The rows past the group's end spoil only their own results, which are not stored.
                x = x_boxes.load([row, depth])
            if plan.gathered == "x":
                columns, exists = weights.rows_of(column, tl.arange(0, WIDTH), call.n, plan)
                matrix = call.w[0], call.w[2], call.w[3]
                w = _load_gathered(call, matrix, columns.to(tl.int64), exists, depth, last, plan)
            else:
                w = weights.load(call, w_boxes, expert, column, depth, last, SWAP, plan)
            left, right = (w, x.T) if SWAP else (x, w.T)
            if call.x_scale is None:
                total = tl.dot(left, right, total)
            else:
                pointer, row_stride, depth_stride = call.x_scale
                pointer += depth // plan.step_k * depth_stride
                x_scale = tl.load(pointer + sources * row_stride, live & (depth < last), 0.0)
                w_scale = weights.scales(call, expert, column, depth, last, plan)
                left_scale, right_scale = (w_scale, x_scale) if SWAP else (x_scale, w_scale)
                total += _scaled_dot(left, right, left_scale, right_scale)
    return total.T if SWAP else total


@triton.jit
def _load_rows(x, sources, live, depth, last, plan: tl.constexpr):
    pointer, row_stride, depth_stride = x
    steps = tl.arange(0, plan.step_k)
    mask = live[:, None]
    if plan.ragged_k:
        mask &= (steps < last - depth)[None, :]
    tile = sources[:, None] * row_stride + steps.to(tl.int64)[None, :] * depth_stride
    return tl.load(pointer + depth.to(tl.int64) * depth_stride + tile, mask, 0.0)


@triton.jit
def _read_gather(call, rows, live):
    """Rows that exist, whatever `gather` holds."""
    address, stride = call.gather
    index = tl.load(address.to(tl.int64).to(tl.pointer_type(tl.int32)) + rows * stride, live, 0)
    return tl.minimum(tl.maximum(index, 0), call.tokens - 1).to(tl.int64)


@triton.jit
def _load_gathered(call, matrix, rows, live, depth, last, plan: tl.constexpr):
    """A step of a weight gradient's operand, in which the gathered rows run along the depth."""
    pointer, row_stride, depth_stride = matrix
    steps = depth + tl.arange(0, plan.step_k)
    sources = _read_gather(call, steps.to(tl.int64), steps < last)
    tile = rows[:, None] * row_stride + sources[None, :] * depth_stride
    return tl.load(pointer + tile, live[:, None] & (steps < last)[None, :], 0.0)


@triton.jit
def _scaled_dot(left, right, left_scale, right_scale):
    if left.dtype == tl.uint8:
        left, right = fp8.widen(left), fp8.widen(right)
        left_scale, right_scale = left_scale * fp8.WIDENED, right_scale * fp8.WIDENED
    return tl.dot(left, right) * (left_scale[:, None] * right_scale[None, :])
