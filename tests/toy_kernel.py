"""The smallest real kernel, for tests of the compile pool."""

import cutlass
from cutlass import cute


def build(value):
    @cute.kernel
    def fill(out: cute.Tensor):
        out[0] = cutlass.Float32(value)

    @cute.jit
    def launch(out: cute.Tensor):
        fill(out).launch(grid=(1, 1, 1), block=(1, 1, 1))

    return launch, (cute.runtime.make_fake_compact_tensor(cutlass.Float32, (1,)),)
