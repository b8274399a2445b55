"""Single instructions that CuTe DSL wraps only for other layouts than ours. Addresses are integers."""

from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Int32, Int64
from cutlass.cute.arch import inline_ptx

# L2 policies for TMA, as CUTLASS encodes them. `createpolicy` has an evict_normal too, but operands that many
# blocks read come up to 20% slower under it.
EVICT_NORMAL = 0x1000000000000000
EVICT_FIRST = 0x12F0000000000000


def _operands(first: int, count: int, kind: str = "r") -> str:
    return "{ " + ", ".join(f"{{${kind}{first + i}}}" for i in range(count)) + " }"


def prefetch_tensor_map(tensor_map: Any) -> None:
    inline_ptx("prefetch.tensormap [{$r0}];", read_only_args=[tensor_map.get_ptr()])


def tma_load(
    target: Int32, tensor_map: Any, at: Sequence[Any], barrier: Int32, policy: Int64, multicast: bool
) -> None:
    """Load one box. With `multicast` it lands in both blocks of the cluster, and counts on both barriers."""
    args = [target, tensor_map.get_ptr(), barrier, policy, *map(Int32, at)]
    modifier, mask = (".multicast::cluster", "3, ") if multicast else ("", "")
    inline_ptx(
        f"cp.async.bulk.tensor.{len(at)}d.shared::cluster.global.mbarrier::complete_tx::bytes{modifier}"
        f".L2::cache_hint [{{$r0}}], [{{$r1}}, {_operands(4, len(at))}], [{{$r2}}], {mask}{{$r3}};",
        read_only_args=args,
    )


def copy_async(target: Int32, source: Int64, size: Int32) -> None:
    """Fill 16 bytes of shared memory: `size` from the source, and the rest with zeros."""
    inline_ptx(
        "cp.async.cg.shared.global [{$r0}], [{$r1}], 16, {$r2};", read_only_args=[target, source, size]
    )


def copy_word_async(target: Int32, source: Int64, room: Int32) -> None:
    """Copy 4 bytes to shared memory if `room` is positive."""
    inline_ptx(
        "{ .reg .pred p; setp.gt.s32 p, {$r2}, 0; @p cp.async.ca.shared.global [{$r0}], [{$r1}], 4; }",
        read_only_args=[target, source, Int32(room)],
    )


def raise_to(address: Int64, magnitude: Float32, room: Int32) -> None:
    """If `room` is positive, an atomic maximum. Magnitudes order as their bits do, with NaN on top."""
    inline_ptx(
        "{ .reg .pred p; setp.gt.s32 p, {$r2}, 0; @p red.global.max.u32 [{$r0}], {$r1}; }",
        read_only_args=[address, magnitude.bitcast(Int32), Int32(room)],
    )


def count(address: Int64, room: Int32) -> Int32:
    """If `room` is positive, an atomic increment, and the value before it. Only its first use waits."""
    return inline_ptx(
        "{ .reg .pred p; setp.gt.s32 p, {$r1}, 0; @p atom.global.inc.u32 {$w0}, [{$r0}], 0x7fffffff; }",
        write_only_types=[Int32],
        read_only_args=[address, room],
    )


def in_block(address: Int32, rank: int) -> Int32:
    """The same place in the shared memory of a block of the cluster."""
    return inline_ptx(
        f"mapa.shared::cluster.u32 {{$w0}}, {{$r0}}, {rank};",
        write_only_types=[Int32],
        read_only_args=[address],
    )


def store_transposed(row_address: Int32, matrices: Sequence[Int32]) -> None:
    """Store a warp's 8×8 fragments with their columns as rows. Lane i gives the address of row i."""
    count = len(matrices)
    inline_ptx(
        f"stmatrix.sync.aligned.m8n8.x{count}.trans.shared.b16 [{{$r0}}], {_operands(1, count)};",
        read_only_args=[row_address, *matrices],
    )


def load(space: str, address: Any, count: int, kind: Any = Int32) -> Any:
    """`count` 32-bit words from `shared` or `global` memory, in one access."""
    vector = f".v{count}" if count > 1 else ""
    return inline_ptx(
        f"ld.{space}{vector}.b32 {_operands(0, count, 'w')}, [{{$r0}}];",
        write_only_types=[kind] * count,
        read_only_args=[address],
    )


def store(space: str, address: Any, words: Sequence[Any], room: Any = 1) -> None:
    """Store 32-bit words in one access if `room` is positive, with no branch."""
    vector = f".v{len(words)}" if len(words) > 1 else ""
    inline_ptx(
        "{ .reg .pred p; setp.gt.s32 p, {$r1}, 0; "
        f"@p st.{space}{vector}.b32 [{{$r0}}], {_operands(2, len(words))}; }}",
        read_only_args=[address, Int32(room), *words],
    )


def pack(dtype: str, low: Float32, high: Float32) -> Int32:
    """Round two values to `bf16` or `fp16`, side by side in one word."""
    name = dtype.replace("fp", "f")
    return inline_ptx(
        f"cvt.rn.{name}x2.f32 {{$w0}}, {{$r1}}, {{$r0}};",
        write_only_types=[Int32],
        read_only_args=[low, high],
    )


def row_address(start: Int64, row: Int32, row_bytes: Int64) -> Int64:
    """start + row · row_bytes, opaque to the compiler, which would hoist it and keep two registers a row."""
    return inline_ptx(
        "mad.lo.s64 {$w0}, {$r1}, {$r2}, {$r0};",
        write_only_types=[Int64],
        read_only_args=[start, Int64(row), row_bytes],
    )


def unpack(dtype: str, word: Int32) -> tuple[Float32, Float32]:
    name = dtype.replace("fp", "f")
    return inline_ptx(
        "{ .reg .b16 low, high; mov.b32 { low, high }, {$r0}; "
        f"cvt.f32.{name} {{$w0}}, low; cvt.f32.{name} {{$w1}}, high; }}",
        write_only_types=[Float32, Float32],
        read_only_args=[word],
    )
