"""`quantize_fp8` in plain PyTorch, about `chunk` values at a time."""

from collections.abc import Iterator
from typing import Any

from tuner.spec.config import Config, grid
from tuner.spec.device import Device
from tuner.spec.implementation import Implementation, Launch
from tuner.spec.problem import Bucket, Problem


class PortableQuantize(Implementation):
    name, space_tested = "torch", True

    def configs(self, bucket: Bucket, device: Device) -> Iterator[Config]:
        return grid(chunk=[2**18, 2**15, 2**22] if device.is_cpu else [2**26])

    def cost(self, config: Config, problem: Problem, device: Device) -> float:
        return 40 + device.memory_us(36 * problem["rows"] * problem["cols"])

    def bind(self, config: Config, problem: Problem, device: Device, compiled: Any) -> Launch:
        from tuner.kernels.fp8.reference import quantise_rows

        def launch(args: Any) -> None:
            step = max(1, config["chunk"] // problem["cols"])
            pieces = (one.split(step) for one in (args.x, args.out, args.scale))
            for x, out, scale in zip(*pieces, strict=True):
                out[:], scale[:] = quantise_rows(x)

        return launch
