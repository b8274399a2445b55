"""The kernel that quantises rows: 16 lanes to a block, with 8 values each, and `turns` blocks to a lane."""

from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, Uint32, cute
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor

from tuner.kernels.common.fp8 import larger, largest, quantised, scale_of
from tuner.kernels.common.pdl import follow_previous_kernel
from tuner.kernels.common.vectors import TYPES, items, load, store
from tuner.kernels.fp8.format import BLOCK, blocks


def build(cols: int, dtype: str, threads: int, turns: int, native: bool, pdl: bool) -> tuple[Any, list[Any]]:
    element, row_blocks, lanes = TYPES[dtype], blocks(cols), BLOCK // 8
    per_block = turns * threads // lanes

    def work(scales: cute.Tensor, x: Int64, out: Int64, row_step: Int64) -> None:
        if pdl:
            follow_previous_kernel()
        thread, last = cute.arch.thread_idx()[0], Uint32(scales.shape[0]) * row_blocks - 1
        first = Uint32(cute.arch.block_idx()[0]) * per_block + Uint32(thread // lanes)
        # A lane past the end repeats the last block, or the row's last vector, which changes no maximum.
        numbers = [cutlass.min(first + turn * threads // lanes, last) for turn in range(turns)]
        rows = [Int64(number // row_blocks) for number in numbers]
        starts = [Int32(number % row_blocks) * BLOCK + 8 * (thread % lanes) for number in numbers]
        places = [(row, cutlass.min(start, cols - 8)) for row, start in zip(rows, starts, strict=True)]
        fetched = [load(x + (row * row_step + col) * (element.width // 8), element, 8) for row, col in places]
        for number, (row, col), values in zip(numbers, places, map(items, fetched), strict=True):
            scale = scale_of(cute.arch.warp_reduction(largest(values), larger, threads_in_group=lanes))
            store(out + row * cols + col, quantised(values, [scale] * 8, native), 8, cutlass.Boolean(True))
            target = Int64(scales.iterator.toint()) + 4 * Int64(number)
            store(target, [scale.bitcast(Int32)], 4, thread % lanes == 0)

    @cute.kernel
    def quantize_fp8(scales: cute.Tensor, x: Int64, out: Int64, row_step: Int64) -> None:
        work(scales, x, out, row_step)

    @cute.jit
    def launch(scales: cute.Tensor, x: Int64, out: Int64, row_step: Int64, stream: Any) -> None:
        grid = Int32((Int64(scales.shape[0]) * row_blocks + per_block - 1) // per_block)
        quantize_fp8(scales, x, out, row_step).launch(
            grid=(grid, 1, 1), block=(threads, 1, 1), stream=stream, use_pdl=pdl
        )

    scales = make_fake_tensor(Float32, (cute.sym_int32(), row_blocks), (cute.sym_int64(), cute.sym_int64()))
    x, out, row_step = Int64(0), Int64(0), Int64(0)
    return launch, [scales, x, out, row_step, make_fake_stream(use_tvm_ffi_env_stream=True)]
