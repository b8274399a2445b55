"""The buffered epilogue with TMA as the way out, which spares a warpgroup half of its instructions.

The buffer is two swizzled boxes of 64 columns, so one is filled while the other leaves.
"""

from typing import Any

from cutlass import Constexpr, Int32, Int64, cute, range_constexpr

from tuner.kernels.grouped.hopper import buffered, epilogue, operands, ptx
from tuner.kernels.grouped.hopper.arguments import Arguments, Tile
from tuner.kernels.grouped.hopper.epilogue import Inputs
from tuner.kernels.grouped.hopper.parts import BOX, STORED_ROWS
from tuner.kernels.grouped.hopper.traits import Traits

load_inputs = buffered.load_inputs


def map_result(out: cute.Tensor) -> Any:
    """TMA stops only at the end of a dimension, so the rows are split over two, which start a box early.

    A box at (STORED_ROWS − count, row + count) then holds just the `count` rows from `row`.
    """
    (rows, columns), stride = out.shape, out.stride[0]
    start = Int64(out.iterator.toint()) - 2 * STORED_ROWS * Int64(stride)
    early = cute.make_tensor(cute.make_ptr(out.element_type, start, cute.AddressSpace.gmem), out.layout)
    return operands.encode_map(
        early, [(columns, 1, BOX), (STORED_ROWS, stride, STORED_ROWS), (rows + 1, stride, 1)]
    )


def _fill(t: Traits, box: int, address: Int32, pieces: list[buffered.Piece]) -> None:
    lane = cute.arch.lane_idx()
    for start, subtile, _, matrices in pieces:
        if subtile // 2 == box:
            row = (lane & (8 * len(matrices) - 1)) + start % STORED_ROWS
            vector = (buffered.warp_column(t, subtile) >> 3) & 7
            ptx.store_transposed(address + 128 * row + 16 * (vector ^ (lane & 7)), matrices)


@cute.jit
def store(t: Constexpr[Traits], a: Arguments, sums: Any, part: Tile, inputs: Inputs, wg: Int32) -> None:
    sends = cute.arch.make_warp_uniform(epilogue.thread() >> 5) == 0
    for first in range_constexpr(0, t.tile.m, STORED_ROWS):
        if first < part.rows:
            pieces = list(buffered.finish(t, a, sums, inputs, wg, range(first, first + STORED_ROWS)))
            count = min(part.rows - first, STORED_ROWS)
            for box in range_constexpr(2):
                address = epilogue.buffer(t, wg, box * STORED_ROWS * 128)
                _fill(t, box, address, pieces)
                cute.arch.fence_view_async_shared()
                cute.arch.cp_async_bulk_wait_group(0, read=True)
                epilogue.sync_buffer(wg)  # This box is full, and the other one has left.
                if sends:
                    with cute.arch.elect_one():
                        at = (
                            part.first_column + BOX * box,
                            STORED_ROWS - count,
                            part.first_row + first + count,
                        )
                        ptx.tma_store(address, a.out_map, at)
                        cute.arch.cp_async_bulk_commit_group()
