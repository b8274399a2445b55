"""Numbers the tiles from `offsets`, on the device. A warp runs these functions together.

Experts are searched in two levels, 32 chunks of 32, so a tile is found in the same time for any count.
"""

from typing import Any, NamedTuple

from cutlass import Constexpr, Int32, Uint32, const_expr, cute, range_constexpr, select_

from tuner.kernels.grouped.hopper import ptx, tiling
from tuner.kernels.grouped.hopper.arguments import Arguments
from tuner.kernels.grouped.hopper.ring import Tile, shared
from tuner.kernels.grouped.hopper.tiling import ROW_STEP, Tiling


class Schedule(NamedTuple):
    """Counted in a cluster's tiles."""

    chunk_ends: Int32
    """Lane i holds the row tiles of the first i + 1 chunks."""
    row_tiles: Int32
    column_tiles: Int32
    first: Int32
    step: Int32


def _divide(a: Any, b: Any) -> Int32:
    """Unsigned division, which is much cheaper than Python's."""
    return Int32(Uint32(a) // Uint32(b))


def _ceil_divide(a: Any, b: Any) -> Int32:
    return _divide(a + b - 1, b)


def _running_sum(value: Int32) -> Int32:
    for distance in (1, 2, 4, 8, 16):
        earlier = cute.arch.shuffle_sync_up(value, distance, mask_and_clamp=0)
        value += Int32(select_(cute.arch.lane_idx() >= distance, earlier, 0))
    return value


def _first_lane_above(ends: Int32, index: Int32) -> Int32:
    return Int32(cute.arch.popc(cute.arch.vote_ballot_sync(ends <= index)))


@cute.jit
def _load_offset(a: Arguments, expert: Int32) -> Int32:
    """Expert -1 ends at row 0, and those past the last end with it."""
    end = Int32(0)
    if expert >= 0:
        end = a.offsets[min(expert, a.offsets.shape[0] - 1)]
    return end


@cute.jit
def _clamp(a: Arguments, offset: Int32) -> Int32:
    return max(min(offset, a.out.shape[0]), 0)


def first_unowned_row(a: Arguments) -> Int32:
    return _clamp(a, _load_offset(a, a.offsets.shape[0]))


def _load_chunk(a: Arguments, chunk: Int32) -> list[Int32]:
    """The offsets around this lane's expert."""
    expert = 32 * chunk + cute.arch.lane_idx()
    return [_load_offset(a, expert - 1), _load_offset(a, expert)]


@cute.jit
def _group(t: Constexpr[Tiling], a: Arguments, offsets: Any) -> tuple[Int32, Int32, Int32]:
    """The first row, the rows and the row tiles between two offsets."""
    start = _clamp(a, offsets[0])
    rows = max(_clamp(a, offsets[1]) - start, 0)
    return start, rows, _ceil_divide(rows, t.tile_m * t.cluster[0])


def load_groups(t: Tiling, a: Arguments, warp: Int32) -> list[list[Int32]]:
    """Every warp takes a few of the chunks, so that all loads are in flight at once."""
    return [_load_chunk(a, warp + first) for first in range(0, 32, t.threads // 32)]


@cute.jit
def count_tiles(t: Constexpr[Tiling], a: Arguments, warp: Int32, loaded: Any) -> None:
    for turn in range_constexpr(len(loaded)):
        chunk = warp + turn * (t.threads // 32)
        total = cute.arch.warp_redux_sync(_group(t, a, loaded[turn])[2], "add")
        if (cute.arch.lane_idx() == 0) & (chunk < 32):
            ptx.store("shared", shared(tiling.CHUNK_TILES + 4 * chunk), [total])


@cute.jit
def plan(t: Constexpr[Tiling], a: Arguments) -> Schedule:
    chunk_ends = _running_sum(ptx.load("shared", shared(tiling.CHUNK_TILES + 4 * cute.arch.lane_idx()), 1))
    row_tiles = cute.arch.shuffle_sync(chunk_ends, 31)
    column_tiles = _ceil_divide(a.out.shape[1], t.tile_n // 2 * t.cluster[1])
    tiles = row_tiles * column_tiles
    first = _divide(cute.arch.block_idx()[0], t.cluster_size)
    step = _divide(cute.arch.grid_dim()[0], t.cluster_size)
    if tiles > step:
        # Level the waves: a last one with few blocks could not keep the memory busy.
        step = _ceil_divide(tiles, _ceil_divide(tiles, step))
        first = Int32(select_(first < step, first, tiles))
    return Schedule(chunk_ends, row_tiles, column_tiles, first, step)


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
def locate(t: Constexpr[Tiling], a: Arguments, s: Schedule, index: Int32) -> tuple[Tile, Int32]:
    """This block's part of a tile, and the number of row tiles that read the same weights."""
    row = _divide(index, s.column_tiles)
    column = index - row * s.column_tiles
    chunk = _first_lane_above(s.chunk_ends, row)
    start, size, count = _group(t, a, _load_chunk(a, chunk))
    before = Int32(select_(chunk > 0, cute.arch.shuffle_sync(s.chunk_ends, chunk - 1), 0))
    ends = before + _running_sum(count)
    lane = _first_lane_above(ends, row)
    first, start, size, count = [cute.arch.shuffle_sync(v, lane) for v in (ends - count, start, size, count)]
    row -= first
    if count > 1:
        row, column = _walk(index - first * s.column_tiles, count, s.column_tiles, a.band)

    rank = cute.arch.block_idx()[0] & (t.cluster_size - 1)
    piece, pieces = row * t.cluster[0], count * t.cluster[0]
    if const_expr(t.cluster[0] > 1):
        piece += rank
    else:
        column = column * t.cluster[1] + rank
    skipped, rows = Int32(0), size
    if pieces > 1:
        # Cut the group into near-equal pieces: a short last one would load its weights for little work.
        steps = _ceil_divide(size, ROW_STEP)
        each = _divide(steps, pieces)
        longer = steps - each * pieces
        skipped = max(ROW_STEP * (piece * each + min(piece, longer)), 0)
        rows = ROW_STEP * (each + Int32(piece < longer))
    rows = max(min(rows, size - skipped, t.tile_m), 0)
    expert = min(32 * chunk + lane, a.offsets.shape[0] - 1)
    return Tile(expert, start + skipped, rows, column * (t.tile_n // 2)), count
