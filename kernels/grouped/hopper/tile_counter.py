"""Hands out the tiles of a long call in order, each to the cluster that is free first.

Tiles differ in length, so blocks that take every n-th one drift apart, and stop finding each other's operands
in L2. Instead, one thread of a cluster claims the next tile's number from an atomic counter, and posts it to
the cluster's producers in shared memory.
"""

from cutlass import Boolean, Constexpr, Int32, const_expr, cute, range_constexpr, select_

from tuner.kernels.grouped.hopper import ptx, ring
from tuner.kernels.grouped.hopper.arguments import Arguments, Tile
from tuner.kernels.grouped.hopper.smem import COUNTER_SLOTS, NEXT_TILES
from tuner.kernels.grouped.hopper.traits import Traits

_LEAD = 4
"""Stages of a tile that are left at the claim: enough to hide its round trip through a busy L2."""


def _slot(number: Int32) -> Int32:
    return ring.shared(NEXT_TILES + 4 * (number & (COUNTER_SLOTS - 1)))


def _in_use(t: Traits, a: Arguments) -> Boolean:
    return a.counter != 0 if t.allows_dynamic else Boolean(False)


def _claims(t: Traits, a: Arguments) -> Int32:
    rank = cute.arch.block_idx()[0] & (t.tile.cluster_size - 1)
    return Int32(_in_use(t, a) & ((cute.arch.thread_idx()[0] | rank) == 0))


def clear_slots(t: Traits) -> None:
    """For one warp to run."""
    if t.allows_dynamic:
        ptx.store("shared", _slot(cute.arch.lane_idx()), [Int32(0)])


def claim_k(t: Traits, a: Arguments, tile: Tile) -> Int32:
    """The k of the first stage after the claim."""
    k = (tile.depth - 1 - (_LEAD - 1) * t.tile.k) & -t.tile.k
    return Int32(select_((k > 0) & _in_use(t, a), k, 0))


def claim(t: Traits, a: Arguments) -> Int32:
    return ptx.increment(a.counter, _claims(t, a))


@cute.jit
def following(
    t: Constexpr[Traits], a: Arguments, index: Int32, step: Int32, done: Int32, claimed: Int32
) -> Int32:
    """The number of the cluster's next tile. It had `done` tiles before this one, whose number is `index`."""
    number = index + step
    if _in_use(t, a):
        for rank in range_constexpr(t.tile.cluster_size):
            slot = ptx.in_block(_slot(done), rank) if const_expr(rank) else _slot(done)
            ptx.store("relaxed.cluster.shared::cluster", slot, [step + claimed], _claims(t, a))
        # The numbers only rise, so a new one needs no barrier to announce it.
        number = index
        while number <= index:
            number = cute.arch.make_warp_uniform(ptx.load("relaxed.cluster.shared", _slot(done), 1))
    return number
