"""What a binary is compiled for, and what follows from that for its code. Plain Python."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

from tuner.kernels.grouped.hopper.parts import (
    BOX,
    FEW_ROWS,
    FORMATS,
    STORED_ROWS,
    Epilogue,
    Format,
    TileShape,
)
from tuner.kernels.grouped.hopper.smem import SharedMemory


@dataclass(frozen=True)
class Traits:
    """A tile shape, an operand format and an epilogue, for one kind of product."""

    tile: TileShape
    format: Format
    epilogue: Epilogue
    kind: str
    w_major: str = "n"
    layout: str = "halves"
    gather: bool = False
    gathered: str = ""  # In a weight gradient, `x` or `dy` if its rows are gathered.

    @classmethod
    def of(cls, tile_m: int, tile_n: int, tile_k: int, dtype: str, **params: Any) -> "Traits":
        """From the flat parameters of a kernel: a config's knobs and a problem's fields."""
        tile = TileShape(tile_m, tile_n, tile_k, *map(params.pop, ("warpgroups", "pingpong", "cluster")))
        params.setdefault("out_dtype", dtype)
        options = {field.name: params.pop(field.name) for field in fields(Epilogue) if field.name in params}
        names = {"w_dtype": "weights", "group": "group", "w_zero": "zeros", "w_repacked": "repacked"}
        form = replace(
            FORMATS[dtype], **{own: params.pop(one) for one, own in names.items() if one in params}
        )
        if tile_m <= FEW_ROWS:
            form = replace(form, swapped=True)
        return cls(tile, form, Epilogue(**options), **params)

    @property
    def weight_dtype(self) -> str:
        """The type of the tensor that holds the weights."""
        stored = "uint16" if self.format.repacked else "uint8"
        return stored if self.format.weights else self.format.dtype

    @property
    def has_scales(self) -> bool:
        return self.format.scaled or bool(self.format.weights)

    @property
    def gathers(self) -> bool:
        return self.gather or bool(self.gathered)

    @property
    def by_tma(self) -> tuple[bool, bool]:
        """Whether TMA loads the weights, and x. A weight gradient has its `x` as the weights."""
        return self.gathered != "x", not self.gather and self.gathered != "dy"

    @property
    def copies(self) -> bool:
        """Whether all the producer's threads copy, beside TMA: gathered rows, or scales."""
        return self.gathers or self.has_scales

    @property
    def segmented(self) -> bool:
        """Whether the groups cut K, and each gives a whole matrix. Otherwise they cut the rows of x."""
        return self.kind in ("wgrad", "dense")

    @property
    def allows_dynamic(self) -> bool:
        """Whether it can use the tile counter, which gains nothing on equal tiles, or on FP8's low ones."""
        return self.kind != "dense" and (self.tile.m > BOX or not self.format.scaled)

    @property
    def unroll(self) -> int:
        """Stages in a turn of the main loop. Whatever lies between two of FP8's short WGMMAs is costly."""
        return 4 if self.format.scaled and not self.format.swapped else 1

    @property
    def joins(self) -> bool:
        """Whether it can sort a few slots and start early, which only the short calls of a layer notice."""
        return self.kind in ("glu", "plain", "quant") and self.tile.m <= 64 and not self.epilogue.preact

    @property
    def loop_registers(self) -> int:
        """What the main loop needs beside the accumulators."""
        for_box = 16 if self.format.repacked or self.tile.boxes == 1 else 32
        return self.format.registers + for_box * self.tile.boxes * bool(self.format.weights)

    @property
    def row_step(self) -> int:
        """A tile's rows are rounded up to this, to choose its WGMMA. Transposed, they come in boxes of 64."""
        if self.epilogue.columnwise:
            return 128
        return 16 if self.format.swapped and self.kind != "wgrad" else BOX

    @property
    def widths(self) -> range:
        """The rows of the WGMMAs that have a main loop. With 4-bit weights even few rows take time."""
        step = 8 if self.format.weights and self.tile.m <= FEW_ROWS else self.row_step
        return range(step, self.tile.m + 1, step)

    @property
    def paired(self) -> bool:
        """Whether two weight rows, a gate and an up, make each column."""
        return self.kind == "glu" and self.epilogue.preacts == 2

    @cached_property
    def subtiles(self) -> int:
        """Runs of 32 output columns that one warpgroup computes."""
        return self.tile.boxes if self.paired else 2 * self.tile.boxes

    @property
    def part_columns(self) -> int:
        return 32 * self.subtiles

    @property
    def shares_maxima(self) -> bool:
        """Whether it takes the whole cluster to compute the 128 columns that share a scale of the result."""
        return self.epilogue.quantised and self.part_columns * self.tile.parts < 128

    @property
    def multicast(self) -> tuple[int, int]:
        """The blocks that share each load of the weights, and of x."""
        return (1, 1) if self.shares_maxima else self.tile.cluster

    @property
    def stores_boxes(self) -> bool:
        """Whether the result leaves through TMA, while the next tile is being multiplied."""
        if self.format.scaled:
            return self.tile.m == 128 and not self.epilogue.quantised and self.kind != "dglu"
        is_simple = self.kind in ("plain", "wgrad") and not (self.epilogue.prob or self.format.weights)
        return is_simple and self.tile.pingpong and self.tile.m == 4 * STORED_ROWS

    @property
    def split_gates(self) -> bool:
        """Whether gates and ups arrive in alternate boxes: TMA cannot interleave a contiguous dimension."""
        return self.paired and self.w_major == "n" and self.layout != "interleaved"

    @property
    def k_blocks(self) -> int:
        """A stage is this many k-blocks, each with 128 bytes of every weight row, then of every row of x.

        4-bit weights are no part of them. They lie behind the k-blocks of all stages, with their tables.
        """
        return self.tile.k // self.format.k_block

    @cached_property
    def smem(self) -> SharedMemory:
        return SharedMemory(self)
