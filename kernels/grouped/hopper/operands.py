"""How x and the weights get from global memory into a slab, and how WGMMA sees them there.

A thread's accumulators cover weight rows r and r + 8 of a block. For GLU with K contiguous, TMA lays each
block out as 8 gates, 8 ups, 8 gates and so on, so that in any layout a thread holds both of a column.

In FP8 the weight rows are the N of a WGMMA, and a thread holds two of every eight. There TMA permutes each
box, so that a thread's rows are consecutive ones, and the results can be stored as they lie.
"""

from typing import Any

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.experimental.cuda import tensor_map

from tuner.kernels.grouped.hopper import ptx
from tuner.kernels.grouped.hopper.activation import preact_column
from tuner.kernels.grouped.hopper.arguments import ELEMENTS, Arguments
from tuner.kernels.grouped.hopper.ring import Tile, shared
from tuner.kernels.grouped.hopper.tiling import BLOCK, MAX_STAGES, Tiling


def _swizzle_span(t: Tiling) -> int:
    """Elements in a contiguous run of the weights in shared memory."""
    return 32 if t.split_gates and t.layout == "blocks32" else 64


def _encode(tensor: cute.Tensor, dimensions: list[tuple[Any, Any, Any]]) -> Any:
    """A tensor map from each dimension's (size, stride in elements, box), the contiguous one first."""
    sizes, strides, box = zip(*dimensions, strict=True)
    # A dimension of size 1 may report any stride; TMA wants a positive multiple of 16 bytes.
    bits = tensor.element_type.width
    units = [cutlass.max(Int64(stride) * bits >> 7, Int64(1)) for stride in strides[1:]]
    return tensor_map.create_tensor_map_tiled(
        tensor.iterator.toint(),
        tensor.element_type,
        [Int64(size) for size in sizes],
        units,
        box,
        swizzle=tensor_map.TensorMapSwizzle.s128b
        if box[0] * bits == 1024
        else tensor_map.TensorMapSwizzle.s64b,
        l2_promotion=tensor_map.TensorMapL2Promotion.l2_128b,
    )


def map_rows(t: Tiling, x: cute.Tensor, box_rows: Int32) -> Any:
    if t.kind == "wgrad":
        return _encode(x, [(x.shape[0], 1, BLOCK), (x.shape[1], x.stride[1], BLOCK)])
    return _encode(x, [(x.shape[1], 1, t.slab_depth), (x.shape[0], x.stride[0], box_rows)])


def box_weights(t: Tiling) -> int:
    """Weight rows in one TMA load. In FP8 a thread's quarter has 8 columns' gates, ups, or both."""
    return 32 if t.fp8 and not (t.kind == "glu" and t.layout == "interleaved") else BLOCK


def _permuted_coordinates(t: Tiling, a: Arguments, tile: Tile, box: Any, k: Int32) -> list[Any]:
    paired = t.kind == "glu" and box_weights(t) == 32
    column = cutlass.min(tile.first_column + 32 * (box >> 1 if paired else box), (a.columns - 1) & -32)
    row = preact_column(t, a, column, box & 1 if paired else 0) if t.kind == "glu" else column
    return [k, 0, row >> (3 if box_weights(t) == 32 else 4), 0, tile.expert]


def map_weights(t: Tiling, w: cute.Tensor) -> Any:
    """A map whose box has `box_weights` rows of a slab; `box_coordinates` addresses it."""
    n, k = w.shape[1] >> 1, w.shape[2]
    if t.fp8:
        run, row = box_weights(t) // 4, w.stride[1]
        inner = [
            (k, 1, t.slab_depth),
            (2, row, 2),
            (w.shape[1] // run, run * row, 4),
            (run // 2, 2 * row, run // 2),
        ]
    elif t.kind != "glu":
        inner = [(w.shape[mode], w.stride[mode], BLOCK) for mode in ((2, 1) if t.w_major == "k" else (1, 2))]
    elif t.w_major == "k":
        row = w.stride[1]
        # In weight rows: to the next column, from gate to up, and to the next eight columns.
        column, half, eight = {"halves": (1, n, 8), "interleaved": (2, 1, 16), "blocks32": (1, 32, 8)}[
            t.layout
        ]
        eights = (n >> 2) - 4 if t.layout == "blocks32" else n >> 3
        inner = [(k, 1, BLOCK), (8, column * row, 8), (2, half * row, 2), (eights, eight * row, 4)]
    else:
        depth = (k, w.stride[2], BLOCK)
        inner = {
            "halves": [(n, 1, BLOCK), depth, (2, n, 1)],
            "interleaved": [(2 * n, 1, BLOCK), depth],
            "blocks32": [(32, 1, 32), depth, (n >> 5, 64, 2), (2, 32, 1)],
        }[t.layout]
    return _encode(w, [*inner, (w.shape[0], w.stride[0], 1)])


def box_coordinates(t: Tiling, a: Arguments, tile: Tile, block: Any, k: Int32) -> list[Any]:
    if t.fp8:
        return _permuted_coordinates(t, a, tile, block, k)
    width = BLOCK // 2 if t.kind == "glu" and not t.split_gates else BLOCK
    column = tile.first_column + width * (block >> 1 if t.split_gates else block)
    # TMA is slow to fill a box with zeros, so a block past the last column reads the last block again.
    column = cutlass.min(column, (a.columns - 1) & -width)
    if t.kind != "glu":
        return [*((k, column) if t.w_major == "k" else (column, k)), 0 if t.segmented else tile.expert]
    if t.w_major == "k":
        return [k, 0, 0, column >> (2 if t.layout == "blocks32" else 3), tile.expert]
    return {
        "halves": [column, k, block & 1, tile.expert],
        "interleaved": [2 * column, k, tile.expert],
        "blocks32": [0, k, column >> 5, block & 1, tile.expert],
    }[t.layout]


def source_row(t: Tiling, a: Arguments, row: Int32) -> Int32:
    """The row of x that a row of the product reads: a valid one, whatever `row` and `gather` hold."""
    row = cutlass.min(row, a.rows - 1)
    if not t.gather:
        return row
    # Of a 64-bit index this reads the low word.
    index = ptx.load("global", a.gather.address + Int64(row) * a.gather.row_bytes, 1)
    return cutlass.max(cutlass.min(index, a.x.shape[0] - 1), 0)


def slab_address(t: Tiling, slab: Any) -> Int32:
    return shared(t.stages_start + slab * t.slab_bytes)


def _slabs(t: Tiling, offset: Any, span: int, shape: tuple[Any, Any], stride: tuple[Any, Any]) -> cute.Tensor:
    element = ELEMENTS[t.dtype]
    start = cute.make_ptr(element, slab_address(t, 0) + offset, cute.AddressSpace.smem, assumed_align=1024)
    swizzled = cute.recast_ptr(start, cute.make_swizzle(3 if span == 64 else 2, 4, 3))
    layout = cute.make_layout(
        (*shape, MAX_STAGES * t.slabs), stride=(*stride, 8 * t.slab_bytes // element.width)
    )
    return cute.make_tensor(swizzled, layout)


def _operand(t: Tiling, offset: Any, rows: int, k_major: bool, span: int = BLOCK) -> cute.Tensor:
    """(rows, K, slab). Where the rows are contiguous, they lie in boxes of `span` rows by 64 of K."""
    if k_major:
        return _slabs(t, offset, span, (rows, t.slab_depth), (t.slab_depth, 1))
    return _slabs(t, offset, span, ((span, rows // span), BLOCK), ((1, span * BLOCK), span))


def shared_weights(t: Tiling, member: Any) -> cute.Tensor:
    """The share of one warpgroup of a team."""
    rows = t.blocks * BLOCK
    return _operand(t, member * (rows * 128), rows, t.w_major == "k", _swizzle_span(t))


def shared_rows(t: Tiling, rows: int, first: int = 0) -> cute.Tensor:
    return _operand(t, (t.tile_n + first) * 128, rows, t.kind != "wgrad")
