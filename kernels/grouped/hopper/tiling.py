"""What a binary is compiled for, and the shared memory that follows from it. Plain Python."""

from dataclasses import dataclass
from functools import cached_property

BLOCK = 64
"""Weight rows in one WGMMA, and elements of K in one 128-byte swizzled row."""
ROW_STEP = 16
"""A tile's rows are rounded up to this, to choose its WGMMA."""
MAX_EXPERTS = 32 * 32
MAX_STAGES = 16
_SMEM_BYTES = 227 * 1024

# Byte offsets of the small things at the start of shared memory.
FULL_BARRIERS = 0
EMPTY_BARRIERS = FULL_BARRIERS + 8 * MAX_STAGES
TILE_NOTES = EMPTY_BARRIERS + 8 * MAX_STAGES
CHUNK_TILES = TILE_NOTES + 16 * MAX_STAGES
HANDOFFS = CHUNK_TILES + 4 * 32
ROW_SCALES = HANDOFFS + 16


@dataclass(frozen=True)
class Tiling:
    tile_m: int
    """The most rows of x in a tile."""
    tile_n: int
    """Weight rows in a tile: half are gates, so it yields tile_n / 2 columns."""
    tile_k: int
    warpgroups: int
    """Consumer warpgroups. They split a tile's weight rows, or with `pingpong` take whole tiles in turn."""
    pingpong: bool
    cluster: tuple[int, int]
    """Blocks along the rows, which share weights, and along the columns, which share rows."""
    dtype: str
    activation: str
    layout: str
    w_major: str
    bias: bool
    alpha: bool
    prob: bool
    gather: bool
    preact: bool

    @cached_property
    def team(self) -> int:
        """Warpgroups that work on one tile."""
        return 1 if self.pingpong else self.warpgroups

    @cached_property
    def blocks(self) -> int:
        """WGMMAs that one warpgroup issues for each step of K."""
        return self.tile_n // BLOCK // self.team

    @property
    def split_gates(self) -> bool:
        """Whether gates and ups arrive in alternate blocks: TMA cannot interleave a contiguous dimension."""
        return self.w_major == "n" and self.layout != "interleaved"

    @property
    def threads(self) -> int:
        return 128 * (1 + self.warpgroups)

    @property
    def cluster_size(self) -> int:
        return self.cluster[0] * self.cluster[1]

    @property
    def accumulators(self) -> int:
        """Registers of each consumer thread."""
        return self.blocks * self.tile_m // 2

    @property
    def planes(self) -> int:
        """Matrices that the epilogue writes: the result, and maybe the gates and the ups."""
        return 3 if self.preact else 1

    @property
    def buffer_rows(self) -> int:
        """Rows that pass through a warpgroup's epilogue buffer at a time."""
        return min(self.tile_m, (64 if self.preact else 128) // self.blocks)

    @property
    def slabs(self) -> int:
        """A stage is this many slabs, each 64 elements of K deep: the weights, then the rows."""
        return self.tile_k // BLOCK

    @property
    def slab_bytes(self) -> int:
        return (self.tile_n + self.tile_m) * 128

    @property
    def plane_pitch(self) -> int:
        """Bytes from row to row of the epilogue's buffer. The 16 spare ones spread rows over the banks."""
        return self.blocks * BLOCK + 16

    @property
    def buffer_bytes(self) -> int:
        return self.planes * self.buffer_rows * self.plane_pitch

    @property
    def buffers_start(self) -> int:
        return ROW_SCALES + (4 * self.tile_m * self.warpgroups if self.prob else 0)

    @cached_property
    def stages_start(self) -> int:
        """The swizzle pattern repeats every 1024 bytes, so stages start at a multiple of that."""
        return -(-(self.buffers_start + self.warpgroups * self.buffer_bytes) // 1024) * 1024

    @property
    def most_stages(self) -> int:
        return min(MAX_STAGES, (_SMEM_BYTES - self.stages_start) // (self.slabs * self.slab_bytes))
