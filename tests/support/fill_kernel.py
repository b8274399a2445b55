"""A real kernel on the current stream, so that a CUDA graph can capture it."""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import cute


def build(value):
    @cute.kernel
    def fill(out: cute.Tensor):
        out[0] = cutlass.Float32(value)

    @cute.jit
    def launch(out: cute.Tensor, stream: CUstream):
        fill(out).launch(grid=(1, 1, 1), block=(1, 1, 1), stream=stream)

    out = cute.runtime.make_fake_compact_tensor(cutlass.Float32, (1,))
    return launch, (out, cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True))
