"""Triton kernels that use all that `@triton.autotune` offers."""

import torch
import triton
import triton.language as tl

import tuner
from tuner.integrations.triton import TritonTunable


def clear(args):
    args["out"].zero_()


def dividing(configs, named, **kwargs):
    return [config for config in configs if named["size"] % config.kwargs["BLOCK"] == 0]


@triton.autotune(
    [
        triton.Config({"BLOCK": block, "KIND": kind}, pre_hook=clear)
        for block, kind in [(128, tl.float32), (32, tl.float32), (16, tl.float32), (32, tl.int32)]
    ],
    key=["size"],
    prune_configs_by={"early_config_prune": dividing},
)
@triton.heuristics({"HALF": lambda args: args["BLOCK"] // 2})
@triton.jit
def double_kernel(x, out, size, BLOCK: tl.constexpr, KIND: tl.constexpr, HALF: tl.constexpr):
    """It adds to `out`, which the hook clears. It has no mask, and as int32 it is wrong."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, 2 * HALF)
    tl.store(out + at, tl.load(out + at) + 2 * tl.load(x + at).to(KIND))


class Double(TritonTunable):
    name = "double"
    function = double_kernel
    fields = (tuner.Field("size"),)

    def launch(self, kernel, x):
        out = torch.empty_like(x)
        kernel[lambda meta: (len(x) // meta["BLOCK"],)](x, out, len(x))
        return out

    def shape(self, x):
        return {"size": len(x)}

    def case(self, problem, scenario, tensors):
        return tuner.Case({"x": tensors.normal("x", [problem["size"]], torch.float32)})

    def reference(self, problem, args):
        return {"out": 2 * args["x"]}


class Plain(Double):
    """The same kernel without `@triton.autotune`."""

    name = "plain"
    function = double_kernel.fn

    def configs(self, bucket, device):
        return tuner.grid(BLOCK=[16, 32], num_warps=[1])

    def launch(self, kernel, x):
        out = torch.zeros_like(x)
        kernel[lambda meta: (len(x) // meta["BLOCK"],)](x, out, len(x), KIND=tl.float32)
        return out


DOUBLE, PLAIN = Double(), Plain()
