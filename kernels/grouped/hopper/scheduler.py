"""Numbers the tiles from `offsets`, on the device. A warp runs these functions together.

Experts are searched in two levels, 32 chunks of 32, so a tile is found in the same time for any count.
Where the kernel sorts the slots itself, a lane holds each group, and no offset is read.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Uint32, const_expr, cute, range_constexpr, select_

from tuner.kernels.common.warp import running_sum
from tuner.kernels.grouped.hopper import ptx, routing
from tuner.kernels.grouped.hopper.arguments import Arguments, Tile
from tuner.kernels.grouped.hopper.ring import shared
from tuner.kernels.grouped.hopper.routing import Slot
from tuner.kernels.grouped.hopper.smem import CHUNK_TILES
from tuner.kernels.grouped.hopper.traits import Traits


class Schedule(NamedTuple):
    """Counted in a cluster's tiles."""

    ends: Int32  # lane i holds the row tiles of the first i + 1 chunks, or slots
    slot: Slot
    row_tiles: Int32
    column_tiles: Int32
    first: Int32
    step: Int32
    place: Any  # in a weight gradient, the result of `_order_last_experts`


class Group(NamedTuple):
    number: Int32
    first_tile: Int32
    row_tiles: Int32
    first_row: Int32
    rows: Int32
    first_k: Int32
    depth: Int32


def _divide(a: Any, b: Any) -> Int32:
    """Of numbers that are not negative, which spares the correction that Python's rounding needs."""
    return Int32(Uint32(a) // Uint32(b))


def _ceil_divide(a: Any, b: Any) -> Int32:
    return _divide(a + b - 1, b)


def _first_lane_above(ends: Int32, index: Int32) -> Int32:
    return Int32(cute.arch.popc(cute.arch.vote_ballot_sync(ends <= index)))


@cute.jit
def _load_offset(a: Arguments, expert: Int32) -> Int32:
    """Expert -1 ends at row 0, and those past the last end with it."""
    end = Int32(0)
    if expert >= 0:
        end = a.offsets[min(expert, a.groups - 1)]
    return end


@cute.jit
def _clamp(offset: Int32, limit: Int32) -> Int32:
    return max(min(offset, limit), 0)


@cute.jit
def first_unowned_row(t: Constexpr[Traits], a: Arguments, s: Schedule) -> Int32:
    row = Int32(0)
    if routing.sorts(t, a):
        row = cute.arch.warp_redux_sync(s.slot.rows, "add")
    else:
        row = _clamp(_load_offset(a, a.groups), a.rows)
    return row


def _load_chunk(a: Arguments, chunk: Int32) -> list[Int32]:
    """The offsets around this lane's expert."""
    expert = 32 * chunk + cute.arch.lane_idx()
    return [_load_offset(a, expert - 1), _load_offset(a, expert)]


@cute.jit
def _group(a: Arguments, offsets: Any) -> tuple[Int32, Int32]:
    """The first row and the rows between two offsets."""
    start = _clamp(offsets[0], a.rows)
    return start, max(_clamp(offsets[1], a.rows) - start, 0)


def _row_tiles(t: Traits, rows: Int32) -> Int32:
    return _ceil_divide(rows, t.tile.m * t.tile.cluster[0])


@cute.jit
def read_routing(t: Constexpr[Traits], a: Arguments, warp: Int32) -> Int32:
    """For the whole block to run, before a barrier. Gives this lane's expert, if there are slots to sort."""
    expert, warps = Int32(0), t.tile.threads // 32
    if routing.sorts(t, a):
        expert = routing.load_expert(a)
    elif const_expr(not t.segmented):
        # Every warp takes a few of the chunks, so that all loads are in flight at once.
        loaded = [_load_chunk(a, warp + first) for first in range(0, 32, warps)]
        for i in range_constexpr(len(loaded)):
            total = cute.arch.warp_redux_sync(_row_tiles(t, _group(a, loaded[i])[1]), "add")
            if (cute.arch.lane_idx() == 0) & (warp + i * warps < 32):
                ptx.store("shared", shared(CHUNK_TILES + 4 * (warp + i * warps)), [total])
    return expert


@cute.jit
def plan(t: Constexpr[Traits], a: Arguments, expert: Int32) -> Schedule:
    ends, slot = Int32(0), Slot(expert, Int32(0), Int32(0))
    if const_expr(t.segmented):
        row_tiles = a.groups * _row_tiles(t, a.rows)
    else:
        if routing.sorts(t, a):
            slot = routing.sort(t, a, expert)
            ends = _row_tiles(t, slot.rows)
        else:
            ends = ptx.load("shared", shared(CHUNK_TILES + 4 * cute.arch.lane_idx()), 1)
        ends = running_sum(ends)
        row_tiles = cute.arch.shuffle_sync(ends, 31)
    column_tiles = _ceil_divide(a.columns, t.part_columns * t.tile.parts * t.tile.cluster[1])
    tiles = row_tiles * column_tiles
    first = _divide(cute.arch.block_idx()[0], t.tile.cluster_size)
    step = _divide(cute.arch.grid_dim()[0], t.tile.cluster_size)
    if (tiles > step) & (a.counter == 0) & (a.followed == 0):
        # Level the waves: a last one with few blocks could not keep the memory busy by itself.
        step = _ceil_divide(tiles, _ceil_divide(tiles, step))
        first = Int32(select_(first < step, first, tiles))
    place = _order_last_experts(a) if const_expr(t.kind == "wgrad") else None
    return Schedule(ends, slot, row_tiles, column_tiles, first, step, place)


def _order_last_experts(a: Arguments) -> Int32:
    """A weight gradient's last 32 experts go deepest first, so that no block ends long after the others.

    Lane i returns the place of the i-th of them.
    """
    lane = cute.arch.lane_idx()
    start, end = _segment(a, _first_ordered(a) + lane, Int32(2**30))
    depth = cutlass.max(end - start, 0)
    others = enumerate(cute.arch.shuffle_sync(depth, other) for other in range(32))
    return sum((Int32(theirs + Int32(other < lane) > depth) for other, theirs in others), Int32(0))


def _first_ordered(a: Arguments) -> Int32:
    return cutlass.max(a.groups - 32, 0)


def _segment(a: Arguments, expert: Int32, limit: Int32) -> list[Int32]:
    return [_clamp(_load_offset(a, expert - back), limit) for back in (1, 0)]


@cute.jit
def _walk(index: Int32, row_tiles: Int32, column_tiles: Int32, band: Int32) -> tuple[Int32, Int32]:
    """Go down one band of columns and up the next, so that a wave of tiles shares its operands in L2."""
    band = min(band, column_tiles)
    number = _divide(index, row_tiles * band)
    within = index - number * row_tiles * band
    width = min(band, column_tiles - number * band)
    row = _divide(within, width)
    column = number * band + within - row * width
    return Int32(select_((number & 1) == 1, row_tiles - 1 - row, row)), column


@cute.jit
def _find_rows(t: Constexpr[Traits], a: Arguments, s: Schedule, row: Int32) -> Group:
    expert, start, size, ends = *s.slot, s.ends
    if not routing.sorts(t, a):
        chunk = _first_lane_above(s.ends, row)
        start, size = _group(a, _load_chunk(a, chunk))
        before = Int32(select_(chunk > 0, cute.arch.shuffle_sync(s.ends, chunk - 1), 0))
        expert, ends = 32 * chunk + cute.arch.lane_idx(), before + running_sum(_row_tiles(t, size))
    lane = _first_lane_above(ends, row)
    expert, end, start, size = [cute.arch.shuffle_sync(one, lane) for one in (expert, ends, start, size)]
    count = _row_tiles(t, size)
    return Group(min(expert, a.groups - 1), end - count, count, start, size, Int32(0), Int32(a.x.shape[1]))


@cute.jit
def _find_segment(t: Constexpr[Traits], a: Arguments, s: Schedule, row: Int32) -> Group:
    count = _row_tiles(t, a.rows)
    k = a.gathered.depth if const_expr(bool(t.gathered)) else Int32(a.x.shape[1])
    number = _divide(row, count)
    first_tile = number * count
    if const_expr(t.kind == "wgrad"):
        holder = cute.arch.vote_ballot_sync(_first_ordered(a) + s.place == number)
        number = Int32(select_(holder == 0, number, _first_ordered(a) + cute.arch.popc(holder - 1)))
        start, end = _segment(a, number, k)
    else:
        length = _ceil_divide(k, a.groups * t.tile.k) * t.tile.k
        start, end = number * length, min((number + 1) * length, k)
    return Group(number, first_tile, count, Int32(0), a.rows, start, max(end - start, 0))


@cute.jit
def locate(t: Constexpr[Traits], a: Arguments, s: Schedule, index: Int32) -> tuple[Tile, Group]:
    """This block's part of a tile, and the tile's group."""
    row = _divide(index, s.column_tiles)
    column = index - row * s.column_tiles
    group = _find_segment(t, a, s, row) if const_expr(t.segmented) else _find_rows(t, a, s, row)
    first, count, size = group.first_tile, group.row_tiles, group.rows
    row -= first
    if count > 1:
        row, column = _walk(index - first * s.column_tiles, count, s.column_tiles, a.band)

    rank = cute.arch.block_idx()[0] & (t.tile.cluster_size - 1)
    piece, pieces = row * t.tile.cluster[0], count * t.tile.cluster[0]
    if const_expr(t.tile.cluster[0] > 1):
        piece += rank
    else:
        column = column * t.tile.cluster[1] + rank
    skipped, rows = Int32(0), size
    if pieces > 1:
        # Cut the group into near-equal pieces: a short last one would load its weights for little work.
        steps = _ceil_divide(size, t.row_step)
        each = _divide(steps, pieces)
        longer = steps - each * pieces
        skipped = max(t.row_step * (piece * each + min(piece, longer)), 0)
        rows = t.row_step * (each + Int32(piece < longer))
    rows = max(min(rows, size - skipped, t.tile.m), 0)
    place = (group.first_row + skipped, rows, column * (t.part_columns * t.tile.parts))
    return Tile(group.number, *place, group.depth, first + row), group
