"""`quantize_fp8` on the kernel in `gpu`."""

from collections.abc import Iterator
from typing import Any

from tuner.kernels.common.pdl import has_pdl
from tuner.spec.config import Config, grid
from tuner.spec.device import Device
from tuner.spec.implementation import CuteKernel, Implementation, Launch
from tuner.spec.problem import Bucket, Problem
from tuner.spec.support import Limit, Support, capability


class CuteQuantize(Implementation):
    name, space_tested = "cute", True
    support = (Support("sm_80+", limits=(Limit("cols", multiple=8),)),)

    def configs(self, bucket: Bucket, device: Device) -> Iterator[Config]:
        return grid(threads=[256, 128], turns=[1, 2, 4])

    def cost(self, config: Config, problem: Problem, device: Device) -> float:
        """A thread needs several loads in flight to keep the memory busy, but handles them in turn."""
        moving = device.memory_us(3 * problem["rows"] * problem["cols"])
        return 2 + 0.15 * config["turns"] + moving * (1 + 0.3 / config["turns"] ** 2)

    def is_interchangeable(self, problem: Problem) -> bool:
        return True

    def kernel(self, config: Config, problem: Problem, device: Device) -> CuteKernel:
        return CuteKernel.of(
            "tuner.kernels.fp8.gpu:build",
            cols=problem["cols"],
            dtype=problem["dtype"],
            threads=config["threads"],
            turns=config["turns"],
            native=capability(device.arch) >= 89,
            pdl=has_pdl(device),
        )

    def bind(self, config: Config, problem: Problem, device: Device, compiled: Any) -> Launch:
        return lambda args: compiled(args.scale, args.x.data_ptr(), args.out.data_ptr(), args.x.stride(0))
