"""Where things lie in a block's shared memory: barriers, each consumer warpgroup's buffer, and the stages."""

from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from tuner.kernels.grouped.hopper.parts import BOX, FEW_ROWS, STORED_ROWS

if TYPE_CHECKING:
    from tuner.kernels.grouped.hopper.traits import Traits

MAX_STAGES = 16
COUNTER_SLOTS = 8
"""One producer can be a whole ring ahead of another, so the tile counter needs more slots than stages."""
SUMS_PITCH = 4 * BOX + 16
"""Bytes from row to row of the float32 sums that a swapped FP8 tile transposes in a warpgroup's buffer."""
_SMEM_BYTES = 227 * 1024

# Byte offsets of the small things at the start of shared memory.
FULL_BARRIERS = 0
EMPTY_BARRIERS = FULL_BARRIERS + 8 * MAX_STAGES
TILE_INFO = EMPTY_BARRIERS + 8 * MAX_STAGES
TILE_EXTRAS = TILE_INFO + 16 * MAX_STAGES
CHUNK_TILES = TILE_EXTRAS + 4 * MAX_STAGES
NEXT_TILES = CHUNK_TILES + 4 * 32
HANDOFFS = NEXT_TILES + 4 * COUNTER_SLOTS
MAXIMA_BARRIERS = HANDOFFS + 16
ROW_SCALES = MAXIMA_BARRIERS + 16

# Named barriers: the first of each kind, which has one for each consumer warpgroup.
BUFFER_BARRIERS, TILE_BARRIERS, PINGPONG_BARRIERS = 1, 4, 8


class Table(NamedTuple):
    """The scales or the zero points of 4-bit weights, as a stage holds them. All are counts of bytes."""

    size: int  # For a group.
    span: int  # For a row of the stage.
    chunk: int  # A row has two chunks of this size and alignment, so that its span may start anywhere.
    start: int  # From the stage's weights.


def _aligned(size: int) -> int:
    """Rounds up to the 1024 bytes after which the swizzle pattern repeats."""
    return -(-size // 1024) * 1024


class SharedMemory:
    """The sizes and offsets that depend on the traits."""

    def __init__(self, t: "Traits") -> None:
        self.t, self.tile, self.format, self.epilogue = t, t.tile, t.format, t.epilogue

    @property
    def x_line(self) -> int:
        """The 128-byte line of a k-block at which x starts."""
        return 0 if self.format.weights else self.tile.n

    @property
    def k_block_bytes(self) -> int:
        return (self.x_line + self.tile.m) * 128

    @property
    def weight_pitch(self) -> int:
        """Bytes of a weight row in one TMA load."""
        return self.tile.k // 2 if self.format.weights else 128

    @cached_property
    def tables(self) -> list[Table]:
        tables, start = [], self.tile.n * self.weight_pitch
        sizes = [1 if self.format.weights == "mxfp4" else 2] * bool(self.format.weights)
        for size in sizes + [1] * self.format.zeros:
            span = size * max(self.tile.k // self.format.group, 1)
            tables.append(Table(size, span, max(span, 4), start))
            start += 2 * self.tile.n * tables[-1].chunk
        return tables

    @property
    def packed_bytes(self) -> int:
        """Of a stage's 4-bit weights and their tables."""
        ends = (table.start + 2 * self.tile.n * table.chunk for table in self.tables)
        return _aligned(max(ends, default=0))

    @property
    def stage_bytes(self) -> int:
        return self.t.k_blocks * self.k_block_bytes + self.packed_bytes

    @property
    def scale_bytes(self) -> int:
        """A k-block of a scaled format has a scale for each row, then two for each warpgroup's weights."""
        return 4 * self.tile.m + 16

    @property
    def buffer_rows(self) -> int:
        """Rows that pass through a warpgroup's epilogue buffer at a time."""
        if self.epilogue.preact and self.t.paired and self.tile.pingpong and self.tile.m == 192:
            return 16  # That leaves room for a fifth stage.
        if self.tile.warpgroups == 4 and self.tile.m == 64 and self.t.k_blocks == 4:
            return 32 // self.t.subtiles  # That leaves room for a third.
        is_crowded = (self.epilogue.preact and self.t.paired) or self.tile.warpgroups == 4
        return min(self.tile.m, (64 if is_crowded else 128) // self.t.subtiles)

    @property
    def buffer_pitch(self) -> int:
        """Bytes from row to row of that buffer. The 16 spare ones spread the rows over the banks."""
        return 2 * self.t.part_columns + 16

    @property
    def maxima_bytes(self) -> int:
        """What a quantised result needs at the start of a warpgroup's buffer."""
        if self.t.shares_maxima:
            return 2 * FEW_ROWS * 16
        return 4 * self.tile.m * self.epilogue.quantised + 16 * 256 * self.epilogue.columnwise

    @property
    def buffer_bytes(self) -> int:
        """In 16 bits it holds the result, and maybe the pre-activation."""
        if self.t.stores_boxes:
            return (BOX if self.format.scaled else STORED_ROWS) * 2 * self.t.part_columns
        if not self.format.scaled:
            return (1 + self.epilogue.preact * self.epilogue.preacts) * self.buffer_rows * self.buffer_pitch
        return self.maxima_bytes + self.format.swapped * self.tile.m * SUMS_PITCH

    @property
    def buffers_start(self) -> int:
        if self.format.scaled:
            return _aligned(ROW_SCALES + _SMEM_BYTES // self.k_block_bytes * self.scale_bytes)
        if self.t.stores_boxes:
            return _aligned(ROW_SCALES)
        return ROW_SCALES + (4 * self.tile.m * self.tile.warpgroups if self.epilogue.prob else 0)

    @cached_property
    def stages_start(self) -> int:
        return _aligned(self.buffers_start + self.tile.warpgroups * self.buffer_bytes)

    @property
    def most_stages(self) -> int:
        return min(MAX_STAGES, (_SMEM_BYTES - self.stages_start) // self.stage_bytes)
