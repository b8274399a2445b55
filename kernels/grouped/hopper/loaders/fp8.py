"""The loader of FP8 with a scale for each 128 of K. The rows of scales are too short for TMA.

The weight rows are the N of a WGMMA, and a thread holds two of every eight. TMA permutes each box, so that
a thread's rows are consecutive ones, and the results can be stored as they lie.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Float8E4M3FN, Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from tuner.kernels.grouped.hopper import direct, operands, ptx, ring
from tuner.kernels.grouped.hopper.activation import preact_column
from tuner.kernels.grouped.hopper.arguments import Arguments, Tile
from tuner.kernels.grouped.hopper.parts import BOX
from tuner.kernels.grouped.hopper.smem import ROW_SCALES
from tuner.kernels.grouped.hopper.traits import Traits


def box_rows(t: Traits) -> int:
    """Weight rows in one TMA load. A thread's quarter of them has 8 columns' gates, ups, or both."""
    return BOX if t.paired and t.layout == "interleaved" else 32


def map_weights(t: Traits, w: cute.Tensor) -> Any:
    (groups, rows, k), run, row = w.shape, box_rows(t) // 4, w.stride[1]
    permuted = [(2, row, 2), (rows // run, run * row, 4), (run // 2, 2 * row, run // 2)]
    return operands.encode_map(w, [(k, 1, t.format.k_block), *permuted, (groups, w.stride[0], 1)])


def box_coordinates(t: Traits, a: Arguments, tile: Tile, box: Any, k: Int32) -> list[Any]:
    alternating = t.paired and box_rows(t) == 32
    column = cutlass.min(tile.first_column + 32 * (box >> 1 if alternating else box), (a.columns - 1) & -32)
    row = preact_column(t, a, column, box & 1 if alternating else 0) if t.paired else column
    return [k, 0, row >> (3 if box_rows(t) == 32 else 4), 0, tile.expert]


def scale_address(t: Traits, stage: Int32, index: Int32, k_block: Any = 0) -> Int32:
    return ring.shared(ROW_SCALES + (stage * t.k_blocks + k_block) * t.smem.scale_bytes + 4 * index)


def _own_scale(t: Traits) -> tuple[Int32, Int32]:
    """Which of a k-block's scales a producer thread copies, and of which k-block of the stage."""
    thread = cute.arch.thread_idx()[0]
    return thread >> (t.k_blocks.bit_length() - 1), thread & (t.k_blocks - 1)


def scale_sources(t: Traits, a: Arguments, tile: Tile) -> cute.Tensor:
    """The next scales that this producer thread copies: of its row, and of some warpgroup's gates or ups."""
    (own, k_block), x_scale, w_scale = _own_scale(t), a.scaled.x_scale, a.scaled.w_scale
    row = operands.source_row(t, a, tile.first_row + own)
    column = cutlass.min(tile.first_column + t.part_columns * (own >> 1), a.columns - 1)
    block = (preact_column(t, a, column, own & 1) if t.paired else column) >> 7
    sources = cute.make_rmem_tensor(2, Int64)
    for i, (scales, at) in enumerate([(x_scale, (row, k_block)), (w_scale, (tile.expert, block, k_block))]):
        index = sum(Int64(place) * stride for place, stride in zip(at, scales.stride, strict=True))
        sources[i] = Int64(scales.iterator.toint()) + 4 * index
    return sources


def copy_scales(t: Traits, a: Arguments, sources: Any, rows: Int32, stage: Int32, k: Int32) -> None:
    """It moves the `sources` on by a stage. The k-blocks that lie past the end of K get zeros."""
    own, k_block = _own_scale(t)
    size = 4 * Int32(k + k_block * t.format.k_block < a.x.shape[1]) if t.k_blocks > 1 else 4
    kinds = [(a.scaled.x_scale, 0, rows), (a.scaled.w_scale, t.tile.m, 2 * t.tile.warpgroups)]
    for i, (scales, first, count) in enumerate(kinds):
        ptx.copy_word_async(scale_address(t, stage, first + own, k_block), sources[i], size, count - own)
        sources[i] += 4 * t.k_blocks * scales.stride[-1]


def instruction(width: int) -> Any:
    places = (warpgroup.OperandSource.SMEM, OperandMajorMode.K, OperandMajorMode.K)
    return warpgroup.MmaF8Op(Float8E4M3FN, Float8E4M3FN, Float32, (BOX, width, 32), *places)


def _factors(t: Traits, part: Any, stage: Int32, boxes: int) -> list[list[list[Float32]]]:
    """By box: the products of the weights' scale, or the gates' and the ups', with those of its two rows."""
    differ = t.paired and t.layout == "halves"
    weights = ptx.load("shared", scale_address(t, stage, t.tile.m + 2 * part), 1 + differ, Float32)
    places = (scale_address(t, stage, direct.own_row(t, i)) for i in range(2 * boxes))
    rows = [ptx.load("shared", place, 1, Float32) for place in places]
    weights, pairs = weights if differ else [weights], zip(rows[::2], rows[1::2], strict=True)
    return [[[row * weight for row in pair] for weight in weights] for pair in pairs]


class _Pending(NamedTuple):
    """A product of 64 rows that the tensor cores are working on."""

    stage: Int32
    sums: cute.Tensor
    factors: list[list[Float32]]
    totals: cute.Tensor


def _add(pending: _Pending) -> None:
    _, sums, factors, totals = pending
    for i in range(64):  # Runs of 16 come from one box of the weights.
        totals[i] += factors[i // 16 % len(factors)][i // 2 % 2] * sums[i]


def begin(t: Traits, a: Arguments, tile: Tile, sums: Any, part: Any, rows: int, stage: Int32) -> Any:
    """What `multiply` needs for a tile of `rows`, and what it carries along: at first, a product of zeros."""
    wgmma, weights, firsts = instruction(128), operands.shared_weights(t, part), range(0, rows, BOX)
    pairs = [operands.fragments(wgmma, operands.shared_rows(t, BOX, row), weights) for row in firsts]
    totals = [cute.make_tensor(sums.iterator + first, 64) for first in firsts]
    zeros = cute.make_rmem_tensor(((2, 2, 16), 1, 1), Float32)
    zeros.fill(0.0)
    sums.fill(0.0)
    factors = [[Float32(0)] * 2 for _ in range(1 + (t.paired and t.layout == "halves"))]
    return (wgmma, totals, pairs, part), _Pending(stage, zeros, factors, totals[-1])


def multiply(t: Traits, a: Arguments, product: Any, state: ring.State, k: Int32, pending: _Pending) -> Any:
    """Add each product with its scales and start the next, while another warpgroup multiplies.

    The stage's last product is left running, so that it hides the rest of the loop.
    """
    wgmma, totals, pairs, part = product
    for box, factors in enumerate(_factors(t, part, state.stage, len(pairs))):
        warpgroup.wait_group(0)
        if box == 0:
            ring.release(t, pending.stage, k > 0)
        _add(pending)
        operands.multiply(t, wgmma, pending.sums, pairs[box], state.stage, False)
        pending = _Pending(state.stage, pending.sums, factors, totals[box])
    return pending


def end(t: Traits, pending: _Pending) -> None:
    warpgroup.wait_group(0)
    ring.release(t, pending.stage)
    _add(pending)
