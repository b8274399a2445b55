"""The kernel's entry: a persistent block of one producer warpgroup and up to three consumer warpgroups."""

from typing import Any

from cutlass import Constexpr, Float32, GridConstant, Int32, Int64, const_expr, cute
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor
from cutlass.experimental.cuda.tensor_map import TensorMap

from tuner.kernels.grouped.hopper import consumer, operands, producer, ptx, ring, scheduler
from tuner.kernels.grouped.hopper.arguments import ELEMENTS, Arguments, Side
from tuner.kernels.grouped.hopper.tiling import Tiling


def _registers(t: Tiling) -> tuple[int, int] | None:
    """Registers for a producer and a consumer thread, where equal shares would not hold the accumulators."""
    if t.accumulators + 48 <= 65536 // t.threads:
        return None
    return (56, 224) if t.warpgroups == 2 else (56, 152)


@cute.kernel
def _grouped_gemm(
    t: Constexpr[Tiling], a: Arguments, w_map: GridConstant[TensorMap], x_map: GridConstant[TensorMap]
) -> None:
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    # A small call is mostly latency, so the rest of the set-up runs while the offsets are on their way.
    bounds = scheduler.load_groups(t, a, warp)
    if warp == 1:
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
        if const_expr(registers is not None):
            cute.arch.setmaxregister_decrease(registers[0])
        if warp < (4 if const_expr(t.gather) else 1):
            producer.produce(t, a, w_map, x_map, warp)
    else:
        if const_expr(registers is not None):
            cute.arch.setmaxregister_increase(registers[1])
        consumer.consume(t, a, (warp >> 2) - 1)


def build(**params: Any) -> tuple[Any, list[Any]]:
    """The function to compile for a `Tiling`, and its fake arguments. Every size and stride stays dynamic."""
    t = Tiling(**params)

    @cute.jit
    def launch(
        x: cute.Tensor,
        w: cute.Tensor,
        offsets: cute.Tensor,
        out: cute.Tensor,
        preact: Any,
        bias: Any,
        alpha: Any,
        prob: Any,
        gather: Any,
        constants: Any,
        stages: Int32,
        band: Int32,
        box_rows: Int32,
        blocks: Int32,
        stream: Any,
    ) -> None:
        sides = [None if const_expr(side is None) else Side(*side) for side in (bias, alpha, prob, gather)]
        a = Arguments(x, offsets, out, preact, *sides, constants, stages, band, box_rows)
        _grouped_gemm(t, a, operands.map_weights(t, w), operands.map_rows(x, box_rows)).launch(
            grid=(blocks, 1, 1),
            block=(t.threads, 1, 1),
            cluster=(t.cluster_size, 1, 1) if const_expr(t.cluster_size > 1) else None,
            smem=t.stages_start + stages * (t.slabs * t.slab_bytes),
            min_blocks_per_mp=1,
            stream=stream,
        )

    def fake(rank: int, contiguous: int) -> Any:
        shape = tuple(cute.sym_int32() for _ in range(rank))
        stride = tuple(1 if mode == contiguous else cute.sym_int64() for mode in range(rank))
        return make_fake_tensor(ELEMENTS[t.dtype], shape, stride, assumed_align=16)

    side = (Int64(0), Int64(0), Int64(0), Int32(0))
    return launch, [
        fake(2, 1),
        fake(3, 2 if t.w_major == "k" else 1),
        make_fake_tensor(Int32, (cute.sym_int32(),), (1,), assumed_align=4),
        fake(2, 1),
        fake(2, 1) if t.preact else None,
        *(side if given else None for given in (t.bias, t.alpha, t.prob, t.gather)),
        (Float32(0),) * 4 if t.activation == "swiglu_clamped" else None,
        *[Int32(0)] * 4,
        make_fake_stream(use_tvm_ffi_env_stream=True),
    ]
