"""What the row kernels share in CuTe DSL: vector access to global memory at any alignment, and control flow.

These are plain Python functions that emit code while a kernel is traced, so an `if` or `for` here is static.
Addresses are 64-bit integers: the host passes them, with one empty tensor that names the device and stream.
"""

from collections.abc import Sequence
from copy import copy
from itertools import pairwise
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, Uint32, Uint64, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects.vector import from_elements
from cutlass.cute import TensorSSA

Words = list[Int32]
"""Values as they lie in memory, in 32-bit registers."""
TYPES = {
    "bf16": cutlass.BFloat16,
    "fp16": cutlass.Float16,
    "fp32": Float32,
    "e4m3": cutlass.Float8E4M3FN,
    "e5m2": cutlass.Float8E5M2,
}
_FP8 = {"e4m3": (3, 7, 448.0), "e5m2": (2, 15, 57344.0)}  # mantissa bits, exponent bias, largest value


@cute.jit
def when(condition: cutlass.Boolean, action: cutlass.Constexpr) -> None:
    if condition:
        action()


@cute.jit
def loop(count: Any, step: cutlass.Constexpr, state: Any) -> Any:
    for index in cutlass.range(count):
        state = step(index, state)
    return state


def choose(condition: Any, yes: Any, no: Any) -> Any:
    return type(yes)(cutlass.select_(condition, yes, type(yes)(no)))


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


def vector(numbers: Sequence[Any]) -> TensorSSA:
    dtype = type(numbers[0])
    kind = ir.VectorType.get([len(numbers)], dtype.mlir_type)
    return TensorSSA(from_elements(kind, [number.ir_value() for number in numbers]), (len(numbers),), dtype)


def items(values: TensorSSA) -> list[Any]:
    return [values[index] for index in range(cute.size(values.shape))]


def fake_arguments(*arguments: Any) -> tuple[Any, ...]:
    """A kernel's arguments between the tensor that names its device, and the stream."""
    anchor = cute.runtime.make_fake_tensor(cutlass.Uint8, (cute.sym_int(),), (cute.sym_int(),))
    return anchor, *arguments, cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)


def fake_numbers(count: int) -> tuple[Any, ...]:
    return tuple(Int64(0) for _ in range(count))


def _memory(address: Int64, dtype: Any, count: int) -> cute.Tensor:
    align = min(16, count * dtype.width // 8)
    return cute.make_tensor(cute.make_ptr(dtype, address, cute.AddressSpace.gmem, assumed_align=align), count)


def load(address: Int64, dtype: Any, count: int) -> TensorSSA:
    """`count` values as float32, from an address aligned to their size or to 16 bytes."""
    return _memory(address, dtype, count).load().to(Float32)


def pack(values: TensorSSA, dtype: Any) -> Words:
    """Float32 values rounded to `dtype`. A lone 16-bit value takes the low half of its word."""
    if dtype.width * cute.size(values.shape) == 16:
        return [Int32(values[0].to(dtype).bitcast(cutlass.Int16))]
    return items(values.to(dtype).bitcast(Int32))


def store(address: Int64, words: Words, size: int, wanted: Any) -> None:
    """Store `size` bytes if `wanted`. Given a branch instead, the compiler sinks the loads into it."""
    data = ", ".join(f"{{$r{index + 2}}}" for index in range(len(words)))
    form, data = (f"v{len(words)}.b32", f"{{{data}}}") if size > 4 else (f"b{8 * size}", data)
    # The `predicate` option of inline_ptx writes invalid PTX when the condition folds to a constant.
    cute.arch.inline_ptx(
        f"{{ .reg .pred p; setp.ne.b32 p, {{$r0}}, 0; @p st.global.{form} [{{$r1}}], {data}; }}",
        read_only_args=[choose(wanted, Int32(1), 0), address, *words],
    )


def store_inside(
    address: Int64,
    words: Words,
    size: int,
    vec: int,
    col: Any,
    cols: Any,
    live: Any = True,
    branch: bool = True,
) -> None:
    """Store those of `vec` values of `size` bytes, from column `col` on, that lie in columns 0 to `cols`."""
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
        for run in (4, 2, 1)[vec == 4 :]:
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
    # In a row that may be narrower than a vector, both ends may fall in one.
    if not isinstance(cols, int) or cols < vec:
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
            words += items(_memory(address, Int32, self.piece // 4).load())
        return words

    def align(self, words: Words) -> Words:
        """The vector itself, from what was fetched for it."""
        if self.shifted:
            for step in (2, 1)[self.piece < 16 :]:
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
        return self.widen(self.align(words))


def to_fp8(values: TensorSSA, name: str, native: bool) -> Words:
    """The nearest FP8 values, saturating. GPUs before sm_89 have no `native` conversion."""
    count = cute.size(values.shape)
    if native:
        code = f"cvt.rn.satfinite.{name}x2.f32 {{$w0}}, {{$r1}}, {{$r0}};"
        pairs = [
            cute.arch.inline_ptx(
                code, write_only_types=[cutlass.Int16], read_only_args=[values[index], values[index + 1]]
            )
            for index in range(0, count, 2)
        ]
        return items(vector(pairs).bitcast(Int32))
    mantissa, bias, largest = _FP8[name]
    dropped = 23 - mantissa
    # Scaled so, a float32's exponent field is the FP8 one, subnormals included; then round to even.
    size = cute.math.absf(values)
    bits = (cute.where(size > largest, Float32(largest), size) * 2.0 ** (bias - 127)).bitcast(Uint32)
    codes = [
        choose(
            size[index] <= float("inf"),
            (bits[index] + ((1 << dropped - 1) - 1) + (bits[index] >> dropped & 1)) >> dropped,
            0x7F,
        )
        | (values.bitcast(Uint32)[index] >> 24 & 0x80)
        for index in range(count)
    ]
    return items(vector([cutlass.Uint8(code) for code in codes]).bitcast(Int32))
