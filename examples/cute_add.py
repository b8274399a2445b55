"""A CuTe DSL kernel, out = a + b, tuned over its thread and value layouts. On a GPU, call add(a, b, out)."""

from cuda.bindings.driver import CUstream
from cutlass import Constexpr, cute

import tuner


@cute.kernel
def add_kernel(a: cute.Tensor, b: cute.Tensor, out: cute.Tensor, thread_value: cute.Layout):
    tile, thread = ((None, None), cute.arch.block_idx()[0]), (cute.arch.thread_idx()[0], None)
    x, y, z = [cute.composition(tensor[tile], thread_value)[thread] for tensor in (a, b, out)]
    z.store(x.load() + y.load())


@tuner.autotune(
    configs=tuner.grid(threads=[(4, 32), (8, 32), (1, 128)], values=[(1, 8), (4, 8), (4, 4)]), key=["a"]
)
@cute.jit
def add(a, b, out, stream: CUstream, threads: Constexpr, values: Constexpr):
    tile, thread_value = cute.make_layout_tv(
        cute.make_ordered_layout(threads, (1, 0)), cute.make_ordered_layout(values, (1, 0))
    )
    # A config that fails is passed over.
    assert a.shape[0] % tile[0] == 0 and a.shape[1] % tile[1] == 0, "the tile must divide the tensor"
    tiled = [cute.zipped_divide(tensor, tile) for tensor in (a, b, out)]
    blocks, size = cute.size(tiled[0], mode=[1]), cute.size(thread_value, mode=[0])
    add_kernel(*tiled, thread_value).launch(grid=(blocks, 1, 1), block=(size, 1, 1), stream=stream)
