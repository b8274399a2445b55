"""What all formats share: tensor maps, the operands as they lie in a stage, and the WGMMAs that read them."""

from itertools import product
from typing import Any

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.cute.nvgpu import warpgroup
from cutlass.experimental.cuda import tensor_map

from tuner.kernels.common.vectors import TYPES
from tuner.kernels.grouped.hopper import ptx, ring
from tuner.kernels.grouped.hopper.arguments import Arguments
from tuner.kernels.grouped.hopper.parts import BOX
from tuner.kernels.grouped.hopper.smem import MAX_STAGES
from tuner.kernels.grouped.hopper.traits import Traits


def encode_map(tensor: cute.Tensor, dimensions: list[tuple[Any, Any, Any]]) -> Any:
    """A tensor map from each dimension's (size, stride in elements, box), the contiguous one first."""
    sizes, strides, box = zip(*dimensions, strict=True)
    element, swizzles = tensor.element_type, tensor_map.TensorMapSwizzle
    # A dimension of size 1 may report any stride; TMA wants a positive multiple of 16 bytes.
    units = [cutlass.max(Int64(stride) * element.width >> 7, Int64(1)) for stride in strides[1:]]
    layout = ([Int64(size) for size in sizes], units, box)
    swizzle = {128: swizzles.s128b, 64: swizzles.s64b, 32: swizzles.s32b}[box[0] * element.width // 8]
    promotion = tensor_map.TensorMapL2Promotion.l2_128b
    return tensor_map.create_tensor_map_tiled(
        tensor.iterator.toint(), element, *layout, swizzle=swizzle, l2_promotion=promotion
    )


def map_rows(t: Traits, x: cute.Tensor, box_rows: Int32) -> Any:
    if t.kind == "wgrad":
        return encode_map(x, [(x.shape[0], 1, BOX), (x.shape[1], x.stride[1], BOX)])
    return encode_map(x, [(x.shape[1], 1, t.format.k_block), (x.shape[0], x.stride[0], box_rows)])


def source_row(t: Traits, a: Arguments, row: Int32) -> Int32:
    """The row of x that a row of the product reads: a valid one, whatever `row` and `gather` hold."""
    row = cutlass.min(row, a.rows - 1)
    return read_index(t, a, row, a.x.shape[0]) if t.gather else row


def read_index(t: Traits, a: Arguments, row: Int32, limit: Int32) -> Int32:
    """An entry of `gather`, held below the limit."""
    # Of a 64-bit index this reads the low word. A `weak` load names no space.
    index = ptx.load("weak" if t.joins else "global", a.gather.address + Int64(row) * a.gather.row_bytes, 1)
    return cutlass.max(cutlass.min(index, limit - 1), 0)


def address(t: Traits, stage: Any, k_block: int = 0) -> Int32:
    return ring.shared(t.smem.stages_start + (stage * t.k_blocks + k_block) * t.smem.k_block_bytes)


def weights_address(t: Traits, a: Arguments, stage: Int32, k_block: int = 0) -> Int32:
    return (
        address(t, a.stages) + stage * t.smem.packed_bytes if t.format.weights else address(t, stage, k_block)
    )


def _operand(t: Traits, offset: Any, rows: int, k_major: bool, span: int = BOX) -> cute.Tensor:
    """(rows, K, k-block). Where the rows are contiguous, they lie in boxes of `span` rows by 64 of K."""
    element, depth = TYPES[t.format.dtype], t.format.k_block
    start = cute.make_ptr(element, address(t, 0) + offset, cute.AddressSpace.smem, assumed_align=1024)
    swizzled = cute.recast_ptr(start, cute.make_swizzle(3 if span == 64 else 2, 4, 3))
    shape = (rows if k_major else (span, rows // span), depth, MAX_STAGES * t.k_blocks)
    stride = (
        *((depth, 1) if k_major else ((1, span * depth), span)),
        8 * t.smem.k_block_bytes // element.width,
    )
    return cute.make_tensor(swizzled, cute.make_layout(shape, stride=stride))


def shared_weights(t: Traits, part: Any, span: int = BOX) -> cute.Tensor:
    rows = t.tile.boxes * BOX
    return _operand(t, part * (rows * 128), rows, t.w_major == "k", span)


def shared_rows(t: Traits, rows: int, first: int = 0) -> cute.Tensor:
    return _operand(t, (t.smem.x_line + first) * 128, rows, t.kind != "wgrad")


def fragments(instruction: Any, a: cute.Tensor, b: cute.Tensor) -> tuple[cute.Tensor, cute.Tensor]:
    """A as (1, box, step, k-block) and B as (1, 1, step, k-block)."""
    mma = cute.make_tiled_mma(instruction)
    view = mma.get_slice(0)
    return mma.make_fragment_A(view.partition_A(a)), mma.make_fragment_B(view.partition_B(b))


def multiply(
    t: Traits, instruction: Any, sums: cute.Tensor, pair: Any, stage: Int32, add: Any, only: int | None = None
) -> None:
    """Start the WGMMAs of a stage, or `only` of one k-block. Unless they `add`, they overwrite the sums."""
    atom = cute.make_mma_atom(instruction)
    atom.set(warpgroup.Field.ACCUMULATE, add)
    warpgroup.fence()
    for k_block, step in product(range(t.k_blocks) if only is None else [only], range(4)):
        cute.gemm(atom, sums, *(one[None, None, step, stage * t.k_blocks + k_block] for one in pair), sums)
        atom.set(warpgroup.Field.ACCUMULATE, True)
    warpgroup.commit_group()
