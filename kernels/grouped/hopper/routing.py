"""Sorts a few slots by expert inside a product, which spares the layer a launch and the wait for it.

A lane holds a slot, and each warp that walks the tiles sorts them all for itself, with no barrier.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, Uint32, const_expr, cute, select_

from tuner.kernels.grouped.hopper import ptx, ring
from tuner.kernels.grouped.hopper.arguments import Arguments, SmallInput
from tuner.kernels.grouped.hopper.smem import CHUNK_TILES
from tuner.kernels.grouped.hopper.traits import Traits

_TOKENS = CHUNK_TILES
"""Each row's token lies where the scheduler would otherwise keep its counts."""


class Slot(NamedTuple):
    """A lane's slot. The first slot of an expert stands for its group: in the others, `rows` is 0."""

    expert: Int32
    row: Int32
    rows: Int32


def sorts(t: Traits, a: Arguments) -> Boolean | bool:
    return a.routing.index != 0 if t.joins else False


@cute.jit
def load_expert(a: Arguments) -> Int32:
    """An id that names no expert, like a lane without a slot, sorts after all that do."""
    slot, low, high = cute.arch.lane_idx(), Int32(-1), Int32(0)
    if slot < a.rows:
        place = a.routing.index + slot * a.routing.index_bytes
        low = ptx.load("global", place, 1)
        if a.routing.index_bytes == 8:
            high = ptx.load("global", place + 4, 1)
    return Int32(select_((Uint32(low) < Uint32(a.groups)) & (high == 0), low, a.groups))


@cute.jit
def _slots_before(a: Arguments, experts: Int32, expert: Int32) -> Int32:
    """How many slots have a lower expert than this lane asks about."""
    count = Int32(0)
    for first in cutlass.range(0, a.rows, 8, unroll=1):
        count += sum([Int32(cute.arch.shuffle_sync(experts, first + step) < expert) for step in range(8)])
    return count


def _token(a: Arguments) -> Int32:
    return Int32(Uint32(cute.arch.lane_idx()) // Uint32(a.routing.top_k))


def sort(t: Traits, a: Arguments, expert: Int32) -> Slot:
    peers = cute.arch.match_sync(-1, expert)
    earlier = Int32(cute.arch.popc(peers & cute.arch.lanemask_lt()))
    row = _slots_before(a, expert, expert) + earlier
    if t.gather:  # Every warp writes the same values.
        ptx.store("shared", ring.shared(_TOKENS + 4 * row), [_token(a)], a.rows - cute.arch.lane_idx())
        cute.arch.sync_warp()
    return Slot(expert, row, Int32(select_((earlier == 0) & (expert < a.groups), cute.arch.popc(peers), 0)))


def with_own_gather(t: Traits, a: Arguments) -> Arguments:
    if not (t.joins and t.gather):
        return a
    address = Int64(select_(sorts(t, a), ptx.generic(ring.shared(_TOKENS)), a.gather.address))
    return a._replace(gather=SmallInput(address, *a.gather[1:]))


@cute.jit
def publish(t: Constexpr[Traits], a: Arguments, expert: Int32) -> None:
    """For one warp to write what `moe_sort` would, for the kernels that follow."""
    if const_expr(t.gather):
        lane, row = cute.arch.lane_idx(), sort(t, a, expert).row
        ptx.store("global", a.routing.rows + 4 * lane, [row], a.rows - lane)
        ptx.store("global", a.gather.address + 4 * row, [_token(a)], a.rows - lane)
        for first in cutlass.range(0, a.groups, 32, unroll=1):
            end, place = _slots_before(a, expert, first + lane + 1), Int64(a.offsets.iterator.toint())
            ptx.store("global", place + 4 * (first + lane), [end], a.groups - first - lane)
