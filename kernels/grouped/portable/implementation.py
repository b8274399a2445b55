"""The space and the cost of the products in plain PyTorch.

The knob `method` is `grouped` for `torch._grouped_mm`, which is offered in bf16 on Hopper and sm_100, where
it does not wait for the offsets. `loop` (with `chunk` and `upcast`) is for CPUs, `padded` (with `block`) for
the remaining GPUs, and `mm` for `gemm`.
"""

from collections.abc import Iterator
from typing import Any

from tuner.kernels.common.triton.implementation import SUPPORT as TRITON_SUPPORT
from tuner.kernels.formats import FORMATS
from tuner.kernels.grouped.kinds import EPILOGUE_VALUES, weight_format, weight_rows
from tuner.spec.config import Config, grid
from tuner.spec.device import H100, Device
from tuner.spec.implementation import Implementation, Launch
from tuner.spec.problem import Bucket, Problem
from tuner.spec.support import capability

_LAUNCH_US = 6.0


def _is_scaled(problem: Problem) -> bool:
    return FORMATS[weight_format(problem)].scale is not None


class Portable(Implementation):
    name = "torch"
    space_tested = is_fallback = True

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def configs(self, bucket: Bucket, device: Device) -> Iterator[Config]:
        problem, kind = bucket.upper, self.kind
        scaled = _is_scaled(problem)
        if device.is_cpu:
            chunks = [4096] if kind == "wgrad" else [4096, 256, 32]
            yield from grid(method=["loop"], upcast=[True] if scaled else [True, False], chunk=chunks)
        if kind == "dense":
            yield {"method": "mm"}
            return
        # Elsewhere PyTorch's grouped product reads the offsets on the host, or refuses so many groups.
        native = (
            capability(device.arch) // 10 in (9, 10)
            and problem["dtype"] == "bf16"
            and problem["experts"] < 1024
        )
        if problem["aligned"] and not scaled and "w_list" not in problem and (device.is_cpu or native):
            yield {"method": "grouped"}
        if not any(support.runs_on(device) for support in TRITON_SUPPORT):
            blocks = [1024, 128] if kind == "wgrad" else [1024, 128, 32, 8] if scaled else [128, 32, 8]
            yield from grid(method=["padded"], block=blocks)

    def cost(self, config: Config, problem: Problem, device: Device) -> float:
        """Rough: it orders the methods, and keeps them behind our kernels, but for cuBLAS's dense product."""
        kind = self.kind
        experts, rows = problem.get("experts", 1), max(problem["rows"], 1)
        weights = weight_rows(kind, problem) * problem["k"]
        active = min(experts, rows)
        flops, call_us = (
            (3e10 * device.sm_count, 40.0) if device.is_cpu else (device.flops or H100.flops, 8.0)
        )
        method = config["method"]
        if method == "mm" and not device.is_cpu:
            product_us = _LAUNCH_US + max(device.memory_us(weights), 1e6 * weights * rows / flops)
            return product_us * (32 if _is_scaled(problem) else 1)
        # How often an expert's weights pass through memory, the rows multiplied, and the calls of PyTorch.
        calls: float
        if method == "padded":
            blocks = min(rows, rows // config["block"] + experts)
            reads, products = 3 * blocks + 6 * experts * (kind == "wgrad"), blocks * config["block"]
            calls = 10 + blocks * weights / 2**22
            if _is_scaled(problem):  # It is multiplied in float32, with no tensor cores.
                reads, products = 4 * reads, 16 * products
        elif method == "loop":
            pieces = active + rows // config["chunk"]
            # Few CPUs multiply 16-bit values as fast as 32-bit ones.
            reads, products = (pieces + 3 * active, rows) if config["upcast"] else (pieces, 8 * rows)
            calls = 2 + pieces
        elif device.is_cpu:
            reads, products, calls = 6 * experts if kind == "wgrad" else active, 8 * rows, 2
        else:
            reads, products, calls = 4 * (experts if kind == "wgrad" else active), 6 * rows, 8
        # Each step of the epilogue is a pass over float32.
        passes = 0 if method == "mm" else 60 * EPILOGUE_VALUES[kind] * rows * weights / problem["k"]
        return (
            calls * call_us
            + device.memory_us(2 * weights * reads + passes)
            + 2e6 * weights * products / flops
        )

    def bind(self, config: Config, problem: Problem, device: Device, compiled: Any) -> Launch:
        from tuner.kernels.grouped.portable import launch

        return launch.bind(self.kind, config, problem)
