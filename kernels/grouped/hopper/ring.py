"""The ring of stages between the producer and the consumers.

A tile's first stage carries a note of which tile it is, so only the producer runs the scheduler.
"""

from typing import Any, NamedTuple

from cutlass import Constexpr, Int32, Int64, Uint8, const_expr, cute, range_constexpr, select_

from tuner.kernels.grouped.hopper import ptx, tiling
from tuner.kernels.grouped.hopper.tiling import Tiling


class Tile(NamedTuple):
    expert: Int32
    first_row: Int32
    rows: Int32
    """Negative when the tiles have run out; `first_row` is then the first row of no group."""
    first_column: Int32
    depth: Int32
    """How much of K is summed."""
    number: Any = None
    """With `columnwise`, its place among the row tiles of all groups."""


def shared(offset: Any) -> Int32:
    """The address of a byte of shared memory."""
    return Int32(cute.arch.get_dyn_smem(Uint8, alignment=1024).toint()) + offset


def full(stage: Any) -> cute.Pointer:
    return cute.make_ptr(Int64, shared(tiling.FULL_BARRIERS + 8 * stage), cute.AddressSpace.smem)


def empty(stage: Any) -> cute.Pointer:
    return cute.make_ptr(Int64, shared(tiling.EMPTY_BARRIERS + 8 * stage), cute.AddressSpace.smem)


def advance(stage: Int32, phase: Int32, stages: Int32) -> tuple[Int32, Int32]:
    wraps = stage + 1 == stages
    return Int32(select_(wraps, 0, stage + 1)), phase ^ Int32(wraps)


def write_note(t: Tiling, stage: Int32, tile: Tile) -> None:
    ptx.store("shared", shared(tiling.TILE_NOTES + 16 * stage), tile[:4])
    if t.segmented or t.columnwise:
        ptx.store(
            "shared", shared(tiling.TILE_EXTRAS + 4 * stage), [tile.depth if t.segmented else tile.number]
        )


def read_note(t: Tiling, stage: Int32, depth: Int32) -> Tile:
    """`depth` is all of K."""
    expert, first_row, rows, first_column = ptx.load("shared", shared(tiling.TILE_NOTES + 16 * stage), 4)
    extra = (
        ptx.load("shared", shared(tiling.TILE_EXTRAS + 4 * stage), 1) if t.segmented or t.columnwise else None
    )
    if t.segmented:
        depth = cute.arch.make_warp_uniform(extra)
    return Tile(expert, first_row, cute.arch.make_warp_uniform(rows), first_column, depth, extra)


@cute.jit
def initialise(t: Constexpr[Tiling]) -> None:
    """For one thread to run."""
    for stage in range_constexpr(t.most_stages):
        cute.arch.mbarrier_init(full(stage), 1 + 128 * t.copies)
        # A multicast overwrites the stage in both blocks, so the consumer warps of both must let go of it.
        cute.arch.mbarrier_init(empty(stage), 4 * t.team * t.cluster_size)
    cute.arch.mbarrier_init_fence()


@cute.jit
def release(t: Constexpr[Tiling], stage: Int32, really: Any) -> None:
    lane = cute.arch.lane_idx()
    if really & (lane < t.cluster_size):
        cute.arch.mbarrier_arrive(empty(stage), lane if const_expr(t.cluster_size > 1) else None)
