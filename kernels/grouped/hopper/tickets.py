"""Deals the tiles of a long call in order, each to the cluster that is free first.

Tiles differ in length, so blocks that take every n-th one drift apart, and stop finding each other's operands
in L2. Instead, one thread of a cluster draws the next tile's number from a counter, and posts it to the
cluster's producers in shared memory.
"""

from cutlass import Boolean, Constexpr, Int32, const_expr, cute, range_constexpr, select_

from tuner.kernels.grouped.hopper import ptx, tiling
from tuner.kernels.grouped.hopper.arguments import Arguments
from tuner.kernels.grouped.hopper.ring import Tile, shared
from tuner.kernels.grouped.hopper.tiling import Tiling

_LEAD = 4
"""Stages of a tile that are left at the draw: enough to hide its round trip through a busy L2."""


def _slot(turn: Int32) -> Int32:
    return shared(tiling.TICKETS + 4 * (turn & (tiling.TICKET_SLOTS - 1)))


def _in_use(t: Tiling, a: Arguments) -> Boolean:
    return a.counter != 0 if t.can_draw else Boolean(False)


def _draws(t: Tiling, a: Arguments) -> Int32:
    rank = cute.arch.block_idx()[0] & (t.cluster_size - 1)
    return Int32(_in_use(t, a) & ((cute.arch.thread_idx()[0] | rank) == 0))


def clear() -> None:
    """For one warp to run."""
    ptx.store("shared", _slot(cute.arch.lane_idx()), [Int32(0)])


def moment(t: Tiling, a: Arguments, tile: Tile) -> Int32:
    """The k of the first stage after the draw."""
    k = (tile.depth - 1 - (_LEAD - 1) * t.tile_k) & -t.tile_k
    return Int32(select_((k > 0) & _in_use(t, a), k, 0))


def draw(t: Tiling, a: Arguments) -> Int32:
    return ptx.count(a.counter, _draws(t, a))


@cute.jit
def following(
    t: Constexpr[Tiling], a: Arguments, index: Int32, step: Int32, turn: Int32, drawn: Int32
) -> Int32:
    """The number of the cluster's next tile. It had `turn` tiles before this one, whose number is `index`."""
    number = index + step
    if _in_use(t, a):
        for rank in range_constexpr(t.cluster_size):
            slot = ptx.in_block(_slot(turn), rank) if const_expr(rank) else _slot(turn)
            ptx.store("relaxed.cluster.shared::cluster", slot, [step + drawn], _draws(t, a))
        # The numbers only rise, so a new one needs no barrier to announce it.
        number = index
        while number <= index:
            number = cute.arch.make_warp_uniform(ptx.load("relaxed.cluster.shared", _slot(turn), 1))
    return number
