"""Vectors of values in registers, their way to and from global memory, and run-time control flow.

These are plain Python functions that emit code while a kernel is traced, so an `if` or `for` here is static.
Addresses are 64-bit integers.
"""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute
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
    "uint8": cutlass.Uint8,
    "uint16": cutlass.Uint16,
}


@cute.jit
def when(condition: cutlass.Boolean, action: cutlass.Constexpr) -> None:
    """Call `action` if the condition holds at run time."""
    if condition:
        action()


@cute.jit
def loop(count: Any, step: cutlass.Constexpr, state: Any) -> Any:
    """A run-time loop, whose `step(index, state)` returns the next state."""
    for index in cutlass.range(count):
        state = step(index, state)
    return state


def choose(condition: Any, yes: Any, no: Any) -> Any:
    """A select with no branch. The result has the type of `yes`."""
    return type(yes)(cutlass.select_(condition, yes, type(yes)(no)))


def vector(numbers: Sequence[Any]) -> TensorSSA:
    dtype = type(numbers[0])
    kind = ir.VectorType.get([len(numbers)], dtype.mlir_type)
    return TensorSSA(from_elements(kind, [number.ir_value() for number in numbers]), (len(numbers),), dtype)


def items(values: TensorSSA) -> list[Any]:
    return [values[index] for index in range(cute.size(values.shape))]


def memory(address: Int64, dtype: Any, count: int) -> cute.Tensor:
    """`count` values in global memory, at an address aligned to their size or to 16 bytes."""
    align = min(16, count * dtype.width // 8)
    return cute.make_tensor(cute.make_ptr(dtype, address, cute.AddressSpace.gmem, assumed_align=align), count)


def load(address: Int64, dtype: Any, count: int) -> TensorSSA:
    """The values of `memory`, as float32."""
    return memory(address, dtype, count).load().to(Float32)


def load_once(address: Int64, dtype: Any, count: int) -> TensorSSA:
    """`load` for values that nothing will read again. A load of 16 bytes marks them as first to leave L2."""
    if count * dtype.width != 128:
        return load(address, dtype, count)
    words = cute.arch.inline_ptx(
        "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy; "
        "ld.global.L2::cache_hint.v4.b32 { {$w0}, {$w1}, {$w2}, {$w3} }, [{$r0}], policy; }",
        write_only_types=[Int32] * 4,
        read_only_args=[address],
    )
    return vector(words).bitcast(dtype).to(Float32)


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
