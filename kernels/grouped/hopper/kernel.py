"""The kernel's entry: a persistent block of one producer warpgroup and up to three consumer warpgroups."""

from typing import Any

from cutlass import Constexpr, Float32, GridConstant, Int32, Int64, const_expr, cute
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor
from cutlass.experimental.cuda.tensor_map import TensorMap

from tuner.kernels.grouped.hopper import consumer, operands, producer, ptx, ring, scheduler, tickets
from tuner.kernels.grouped.hopper.arguments import ELEMENTS, Arguments, Scaled, Side
from tuner.kernels.grouped.hopper.tiling import Tiling


def _registers(t: Tiling) -> tuple[int, ...]:
    """Registers for a producer and a consumer thread, where equal shares would not hold the accumulators."""
    if t.accumulators + 48 + 64 * t.fp8 <= 65536 // t.threads:
        return ()
    if t.fp8:
        return 40, 232
    return (56, 224) if t.warpgroups == 2 else (56, 152)


@cute.kernel
def _grouped_gemm(
    t: Constexpr[Tiling], a: Arguments, w_map: GridConstant[TensorMap], x_map: GridConstant[TensorMap]
) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    # A small call is mostly latency, so the rest of the set-up runs while the offsets are on their way.
    bounds = scheduler.load_groups(t, a, warp)
    if warp == 1:
        tickets.clear()
        with cute.arch.elect_one():
            ptx.prefetch_tensor_map(w_map)
            ptx.prefetch_tensor_map(x_map)
            ring.initialise(t)
    if const_expr(t.cluster_size > 1):
        # Each role waits for the other block's barriers just before it needs them.
        cute.arch.cluster_arrive_relaxed()
    scheduler.count_tiles(t, a, warp, bounds)
    cute.arch.sync_threads()
    registers = _registers(t)
    if warp < 4:
        if const_expr(bool(registers)):
            cute.arch.setmaxregister_decrease(registers[0])
        if warp < (4 if const_expr(t.copies) else 1):
            producer.produce(t, a, w_map, x_map, warp)
    else:
        if const_expr(bool(registers)):
            cute.arch.setmaxregister_increase(registers[1])
        consumer.consume(t, a, (warp >> 2) - 1)


def _sizes(t: Tiling, x: cute.Tensor, w: cute.Tensor, out: cute.Tensor) -> list[Int32]:
    """Groups, rows and columns."""
    groups, rows = (out.shape[0] // x.shape[0], x.shape[0]) if t.segmented else (w.shape[0], out.shape[0])
    return [Int32(size) for size in (groups, rows, w.shape[1] >> int(t.kind == "glu"))]


def build(**params: Any) -> tuple[Any, list[Any]]:
    """The function to compile for a `Tiling`, and its fake arguments. Every size and stride stays dynamic."""
    t = Tiling(**params)

    @cute.jit
    def launch(
        x: cute.Tensor,
        w: cute.Tensor,
        offsets: Any,
        out: cute.Tensor,
        preact: Any,
        bias: Any,
        alpha: Any,
        prob: Any,
        gather: Any,
        constants: Any,
        act: Any,
        dprob: Any,
        scaled: Any,
        counter: Int64,
        stages: Int32,
        band: Int32,
        box_rows: Int32,
        blocks: Int32,
        stream: Any,
    ) -> None:
        sides = (bias, alpha, prob, gather)
        bias, alpha, prob, gather = [None if const_expr(side is None) else Side(*side) for side in sides]
        groups, rows, columns = _sizes(t, x, w, out)
        a = Arguments(
            x, offsets, out, preact, act, dprob, bias, alpha, prob, gather, constants,
            Scaled(*scaled) if const_expr(t.fp8) else None, groups, rows, columns, stages, band, box_rows,
            counter,
        )  # fmt: skip
        _grouped_gemm(t, a, operands.map_weights(t, w), operands.map_rows(t, x, box_rows)).launch(
            grid=(blocks, 1, 1),
            block=(t.threads, 1, 1),
            cluster=(t.cluster_size, 1, 1) if const_expr(t.cluster_size > 1) else None,
            smem=t.stages_start + stages * (t.slabs * t.slab_bytes),
            min_blocks_per_mp=1,
            stream=stream,
        )

    def fake(rank: int, contiguous: int | None, element: Any = ELEMENTS[t.half]) -> Any:
        shape = tuple(cute.sym_int32() for _ in range(rank))
        stride = tuple(1 if mode == contiguous else cute.sym_int64() for mode in range(rank))
        return make_fake_tensor(element, shape, stride, assumed_align=16 if element.width <= 16 else 4)

    side = (Int64(0), Int64(0), Int64(0), Int32(0))
    operand, result = ELEMENTS[t.dtype], ELEMENTS[t.out_dtype or t.dtype]
    scaled = (
        fake(2, None, Float32),
        fake(3, None, Float32),
        fake(2, 1, Float32) if t.quantised else None,
        *((fake(2, 1, result), fake(2, 1, Float32)) if t.columnwise else (None, None)),
        fake(1, 0, Float32) if t.amax else None,
    )
    return launch, [
        fake(2, 0 if t.kind == "wgrad" else 1, operand),
        fake(3, 2 if t.w_major == "k" else 1, operand),
        None if t.kind == "dense" else fake(1, 0, Int32),
        fake(2, 1, Float32 if t.partial else result),
        fake(2, 1) if t.preact or t.kind == "dglu" else None,
        *(side if given else None for given in (t.bias, t.alpha, t.prob, t.gather)),
        (Float32(0),) * 4 if t.activation == "swiglu_clamped" else None,
        fake(2, 1) if t.act else None,
        fake(2, 1, Float32) if t.dprob else None,
        scaled if t.fp8 else None,
        Int64(0),
        *[Int32(0)] * 4,
        make_fake_stream(use_tvm_ffi_env_stream=True),
    ]
