"""The kernel's entry: a persistent block of one producer warpgroup and up to four consumer warpgroups."""

from typing import Any

from cutlass import Constexpr, Float32, GridConstant, Int32, Int64, const_expr, cute
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor
from cutlass.experimental.cuda.tensor_map import TensorMap

from tuner.kernels.common.vectors import TYPES
from tuner.kernels.grouped.hopper import (
    buffered_boxes,
    consumer,
    direct_boxes,
    gathered,
    loaders,
    operands,
    producer,
    routing,
    scheduler,
)
from tuner.kernels.grouped.hopper.arguments import Arguments, Routing, Scaled, SmallInput
from tuner.kernels.grouped.hopper.traits import Traits


def _registers(t: Traits) -> tuple[int, ...]:
    """Registers for a producer and a consumer thread, where equal shares would not hold the accumulators."""
    if t.tile.accumulators + 48 + t.loop_registers <= 65536 // t.tile.threads or t.tile.warpgroups == 4:
        return ()
    return (56, 224) if t.tile.warpgroups == 2 else (56, 152)


@cute.kernel
def _grouped_gemm(
    t: Constexpr[Traits],
    a: Arguments,
    w_map: GridConstant[TensorMap],
    x_map: GridConstant[TensorMap],
    out_map: GridConstant[TensorMap],
) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    if warp == 1:
        producer.prepare(t, w_map, x_map)
    if not t.joins or a.early == 0:
        cute.arch.griddepcontrol_wait()  # The block may have started before the previous kernel has ended.
    if const_expr(t.tile.cluster_size > 1):
        # Each role waits for the other block's barriers just before it needs them.
        cute.arch.cluster_arrive_relaxed()
    expert = scheduler.read_routing(t, a, warp)
    cute.arch.sync_threads()
    registers = _registers(t)
    if warp < 4:
        if const_expr(bool(registers)):
            cute.arch.setmaxregister_decrease(registers[0])
        if warp < (4 if const_expr(t.copies) else 1):
            producer.produce(t, routing.with_own_gather(t, a), w_map, x_map, warp, expert)
    else:
        if const_expr(bool(registers)):
            cute.arch.setmaxregister_increase(registers[1])
        if const_expr(t.tile.cluster_size > 1):
            cute.arch.cluster_wait()
        if const_expr(t.joins):
            if (a.early != 0) & (warp == 4):
                producer.preload(t, a, w_map, expert)
            # The last block is the likeliest to have no tile.
            if (
                (a.routing.rows != 0)
                & (warp == 5)
                & (cute.arch.block_idx()[0] == cute.arch.grid_dim()[0] - 1)
            ):
                routing.publish(t, a, expert)
            cute.arch.griddepcontrol_wait()
        consumer.consume(t, a._replace(out_map=out_map), (warp >> 2) - 1)


def build(**params: Any) -> tuple[Any, list[Any]]:
    """The function to compile for `Traits.of(**params)`, and its fake arguments, whose sizes are dynamic."""
    t = Traits.of(**params)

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
        index: Int64,
        index_bytes: Int32,
        top_k: Int32,
        slot_rows: Int64,
        early: Int32,
        followed: Int32,
        stages: Int32,
        band: Int32,
        box_rows: Int32,
        blocks: Int32,
        stream: Any,
    ) -> None:
        small = (bias, alpha, prob, gather)
        bias, alpha, prob, gather = [None if const_expr(one is None) else SmallInput(*one) for one in small]
        scaled = Scaled(*scaled) if const_expr(t.format.scaled) else scaled
        rows = Int32((x if const_expr(t.segmented) else out).shape[0])
        groups = Int32(out.shape[0] // x.shape[0] if const_expr(t.segmented) else w.shape[0])
        columns = Int32(w.shape[1] >> int(t.paired))
        a = Arguments(
            x, offsets, out, preact, act, dprob, bias, alpha, prob, gather, constants,
            scaled, groups, rows, columns, stages, band, box_rows, counter,
            Routing(index, index_bytes, top_k, slot_rows), early, followed,
            gathered.describe(t, x, w) if const_expr(bool(t.gathered)) else None,
        )  # fmt: skip
        w_map, x_map = loaders.of(t).map_weights(t, w), operands.map_rows(t, x, box_rows)
        storing = direct_boxes if const_expr(t.format.scaled) else buffered_boxes
        out_map = storing.map_result(out) if const_expr(t.stores_boxes) else None
        _grouped_gemm(t, a, w_map, x_map, out_map).launch(
            grid=(blocks, 1, 1),
            block=(t.tile.threads, 1, 1),
            cluster=(t.tile.cluster_size, 1, 1) if const_expr(t.tile.cluster_size > 1) else None,
            smem=t.smem.stages_start + stages * t.smem.stage_bytes,
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=True,
        )

    def fake(rank: int, contiguous: int | None, element: Any = TYPES[t.epilogue.half]) -> Any:
        shape = tuple(cute.sym_int32() for _ in range(rank))
        stride = tuple(1 if mode == contiguous else cute.sym_int64() for mode in range(rank))
        return make_fake_tensor(element, shape, stride, assumed_align=16 if element.width <= 16 else 4)

    e, small = t.epilogue, (Int64(0), Int64(0), Int64(0), Int32(0))
    operand, result = TYPES[t.format.dtype], TYPES[e.out_dtype]
    scaled = (
        fake(2, None, Float32),
        fake(3, None, Float32),
        fake(2, 1, Float32) if e.quantised else None,
        *((fake(2, 1, result), fake(2, 1, Float32)) if e.columnwise else (None, None)),
        fake(1, 0, Float32) if e.amax else None,
    )
    return launch, [
        fake(2, 0 if t.kind == "wgrad" else 1, operand),
        fake(3, 2 if t.w_major == "k" else 1, TYPES[t.weight_dtype]),
        None if t.kind == "dense" else fake(1, 0, Int32),
        fake(2, 1, Float32 if e.partial else result),
        fake(2, 1) if e.preact or t.kind == "dglu" else None,
        *(small if given else None for given in (e.bias, e.alpha, e.prob, t.gathers)),
        (Float32(0),) * 4 if e.activation == "swiglu_clamped" else None,
        fake(2, 1) if e.act else None,
        fake(2, 1, Float32) if e.dprob else None,
        scaled if t.format.scaled else (Int64(0),) * len(t.smem.tables) or None,
        Int64(0),
        *Routing(Int64(0), Int32(0), Int32(0), Int64(0)),
        *[Int32(0)] * 6,
        make_fake_stream(use_tvm_ffi_env_stream=True),
    ]
