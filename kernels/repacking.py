"""Another order of the bits of 4-bit weights, from which Hopper makes 16-bit pairs in fewer instructions.

A run of 32 weights of a row fills four words. A checkpoint's byte 4j + c holds the pair that a WGMMA wants
as the j-th from the c-th of four threads. Repacked, word c holds that thread's four pairs, with the bits of
each where a mask finds them, after at most a rotation or one multiplication.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from tuner.kernels.formats import REPACKED
from tuner.spec.dtypes import torch_dtype

_BYTES_AT_A_TIME = 2**24
"""This bounds the memory that the work takes beside its result."""


def _place(element: str, pair: int, bit: int) -> int:
    """Where a bit of a pair's byte lies in the repacked word."""
    half, bit = divmod(bit, 4)
    if element == "int4":
        return 16 * half + 4 * pair + bit
    if pair == 3:  # It gets the bits that are left over.
        return 16 * half + (3, 4, 0, 1)[bit]
    return (16 * half + (6, 7, 8, 15)[bit] + 3 * pair) % 32  # As in bf16, and then rotated.


@cache
def _moves(element: str, undo: bool) -> dict[int, int]:
    """For each distance by which some bits go up, the signed word that has those bits where they arrive."""
    masks: dict[int, int] = defaultdict(int)
    for bit in range(32):
        place = _place(element, pair=bit // 8, bit=bit % 8)
        source, target = (place, bit) if undo else (bit, place)
        masks[target - source] += 1 << target if target < 31 else -(1 << 31)
    return masks


def _moved(items: Tensor, element: str, undo: bool) -> Tensor:
    words = items.view(torch.int32)
    made = torch.zeros_like(words)
    for distance, mask in _moves(element, undo).items():
        made |= (words << distance if distance > 0 else words >> -distance) & mask
    return made.view(torch.uint8)


def _transposed(items: Tensor) -> Tensor:
    """Within each run, byte 4j + c and byte 4c + j change places."""
    return items.view(-1, 4, 4).mT.flatten()


def _converted(values: Tensor, convert: Callable[[Tensor], Tensor], dtype: torch.dtype) -> Tensor:
    """A new tensor with as many bytes. `convert` gets those of a few rows at a time."""
    source = values.flatten(0, -2)
    width = source.shape[1] * source.itemsize
    made = source.new_empty((*values.shape[:-1], width // dtype.itemsize), dtype=dtype)
    if made.numel():
        rows = max(_BYTES_AT_A_TIME // width, 1)
        targets = made.view(torch.uint8).view(-1, width).split(rows)
        for part, target in zip(source.split(rows), targets, strict=True):
            items = part.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
            target.copy_(convert(items).view_as(target))
    return made


def repacked(values: Tensor, element: str) -> Tensor:
    """From a checkpoint's bytes, of values in `e2m1` or `int4`."""
    dtype = torch_dtype(REPACKED)
    return _converted(values, lambda items: _moved(_transposed(items), element, undo=False), dtype)


def restored(values: Tensor, element: str) -> Tensor:
    """The inverse of `repacked`."""
    return _converted(values, lambda items: _transposed(_moved(items, element, undo=True)), torch.uint8)
