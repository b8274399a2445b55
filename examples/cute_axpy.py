"""A CuTe DSL kernel, out = a·x + y, and what makes it tunable.

tuner sweep --op examples.cute_axpy:axpy --shape size=16000000
"""

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import cute

import tuner


def build(threads: int, values: int):
    """Each thread takes `values` elements, a block's width apart so that a warp's accesses coalesce."""

    @cute.kernel
    def kernel(a: cutlass.Float32, x: cute.Tensor, y: cute.Tensor, out: cute.Tensor):
        first = cutlass.Int64(cute.arch.block_idx()[0]) * (threads * values) + cute.arch.thread_idx()[0]
        for step in cutlass.range_constexpr(values):
            index = first + step * threads
            if index < out.shape[0]:
                out[index] = a * x[index] + y[index]

    @cute.jit
    def launch(a: cutlass.Float32, x: cute.Tensor, y: cute.Tensor, out: cute.Tensor, stream: CUstream):
        blocks = cutlass.Int32((out.shape[0] + threads * values - 1) // (threads * values))
        kernel(a, x, y, out).launch(grid=(blocks, 1, 1), block=(threads, 1, 1), stream=stream)

    size = cute.sym_int64()  # Left open, so that one binary serves every bucket.
    vectors = [cute.runtime.make_fake_compact_tensor(cutlass.Float32, (size,)) for _ in range(3)]
    return launch, (cutlass.Float32(0), *vectors, cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True))


class Axpy(tuner.Tunable):
    name = "axpy"
    fields = (tuner.Field("size", bucketed=True),)

    def shape(self, a, x, y, out):
        if not all(t.shape == (out.numel(),) and t.dtype == torch.float32 for t in (x, y, out)):
            raise ValueError("x, y and out must be float32 vectors of one length")
        if not all(t.is_contiguous() for t in (x, y, out)):
            raise ValueError("x, y and out must be contiguous")
        return {"size": len(out)}

    def configs(self, bucket, device):
        if not device.is_cpu:
            yield from tuner.grid(impl=["cute"], threads=[256, 128, 512, 1024], values=[4, 1, 2, 8])
        yield {"impl": "torch"}

    def kernel(self, config, problem, device):
        if config["impl"] == "cute":
            return tuner.CuteKernel.of(
                f"{__name__}:build", threads=config["threads"], values=config["values"]
            )

    def bind(self, config, problem, device, compiled):
        return compiled or (lambda a, x, y, out: torch.add(y, x, alpha=a, out=out))

    def case(self, problem, scenario, tensors):
        x, y = (tensors.normal(name, [problem["size"]], torch.float32) for name in "xy")
        return tuner.Case({"a": 0.5, "x": x, "y": y, "out": tensors.output(x.shape, x.dtype)}, ("out",))

    def reference(self, problem, args):
        return {"out": args["a"] * args["x"].double() + args["y"]}


axpy = Axpy()
