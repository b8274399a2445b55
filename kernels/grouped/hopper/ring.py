"""The ring buffer of stages between the producer and the consumers.

A tile's first stage also says which tile it is, so only the producer runs the scheduler.
"""

from math import prod
from typing import Any, NamedTuple

from cutlass import Int32, Int64, Uint8, cute, select_

from tuner.kernels.common.vectors import when
from tuner.kernels.grouped.hopper import ptx, smem
from tuner.kernels.grouped.hopper.arguments import Arguments, Tile
from tuner.kernels.grouped.hopper.traits import Traits


class State(NamedTuple):
    """A place in the ring. The phase flips on each lap."""

    stage: Int32
    phase: Int32


def shared(offset: Any) -> Int32:
    """The address of a byte of shared memory."""
    return Int32(cute.arch.get_dyn_smem(Uint8, alignment=1024).toint()) + offset


def full(stage: Any) -> cute.Pointer:
    return cute.make_ptr(Int64, shared(smem.FULL_BARRIERS + 8 * stage), cute.AddressSpace.smem)


def empty(stage: Any) -> cute.Pointer:
    return cute.make_ptr(Int64, shared(smem.EMPTY_BARRIERS + 8 * stage), cute.AddressSpace.smem)


def maxima(slot: Any) -> cute.Pointer:
    return cute.make_ptr(Int64, shared(smem.MAXIMA_BARRIERS + 8 * slot), cute.AddressSpace.smem)


def advance(a: Arguments, state: State) -> State:
    wraps = state.stage + 1 == a.stages
    return State(Int32(select_(wraps, 0, state.stage + 1)), state.phase ^ Int32(wraps))


def write_tile(t: Traits, stage: Int32, tile: Tile) -> None:
    ptx.store("shared", shared(smem.TILE_INFO + 16 * stage), tile[:4])
    if t.segmented or t.epilogue.columnwise:
        extra = tile.depth if t.segmented else tile.number
        ptx.store("shared", shared(smem.TILE_EXTRAS + 4 * stage), [extra])


def read_tile(t: Traits, a: Arguments, stage: Int32) -> Tile:
    depth, extra = Int32(a.x.shape[1]), None
    expert, first_row, rows, first_column = ptx.load("shared", shared(smem.TILE_INFO + 16 * stage), 4)
    if t.segmented or t.epilogue.columnwise:
        extra = ptx.load("shared", shared(smem.TILE_EXTRAS + 4 * stage), 1)
        depth = cute.arch.make_warp_uniform(extra) if t.segmented else depth
    return Tile(expert, first_row, cute.arch.make_warp_uniform(rows), first_column, depth, extra)


def initialise(t: Traits) -> None:
    """For one thread to run."""
    for stage in range(t.smem.most_stages):
        cute.arch.mbarrier_init(full(stage), 1 + 128 * t.copies)
        # A multicast overwrites the stage in both blocks, so the consumer warps of both must let go of it.
        cute.arch.mbarrier_init(empty(stage), 4 * t.tile.parts * prod(t.multicast))
    for slot in range(2 * t.shares_maxima):
        cute.arch.mbarrier_init(maxima(slot), 1)
    cute.arch.mbarrier_init_fence()


def release(t: Traits, stage: Int32, condition: Any = True) -> None:
    """One lane of each consumer warp tells each block of the cluster that the stage is free."""
    lane, blocks = cute.arch.lane_idx(), prod(t.multicast)
    block = lane if blocks > 1 else None
    when(condition & (lane < blocks), lambda: cute.arch.mbarrier_arrive(empty(stage), block))
