"""The widths that share a bucket and a binary.

A norm has the width of its weights, so each has its own bucket. A softmax may run over a length that grows at
every step, so its widths form ranges, and its kernel reads the width at run time.
"""

from bisect import bisect_left

from tuner.kernels.rows.variants import ITEMSIZE, Variant
from tuner.spec.problem import Problem

_EDGES: tuple[int, ...] = (0, 64, 128, 256, 512, 1024, 1536, 2048, 2560, 3072, 4096, 5120, 6144)
_EDGES += (8192, 12288, 16384, 24576, 32768)
"""A row costs the arithmetic of its range's upper edge, and each further edge costs two binaries."""
_PEELED_COLUMNS = 31
"""The vectors of an unaligned row may start this many columns before it."""


def width_range(variant: Variant, problem: Problem) -> tuple[int, int]:
    """The narrowest and the widest. Powers of two are common and need no masks, so each stands alone."""
    cols, is_aligned = problem["cols"], problem["alignment"] == "aligned"
    if variant.weights or (is_aligned and cols.bit_count() == 1 and cols >= 8):
        return cols, cols
    if not is_aligned:
        below, top = _edges(cols + _PEELED_COLUMNS)
        return max(1, below + 1 - _PEELED_COLUMNS), top - _PEELED_COLUMNS
    (below, top), vector = _edges(cols), 16 // ITEMSIZE[problem["dtype"]]
    return below + vector, top - vector if top.bit_count() == 1 else top


def _edges(span: int) -> tuple[int, int]:
    """The edges on either side of a span. Past the table, as for vocabularies, each doubling has eight."""
    if span <= _EDGES[-1]:
        index = bisect_left(_EDGES, span)
        return _EDGES[index - 1], _EDGES[index]
    step = 1 << (span - 1).bit_length() - 4
    below = (span - 1) // step * step
    return below, below + step
