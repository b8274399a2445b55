"""What a binary is compiled for, and the shared memory that follows from it. Plain Python."""

from dataclasses import dataclass
from functools import cached_property

from tuner.kernels.grouped.signature import element_type

BLOCK = 64
"""The M of a WGMMA, and the 16-bit elements of K in one 128-byte swizzled row."""
MAX_STAGES = 16
TICKET_SLOTS = 8
"""One producer can be a whole ring ahead of another, so tickets need more slots than there are stages."""
_SMEM_BYTES = 227 * 1024

# Byte offsets of the small things at the start of shared memory.
FULL_BARRIERS = 0
EMPTY_BARRIERS = FULL_BARRIERS + 8 * MAX_STAGES
TILE_NOTES = EMPTY_BARRIERS + 8 * MAX_STAGES
TILE_EXTRAS = TILE_NOTES + 16 * MAX_STAGES
CHUNK_TILES = TILE_EXTRAS + 4 * MAX_STAGES
TICKETS = CHUNK_TILES + 4 * 32
HANDOFFS = TICKETS + 4 * TICKET_SLOTS
ROW_SCALES = HANDOFFS + 16

# Named barriers: the first of each kind, which has one for each consumer warpgroup.
BUFFER_BARRIERS = 1
TEAM_BARRIERS = 4
TURN_BARRIERS = 8


@dataclass(frozen=True)
class Tiling:
    tile_m: int
    """The most rows of x in a tile."""
    tile_n: int
    """Weight rows in a tile. For GLU half are gates, so it yields tile_n / 2 columns."""
    tile_k: int
    warpgroups: int
    """Consumer warpgroups. They split a tile's weight rows, or with `pingpong` take whole tiles in turn."""
    pingpong: bool
    cluster: tuple[int, int]
    """Blocks along the rows, which share weights, and along the columns, which share rows."""
    kind: str
    """One of the keys of `signature.SHAPES`."""
    dtype: str
    w_major: str = "n"
    activation: str = "swiglu"
    layout: str = "halves"
    bias: bool = False
    alpha: bool = False
    prob: bool = False
    gather: bool = False
    preact: bool = False
    """This and the next two are further outputs."""
    act: bool = False
    dprob: bool = False
    partial: bool = False
    """Whether K is split, and the output is each segment's sum in float32."""
    out_dtype: str | None = None
    """This and the next two are for FP8 operands."""
    columnwise: bool = False
    amax: bool = False

    @property
    def fp8(self) -> bool:
        return self.dtype == "e4m3"

    @property
    def quantised(self) -> bool:
        return self.out_dtype == "e4m3"

    @property
    def half(self) -> str:
        """The type of the 16-bit tensors."""
        return element_type("preact", self.dtype, self.out_dtype)

    @property
    def copies(self) -> bool:
        """Whether all the producer's threads copy, beside TMA: gathered rows, or scales."""
        return self.gather or self.fp8

    @property
    def segmented(self) -> bool:
        """Whether the groups cut K, and each gives a whole matrix. Otherwise they cut the rows of x."""
        return self.kind in ("wgrad", "dense")

    @property
    def can_draw(self) -> bool:
        """Whether it can draw `tickets`. Dense tiles are all alike, and FP8 has no registers to spare."""
        return self.kind != "dense" and not self.fp8

    @property
    def row_step(self) -> int:
        """A tile's rows are rounded up to this, to choose its WGMMA. Transposed, they come in boxes of 64."""
        if self.columnwise:
            return 128
        return BLOCK if self.kind == "wgrad" or self.fp8 else 16

    @cached_property
    def team(self) -> int:
        """Warpgroups that work on one tile."""
        return 1 if self.pingpong else self.warpgroups

    @cached_property
    def blocks(self) -> int:
        """Runs of 64 weight rows that one warpgroup takes."""
        return self.tile_n // BLOCK // self.team

    @cached_property
    def strips(self) -> int:
        """Runs of 32 output columns that one warpgroup computes."""
        return self.blocks if self.kind == "glu" else 2 * self.blocks

    @property
    def tile_columns(self) -> int:
        return 32 * self.strips * self.team

    @property
    def split_gates(self) -> bool:
        """Whether gates and ups arrive in alternate blocks: TMA cannot interleave a contiguous dimension."""
        return self.kind == "glu" and self.w_major == "n" and self.layout != "interleaved"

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
        return min(self.tile_m, (64 if self.preact else 128) // self.strips)

    @property
    def pass_rows(self) -> int:
        """Rows of the buffer that a warpgroup covers with 16 bytes to a thread."""
        return 32 // self.strips

    @property
    def slab_depth(self) -> int:
        """Elements of K in 128 bytes."""
        return 128 if self.fp8 else BLOCK

    @property
    def slabs(self) -> int:
        """A stage is this many slabs: the weights, then the rows."""
        return self.tile_k // self.slab_depth

    @property
    def scale_bytes(self) -> int:
        """Of an FP8 stage: a scale for each row, then two for each warpgroup's weights."""
        return 4 * self.tile_m + 16

    @property
    def slab_bytes(self) -> int:
        return (self.tile_n + self.tile_m) * 128

    @property
    def plane_pitch(self) -> int:
        """Bytes from row to row of the epilogue's buffer. The 16 spare ones spread rows over the banks."""
        return 64 * self.strips + 16

    @property
    def buffer_bytes(self) -> int:
        if self.fp8:  # Only maxima pass through it: of each row, then of each warp's columns.
            return 4 * self.tile_m * self.quantised + 16 * 256 * self.columnwise
        return self.planes * self.buffer_rows * self.plane_pitch

    @property
    def buffers_start(self) -> int:
        if self.fp8:
            return ROW_SCALES + _SMEM_BYTES // self.slab_bytes * self.scale_bytes
        return ROW_SCALES + (4 * self.tile_m * self.warpgroups if self.prob else 0)

    @cached_property
    def stages_start(self) -> int:
        """The swizzle pattern repeats every 1024 bytes, so stages start at a multiple of that."""
        return -(-(self.buffers_start + self.warpgroups * self.buffer_bytes) // 1024) * 1024

    @property
    def most_stages(self) -> int:
        return min(MAX_STAGES, (_SMEM_BYTES - self.stages_start) // (self.slabs * self.slab_bytes))
