"""Vector access to rows at any alignment.

The host passes addresses as integers, with one empty tensor that names the device and stream.
"""

from collections.abc import Sequence
from copy import copy
from itertools import pairwise
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, Uint32, Uint64, cute
from cutlass.cute import TensorSSA

from tuner.kernels.common.vectors import Words, choose, items, memory, pack, store, vector, when

DIVISOR_NUMBERS = 3
"""A divisor takes this many numbers of a kernel's geometry."""


def divide(index: Any, divisor: Sequence[Int64]) -> tuple[Any, Any]:
    """Quotient and remainder of an Int64 or a Uint32, by `geometry.divisor` for that many bits.

    Unlike a 64-bit division, it has no branch to hold back the loads that follow.
    """
    kind = type(index)
    unsigned = Uint64 if kind is Int64 else Uint32
    size, multiplier, shift = divisor
    quotient = kind(
        unsigned(cute.arch.mul_hi(unsigned(index + index), unsigned(multiplier))) >> unsigned(shift)
    )
    return quotient, index - quotient * kind(size)


def fake_arguments(*arguments: Any) -> tuple[Any, ...]:
    """A kernel's arguments between the tensor that names its device, and the stream."""
    anchor = cute.runtime.make_fake_tensor(cutlass.Uint8, (cute.sym_int(),), (cute.sym_int(),))
    return anchor, *arguments, cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)


def fake_numbers(count: int) -> tuple[Any, ...]:
    return tuple(Int64(0) for _ in range(count))


def store_inside(
    address: Int64,
    words: Words,
    size: int,
    vec: int,
    col: Any,
    cols: Any,
    *,
    live: Any = True,
    narrow: bool = True,
    branch: bool = True,
) -> None:
    """Store those of `vec` values of `size` bytes, from column `col` on, that lie in columns 0 to `cols`.

    A row is `narrow` if it may be shorter than a vector, so that both its ends may fall in one. Without
    `branch`, the stores at the ends of a wider row are predicated, and not jumped over.
    """
    whole = (col >= 0) & (col + vec <= cols)
    partly = ~whole & (col + vec > 0) & (col < cols) & live

    def one_by_one() -> None:
        for index in range(vec):
            word, byte = divmod(index * size, 4)
            inside = (col + index >= 0) & (col + index < cols)
            store(address + index * size, [words[word] >> 8 * byte], size, inside)

    def by_halves() -> None:
        """A row's first or last values, in at most one store of each power of two."""
        first = col < 0
        count = Int32(choose(first, col + vec, cols - col))
        for run in (2, 1) if vec == 4 else (4, 2, 1):
            done = count & vec - 2 * run
            at, part = choose(first, vec - run - done, done) * size, words
            while len(part) > 1 and 4 * len(part) > run * size:
                half = len(part) // 2
                part = [
                    choose((at & 4 * half) != 0, b, a) for a, b in zip(part[:half], part[half:], strict=True)
                ]
            if run * size < 4:
                part = [part[0] >> 8 * (at & 3)]
            store(address + at, part, run * size, partly & ((count & run) != 0))

    store(address, words, vec * size, whole & live)
    if narrow:
        when(partly, one_by_one)
    elif branch:
        when(partly, by_halves)
    else:
        by_halves()


class Reader:
    """One thread's vectors of one row of `cols` values, the first at column `col`.

    Memory is read in aligned pieces of up to 16 bytes. `alignment` is `aligned` if the row starts on a piece,
    and `peeled` if only the vectors do. If it is `skewed`, a vector takes one piece more, and its bytes are
    moved into place in registers.
    """

    def __init__(self, row: Int64, dtype: Any, cols: Any, col: Any, vec: int, alignment: str) -> None:
        self.row, self.dtype, self.size, self.shifted = row, dtype, dtype.width // 8, alignment == "skewed"
        self.piece = min(16, vec * self.size)
        self.pieces = vec * self.size // self.piece + self.shifted
        lead = 0 if alignment == "aligned" else Int32(row & (self.piece - 1))
        self.shift = Int32((lead + col * self.size) & (self.piece - 1)) if self.shifted else 0
        # Bytes from the row's start to this thread's first piece, and to the row's first and last.
        self.first = col * self.size - self.shift
        self.low, self.high = -lead, ((lead + cols * self.size - 1) & -self.piece) - lead

    def beside(self, row: Int64) -> "Reader":
        """The same columns of another row, which is aligned alike."""
        other = copy(self)
        other.row = row
        return other

    def fetch(self, step: Any, edge: bool) -> Words:
        """Start the loads of the vector `step` columns on. At an `edge`, what is outside the row is junk."""
        words: Words = []
        for piece in range(self.pieces):
            offset = step * self.size + piece * self.piece
            if edge:
                address = self.row + cutlass.min(cutlass.max(self.first + offset, self.low), self.high)
            else:
                address = self.row + self.first + offset
            words += items(memory(address, Int32, self.piece // 4).load())
        return words

    def align(self, words: Words) -> Words:
        """The vector itself, from what was fetched for it."""
        if self.shifted:
            for step in (1,) if self.piece < 16 else (2, 1):
                far = (self.shift & 4 * step) != 0
                words = [choose(far, b, a) for a, b in zip(words, words[step:], strict=False)]
            if self.size == 2:
                selector = choose((self.shift & 2) != 0, Int32(0x5432), 0x3210)
                words = [Int32(cute.arch.prmt(a, b, selector)) for a, b in pairwise(words)]
            else:
                words = words[:-1]
        return words

    def widen(self, words: Words, zero: Any = 0) -> TensorSSA:
        """As float32. The compiler cannot merge two calls that pass different run-time zeros."""
        if self.dtype is not cutlass.BFloat16:
            return vector([word ^ zero for word in words]).bitcast(self.dtype).to(Float32)
        # A product, not a shift: the two halves then run on different pipes.
        up, high = 0x10000 + zero, -0x10000 + zero
        return vector([half for word in words for half in (word * up, word & high)]).bitcast(Float32)

    def mask(self, inside: Sequence[Any]) -> Words:
        """Words with every bit set in the values that are `inside`."""
        if self.size == 4:
            return [choose(flag, Int32(-1), 0) for flag in inside]
        pairs = zip(inside[::2], inside[1::2], strict=True)
        return [choose(low, Int32(0xFFFF), 0) | choose(high, Int32(-0x10000), 0) for low, high in pairs]

    def filled(self, value: float) -> Int32:
        """A word in which every value is this one."""
        return pack(cute.full(4 // self.size, value, Float32), self.dtype)[0]

    def values(self, words: Words) -> TensorSSA:
        """The vector in float32, from what was fetched for it."""
        return self.widen(self.align(words))
