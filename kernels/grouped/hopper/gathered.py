"""Copies a gathered operand into the ring. Eight threads share a row, so a pass of the producer covers 16.

While WGMMAs run, a producer warp issues an instruction only about every fifth cycle, and a few dozen more of
them in each stage slow the whole product. So each thread holds the addresses of its rows, ready to use.

In a weight gradient the gathered rows run along K, so each stage has 64 new ones, in boxes of 64 columns.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, cute, range_constexpr

from tuner.kernels.grouped.hopper import operands, ptx
from tuner.kernels.grouped.hopper.arguments import Arguments, Gathered, Tile
from tuner.kernels.grouped.hopper.parts import BOX
from tuner.kernels.grouped.hopper.traits import Traits

_PASSES = BOX // 16
"""Over a stage of a weight gradient."""


class Held(NamedTuple):
    """A thread's registers, which change in place from stage to stage."""

    sources: cute.Tensor  # the address of its 16 bytes in each pass
    indices: Any  # in a weight gradient, its share of the entries of `gather` for eight stages


def describe(t: Traits, x: cute.Tensor, w: cute.Tensor) -> Gathered:
    """From the two views of `strides.as_product`."""
    picked, other = (x, w[0, None, None]) if t.gathered == "dy" else (w[0, None, None], x)
    sizes = map(Int32, (*picked.shape, other.shape[1]))
    return Gathered(Int64(picked.iterator.toint()), 2 * Int64(picked.stride[1]), *sizes)


def _place() -> tuple[Int32, Int32]:
    """This thread's row in a pass, and its 16-byte vector of that row."""
    thread = cute.arch.thread_idx()[0]
    return thread >> 3, thread & 7


def _target(t: Traits, stage: Int32, k_block: int, line: int) -> Int32:
    """The same swizzle as TMA's: a row's vectors are permuted by its number."""
    row, vector = _place()
    return operands.address(t, stage, k_block) + (line + row) * 128 + (vector ^ (row & 7)) * 16


def begin(t: Traits, a: Arguments, tile: Tile) -> Held:
    if t.gathered:
        return Held(cute.make_rmem_tensor(_PASSES, Int64), cute.make_rmem_tensor(_PASSES, Int32))
    row, vector = _place()
    rows = [operands.source_row(t, a, tile.first_row + row + first) for first in range(0, t.tile.m, 16)]
    start = Int64(a.x.iterator.toint()) + Int64(16 * vector)
    sources = cute.make_rmem_tensor(len(rows), Int64)
    for i, source_row in enumerate(rows):
        sources[i] = ptx.row_address(start, source_row, 128 // t.format.k_block * a.x.stride[0])
    return Held(sources, None)


@cute.jit
def find_rows(t: Constexpr[Traits], a: Arguments, tile: Tile, first_k: Int32, k: Int32, held: Held) -> None:
    """Those of a weight gradient's stage at `k`. This runs before the wait for room in the ring."""
    sources, indices = held
    row, vector = _place()
    turn = (k >> 6) & 7
    # Each of a row's eight threads loads the index for another stage, so few stages wait for a load.
    if turn == 0:
        for i in range_constexpr(_PASSES):
            entry = min(first_k + k + BOX * vector + 16 * i + row, a.gathered.depth - 1)
            indices[i] = operands.read_index(t, a, entry, a.gathered.rows)
    start = a.gathered.address + Int64(2 * _first_column(t, tile))
    for i in range_constexpr(_PASSES):
        index = cute.arch.shuffle_sync(indices[i], 8 * row + turn)
        sources[i] = ptx.row_address(start, cutlass.Uint32(index), a.gathered.row_bytes)


def _first_column(t: Traits, tile: Tile) -> Int32:
    return (tile.first_column if t.gathered == "x" else tile.first_row) + 8 * _place()[1]


def copy(t: Traits, a: Arguments, tile: Tile, stage: Int32, k: Int32, held: Held) -> None:
    if t.gather:
        _copy_rows(t, a, tile, stage, k, held.sources)
    elif t.gathered == "x":
        _copy_boxes(t, tile, stage, held.sources, a.gathered.columns, 0, t.tile.n)
    else:
        _copy_boxes(t, tile, stage, held.sources, tile.first_row + tile.rows, t.smem.x_line, t.tile.m)


@cute.jit
def _copy_rows(t: Constexpr[Traits], a: Arguments, tile: Tile, stage: Int32, k: Int32, sources: Any) -> None:
    row, vector = _place()
    rows_left = tile.rows - row
    for k_block in range_constexpr(t.k_blocks):
        target = _target(t, stage, k_block, t.smem.x_line)
        # A copy whose size varies takes several more instructions, so the zeros past K have their own loop.
        if k + t.format.k_block // 8 * (8 * k_block + vector) < a.x.shape[1]:
            for first in range_constexpr(0, t.tile.m, 16):
                if first < rows_left:
                    ptx.copy_async(target + first * 128, sources[first // 16] + 128 * k_block, Int32(16))
        else:
            for first in cutlass.range(0, rows_left, 16, unroll=1):
                ptx.copy_async(target + first * 128, Int64(a.x.iterator.toint()), Int32(0))
    for i in range_constexpr(t.tile.m // 16):
        sources[i] = ptx.advanced(sources[i], 128 * t.k_blocks)


@cute.jit
def _copy_boxes(
    t: Constexpr[Traits],
    tile: Tile,
    stage: Int32,
    sources: Any,
    end: Int32,
    line: Constexpr[int],
    width: Constexpr[int],
) -> None:
    """Columns past the `end` are never stored. Rows past the group are copied, and then cleared."""
    target, columns_left = _target(t, stage, 0, line), end - _first_column(t, tile)
    for i in range_constexpr(_PASSES):
        for first in range_constexpr(0, width, BOX):
            if first < columns_left:
                ptx.copy_async(target + (first + 16 * i) * 128, sources[i] + 2 * first, Int32(16))
