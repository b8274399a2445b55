"""The scales of FP8 operands, on their way through the ring. Their rows are too short for TMA."""

from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute

from tuner.kernels.grouped.hopper import operands, ptx, tiling
from tuner.kernels.grouped.hopper.activation import preact_column
from tuner.kernels.grouped.hopper.arguments import Arguments
from tuner.kernels.grouped.hopper.ring import Tile, shared
from tuner.kernels.grouped.hopper.tiling import Tiling


def _place(t: Tiling, stage: Int32, index: Int32) -> Int32:
    return shared(tiling.ROW_SCALES + stage * t.scale_bytes + 4 * index)


def origins(t: Tiling, a: Arguments, tile: Tile) -> tuple[Int64, Int64]:
    """The first scales that this producer thread copies: of its row, and of some warpgroup's gates or ups."""
    thread, x_scale, w_scale = cute.arch.thread_idx()[0], a.scaled.x_scale, a.scaled.w_scale
    row = operands.source_row(t, a, tile.first_row + thread)
    column = cutlass.min(tile.first_column + 32 * t.strips * (thread >> 1), a.columns - 1)
    block = (preact_column(t, a, column, thread & 1) if t.kind == "glu" else column) >> 7
    return (
        Int64(x_scale.iterator.toint()) + 4 * Int64(row) * x_scale.stride[0],
        Int64(w_scale.iterator.toint())
        + 4 * (Int64(tile.expert) * w_scale.stride[0] + Int64(block) * w_scale.stride[1]),
    )


def copy(t: Tiling, a: Arguments, starts: Any, rows: Int32, stage: Int32, k: Int32) -> None:
    thread = cute.arch.thread_idx()[0]
    row_source = ptx.row_address(starts[0], k >> 5, a.scaled.x_scale.stride[1])
    ptx.copy_word_async(_place(t, stage, thread), row_source, rows - thread)
    weight_source = ptx.row_address(starts[1], k >> 5, a.scaled.w_scale.stride[2])
    ptx.copy_word_async(_place(t, stage, t.tile_m + thread), weight_source, 2 * t.warpgroups - thread)


def of_weights(t: Tiling, stage: Int32, member: Int32) -> list[Float32]:
    """One scale, or the gates' and the ups' where they differ."""
    place = _place(t, stage, t.tile_m + 2 * member)
    if t.kind == "glu" and t.layout == "halves":
        return list(ptx.load("shared", place, 2, Float32))
    return [ptx.load("shared", place, 1, Float32)]


def of_row(t: Tiling, stage: Int32, row: Int32) -> Float32:
    return ptx.load("shared", _place(t, stage, row), 1, Float32)
