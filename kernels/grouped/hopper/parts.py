"""The three parts of a binary's `Traits`: a tile shape, an operand format and an epilogue."""

from dataclasses import dataclass
from functools import cached_property

from tuner.kernels.grouped.kinds import preacts_per_column

BOX = 64
"""The M of a WGMMA, and the side of a square TMA box: 64 16-bit elements fill a 128-byte swizzled row."""
FEW_ROWS = 32
"""FP8 tiles of up to this many rows are swapped, and their epilogue has four threads for each of these."""
STORED_ROWS = 48
"""In a TMA store of swapped 16-bit sums: as many as fit beside five stages of the tile that has them."""


@dataclass(frozen=True)
class TileShape:
    m: int  # The most rows of x.
    n: int  # Weight rows. Where half are gates, the tile yields n / 2 columns.
    k: int
    warpgroups: int  # The consumers split a tile's weight rows, or with `pingpong` take whole tiles in turn.
    pingpong: bool
    cluster: tuple[int, int]  # Blocks along the rows, which share weights, and the columns, which share rows.

    @cached_property
    def parts(self) -> int:
        """Warpgroups that work on one tile, each on its own part of the weight rows."""
        return 1 if self.pingpong else self.warpgroups

    @cached_property
    def boxes(self) -> int:
        """Runs of 64 weight rows in one part."""
        return self.n // BOX // self.parts

    @property
    def threads(self) -> int:
        return 128 * (1 + self.warpgroups)

    @property
    def cluster_size(self) -> int:
        return self.cluster[0] * self.cluster[1]

    @property
    def accumulators(self) -> int:
        """Registers of each consumer thread."""
        return self.boxes * self.m // 2


@dataclass(frozen=True)
class Format:
    """How the operands are stored and multiplied. The code for it is its module in `loaders`."""

    dtype: str
    k_block: int = 64  # Elements of K in 128 bytes of a row of x.
    swapped: bool = True  # The weight rows are the M of a WGMMA, so the accumulators lie transposed.
    scaled: bool = False  # Each stage has scales, which the producer's threads copy.
    registers: int = 0  # What the main loop needs beside the accumulators.
    weights: str = ""  # The format of 4-bit weights, which go with x in `dtype`.
    group: int = 32  # Those of a row that share 1 byte of scales in mxfp4, and 2 bytes otherwise.
    zeros: bool = False  # Whether each group has a zero point too.
    repacked: bool = False  # Whether they lie as `repack` leaves them.


FORMATS = {
    "bf16": Format("bf16"),
    "fp16": Format("fp16"),
    "e4m3": Format("e4m3", k_block=128, swapped=False, scaled=True, registers=64),
}


@dataclass(frozen=True)
class Epilogue:
    """Each flag but `partial` names a further input or output."""

    out_dtype: str
    activation: str = "swiglu"
    bias: bool = False
    alpha: bool = False
    prob: bool = False
    preact: bool = False
    act: bool = False
    dprob: bool = False
    columnwise: bool = False
    amax: bool = False
    partial: bool = False  # K is split, and the output is each segment's sum in float32.

    @property
    def quantised(self) -> bool:
        return self.out_dtype == "e4m3"

    @property
    def preacts(self) -> int:
        """Values of the pre-activation that make one column."""
        return preacts_per_column(self.activation)

    @property
    def half(self) -> str:
        """The type of the 16-bit tensors."""
        return "bf16" if self.quantised else self.out_dtype
