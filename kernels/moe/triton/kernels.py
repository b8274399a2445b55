"""The sort and the combine as Triton kernels.

A slot is one of a token's `top_k` choices, and a row is that slot's place once they are sorted by expert.
"""

import triton
import triton.language as tl

from tuner.kernels.common.triton.memory import load_untyped

COMBINED_COLUMNS = tl.constexpr(1024)


@triton.jit
def _bins(index, slot, slots, experts):
    """A slot's expert; `experts` for an id that names none, and one more past the last slot."""
    ids = tl.load(index + slot, slot < slots, 0)
    return tl.where(slot < slots, tl.where((ids >= 0) & (ids < experts), ids, experts), experts + 1)


@triton.jit
def sort(index, offsets, tokens, rows, slots, top_k, experts, CHUNK: tl.constexpr):
    """A block counts the slots of all earlier experts, and then numbers those of its own, in order."""
    expert = tl.program_id(0)
    earlier = tl.zeros((CHUNK,), tl.int32)
    for first in range(0, slots, CHUNK):
        earlier += (_bins(index, first + tl.arange(0, CHUNK), slots, experts) < expert).to(tl.int32)
    end = tl.sum(earlier)
    for first in range(0, slots, CHUNK):
        slot = first + tl.arange(0, CHUNK)
        own = _bins(index, slot, slots, experts) == expert
        row = end + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(rows + slot, row, own)
        tl.store(tokens + row, slot // top_k, own)
        end += tl.sum(own.to(tl.int32))
    tl.store(offsets + expert, end, expert < experts)


@triton.jit
def combine(y, rows, offsets, weights, out, experts, width, TOP_K: tl.constexpr):
    """A block sums some columns of one token's rows, but for those past the last offset."""
    column_tiles = tl.cdiv(width, COMBINED_COLUMNS)
    token = (tl.program_id(0) // column_tiles).to(tl.int64)
    columns = tl.program_id(0) % column_tiles * COMBINED_COLUMNS + tl.arange(0, COMBINED_COLUMNS)
    end, total = tl.load(offsets + experts - 1), tl.zeros((COMBINED_COLUMNS,), tl.float32)
    for choice in tl.range(0, TOP_K, loop_unroll_factor=min(TOP_K, 8)):
        row = tl.load(rows + token * TOP_K + choice)
        values = tl.load(y + row.to(tl.int64) * width + columns, (columns < width) & (row < end), 0.0)
        weight = 1.0
        if weights is not None:
            weight = load_untyped(weights, token, choice, row < end, y.dtype.element_ty == tl.float16)
        total += weight * values.to(tl.float32)
    tl.store(out + token * width + columns, total.to(out.dtype.element_ty), columns < width)
