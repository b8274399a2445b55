"""The scales and zero points of 4-bit weights, on their way through a stage to the consumers' registers.

A row of a table may start at any byte, which TMA does not allow. So the producer's threads copy the two
aligned chunks that hold a stage's share of each row.
"""

from typing import Any

import cutlass
from cutlass import Int32, Int64, Uint32, cute

from tuner.kernels.grouped.hopper import epilogue, operands, ptx
from tuner.kernels.grouped.hopper.activation import preact_column
from tuner.kernels.grouped.hopper.arguments import Arguments, Tile
from tuner.kernels.grouped.hopper.parts import BOX
from tuner.kernels.grouped.hopper.smem import Table
from tuner.kernels.grouped.hopper.traits import Traits


def _weight_row(t: Traits, a: Arguments, tile: Tile, row: Int32) -> Int32:
    """Which of its expert's weight rows a row of the stage holds: a valid one, past the last column too."""
    offset = (row >> 4) * 8 + (row & 7) if t.paired else row
    column = cutlass.min(tile.first_column + offset, a.columns - 1)
    return preact_column(t, a, column, (row >> 3) & 1) if t.paired else column


def _bytes_before(t: Traits, table: Table, k: Any) -> Int32:
    return Int32(Uint32(k) // t.format.group) * table.size


def _row_offset(table: Table, row: Int32) -> Int32:
    """From a stage's weights."""
    return table.start + row * (2 * table.chunk)


def _groups(t: Traits) -> int:
    """Of a row in a stage."""
    return max(t.tile.k // t.format.group, 1)


def sources(t: Traits, a: Arguments, tile: Tile) -> list[list[Int64]]:
    """For each table and box, the start of the row that this producer thread and its neighbour copy."""
    row, before = cute.arch.thread_idx()[0] >> 1, Int64(tile.expert) * (a.columns << int(t.paired))
    rows = [_weight_row(t, a, tile, row + skip) for skip in range(0, t.tile.n, BOX)]
    pitches = [Int64(_bytes_before(t, table, a.x.shape[1])) for table in t.smem.tables]
    return [
        [ptx.row_address(base + before * pitch, row, pitch) for row in rows]
        for base, pitch in zip(a.scaled, pitches, strict=True)
    ]


def copy(t: Traits, a: Arguments, row_starts: Any, rows: Int32, stage: Int32, k: Int32) -> None:
    """What lies past the end of a row arrives as zeros: the next row's may be NaN."""
    thread = cute.arch.thread_idx()[0]
    for table, starts in zip(t.smem.tables, row_starts, strict=True):
        own = (thread & 1) * table.chunk
        offset = (_bytes_before(t, table, k) & -table.chunk) + own
        left = _bytes_before(t, table, a.x.shape[1]) - offset
        target = operands.weights_address(t, a, stage) + _row_offset(table, thread >> 1) + own
        for box, start in enumerate(starts):
            size = cutlass.max(cutlass.min(left + (Int32(start) & (table.chunk - 1)), table.chunk), 0)
            source = (start & -table.chunk) + Int64(Uint32(offset))
            ptx.copy_chunk_async(target + box * (BOX * 2 * table.chunk), source, table.chunk, size)


def places(t: Traits, a: Arguments, tile: Tile, first_row: Int32) -> list[list[Int32]]:
    """For each table: where a consumer thread's first item of its two rows of a box lies, in any stage.

    The four threads that share the rows each read every fourth group.
    """
    before, group = tile.expert * (a.columns << int(t.paired)), epilogue.thread() & 3 & (_groups(t) - 1)

    def place(table: Table, row: Int32) -> Int32:
        # Only the low bits of this product count, as the table's own start is aligned.
        start = (before + _weight_row(t, a, tile, row)) * _bytes_before(t, table, a.x.shape[1])
        return ptx.opaque(_row_offset(table, row) + (start & (table.chunk - 1)) + group * table.size)

    return [[place(table, first_row + skip) for skip in (0, 8)] for table in t.smem.tables]


def read(t: Traits, weights: Int32, own: list[list[Int32]], k: Int32) -> list[Any]:
    """The items at a box's `places` in the stage with these weights: by fours of groups, tables and rows."""

    def items(table: Table, rows: list[Int32], group: int) -> list[Int32]:
        fills_chunk = table.span == table.chunk
        start = weights if fills_chunk else weights + (_bytes_before(t, table, k) & (table.chunk - 1))
        return [ptx.load_small(start + row + group * table.size, table.size) for row in rows]

    tables = list(zip(t.smem.tables, own, strict=True))
    return [[items(table, rows, group) for table, rows in tables] for group in range(0, _groups(t), 4)]
