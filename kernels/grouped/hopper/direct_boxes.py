"""The direct epilogue with TMA as the way out, so that a warp goes on to its next tile while the bytes leave.

Each warp sends its own 16 rows of every 64, in boxes of 64 columns. TMA cannot stop at the end of a group, so
the warp in whose rows it falls stores them itself.
"""

from collections.abc import Sequence
from functools import partial
from itertools import chain, product
from typing import Any

from cutlass import Int32, cute

from tuner.kernels.common.vectors import when
from tuner.kernels.grouped.hopper import epilogue, operands, ptx
from tuner.kernels.grouped.hopper.arguments import Arguments, Tile
from tuner.kernels.grouped.hopper.epilogue import Vector
from tuner.kernels.grouped.hopper.parts import BOX
from tuner.kernels.grouped.hopper.traits import Traits

_ROWS = 16
_BOX_BYTES = _ROWS * 128


def map_result(out: cute.Tensor) -> Any:
    """Of each 8 rows, a box has the even ones first. The swizzle then puts neighbours in different banks."""
    (rows, columns), row = out.shape, out.stride[0]
    return operands.encode_map(out, [(columns, 1, BOX), (4, 2 * row, 4), (rows, row, 2), (2, 8 * row, 2)])


def _send(t: Traits, a: Arguments, part: Tile, rows: Any, wg: Int32, warp: Int32, first_row: Int32) -> None:
    lane, count = cute.arch.lane_idx(), t.part_columns // BOX
    line, start = (lane >> 3) + (lane & 4), epilogue.buffer(t, wg, warp * count * _BOX_BYTES)
    words = [[epilogue.rounded(t, vector) for vector in row] for row in rows]
    cute.arch.cp_async_bulk_wait_group(0, read=True)
    cute.arch.sync_warp()
    for i, subtile in product(range(2), range(t.subtiles)):
        place = 128 * (8 * i + line) + 16 * ((4 * (subtile % 2) + (lane & 3)) ^ line)
        ptx.store("shared", start + subtile // 2 * _BOX_BYTES + place, words[i][subtile])
    cute.arch.fence_view_async_shared()
    cute.arch.sync_warp()

    def start_stores() -> None:
        for box in range(count):
            at = (part.first_column + BOX * box, 0, part.first_row + first_row, 0)
            ptx.tma_store(start + box * _BOX_BYTES, a.out_map, at)
        cute.arch.cp_async_bulk_commit_group()

    when(lane == 0, start_stores)


def store(
    t: Traits, a: Arguments, part: Tile, rows: Sequence[Sequence[Vector]], wg: Int32, first: int
) -> None:
    """`rows` are this thread's two, of the 64 from `first`."""
    warp = cute.arch.make_warp_uniform(epilogue.thread() >> 5)
    first_row = first + _ROWS * warp
    left = part.rows - first_row

    def store_directly() -> None:
        for vector in chain(*rows):
            epilogue.store_vector(t, a.out, vector)

    when(left >= _ROWS, partial(_send, t, a, part, rows, wg, warp, first_row))
    when((left > 0) & (left < _ROWS), store_directly)
