"""The loader of bf16 and fp16, in which the weight rows are the M of a WGMMA.

A thread's accumulators cover weight rows r and r + 8 of a box. For GLU with K contiguous, TMA lays each
box out as 8 gates, 8 ups, 8 gates and so on, so that in any layout a thread holds both of a column.
"""

from typing import Any

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from tuner.kernels.common.vectors import TYPES
from tuner.kernels.grouped.hopper import operands, ring
from tuner.kernels.grouped.hopper.arguments import Arguments, Tile
from tuner.kernels.grouped.hopper.parts import BOX
from tuner.kernels.grouped.hopper.traits import Traits


def box_rows(t: Traits) -> int:
    return BOX


def map_weights(t: Traits, w: cute.Tensor, depth: int = BOX) -> Any:
    """A box has `depth` elements of K."""
    n, k = w.shape[1] >> 1, w.shape[2]
    if not t.paired:
        inner = [(k, w.stride[2], depth), (w.shape[1], w.stride[1], BOX)][:: 1 if t.w_major == "k" else -1]
    elif t.w_major == "k":
        # The steps, in weight rows: to the next column, from gate to up, and to the next eight columns.
        steps = {"halves": (1, n, 8), "interleaved": (2, 1, 16), "blocks32": (1, 32, 8)}[t.layout]
        column, half, eight = (step * w.stride[1] for step in steps)
        eights = (n >> 2) - 4 if t.layout == "blocks32" else n >> 3
        inner = [(k, 1, depth), (8, column, 8), (2, half, 2), (eights, eight, 4)]
    else:
        along_k = (k, w.stride[2], depth)
        inner = {
            "halves": [(n, 1, BOX), along_k, (2, n, 1)],
            "interleaved": [(2 * n, 1, BOX), along_k],
            "blocks32": [(32, 1, 32), along_k, (n >> 5, 64, 2), (2, 32, 1)],
        }[t.layout]
    return operands.encode_map(w, [*inner, (w.shape[0], w.stride[0], 1)])


def box_coordinates(t: Traits, a: Arguments, tile: Tile, box: Any, k: Int32) -> list[Any]:
    width = BOX // 2 if t.paired and not t.split_gates else BOX
    column = tile.first_column + width * (box >> 1 if t.split_gates else box)
    # TMA is slow to fill a box with zeros, so a box past the last column reads the last box again.
    column = cutlass.min(column, (a.columns - 1) & -width)
    if not t.paired:
        return [*((k, column) if t.w_major == "k" else (column, k)), 0 if t.segmented else tile.expert]
    if t.w_major == "k":
        return [k, 0, 0, column >> (2 if t.layout == "blocks32" else 3), tile.expert]
    return {
        "halves": [column, k, box & 1, tile.expert],
        "interleaved": [2 * column, k, tile.expert],
        "blocks32": [0, k, column >> 5, box & 1, tile.expert],
    }[t.layout]


def used_sums(t: Traits, accumulators: cute.Tensor, rows: int) -> cute.Tensor:
    used = cute.make_layout(((2, 2, rows // 8), t.tile.boxes, 1), stride=((1, 2, 4), t.tile.m // 2, 0))
    return cute.make_tensor(accumulators.iterator, used)


def begin(t: Traits, a: Arguments, tile: Tile, sums: Any, part: Any, rows: int, stage: Int32) -> Any:
    """What `multiply` needs for a tile of `rows`, and what it carries along: the previous stage."""
    majors = [OperandMajorMode.K if k else OperandMajorMode.MN for k in (t.w_major == "k", t.kind != "wgrad")]
    source = warpgroup.OperandSource.SMEM
    instruction = warpgroup.MmaF16BF16Op(TYPES[t.format.dtype], Float32, (BOX, rows, 16), source, *majors)
    weights = operands.shared_weights(t, part, 32 if t.split_gates and t.layout == "blocks32" else BOX)
    pair = operands.fragments(instruction, weights, operands.shared_rows(t, rows))
    return (instruction, used_sums(t, sums, rows), pair), stage


def multiply(t: Traits, a: Arguments, product: Any, state: ring.State, k: Int32, previous: Int32) -> Int32:
    instruction, sums, pair = product
    operands.multiply(t, instruction, sums, pair, state.stage, k > 0)
    if t.tile.parts > 1:  # The other warpgroups keep the tensor cores busy, so free the stage at once.
        warpgroup.wait_group(0)
        ring.release(t, state.stage)
    else:
        warpgroup.wait_group(1)
        ring.release(t, previous, k > 0)
    return state.stage


def end(t: Traits, previous: Int32) -> None:
    if t.tile.parts == 1:
        warpgroup.wait_group(0)
        ring.release(t, previous)
