"""The quantisers in Triton and in plain PyTorch."""

from collections.abc import Iterator
from typing import Any

from tuner.kernels.common.triton.implementation import TritonImplementation
from tuner.kernels.quantise.signature import SIGNATURES, QuantiserArguments
from tuner.spec.config import Config, grid
from tuner.spec.device import Device
from tuner.spec.implementation import Implementation, Launch
from tuner.spec.problem import Bucket, Problem


class TritonQuantiser(TritonImplementation):
    def __init__(self, operator: str) -> None:
        self.operator = operator

    def configs(self, bucket: Bucket, device: Device) -> Iterator[Config]:
        """A thread takes 8 or 16 values at a time."""
        for warps in (1, 2, 4, 8, 16):
            chunks = [
                chunk for chunk in (256 * warps, 512 * warps) if chunk < max(2 * bucket.upper["cols"], 512)
            ]
            yield from grid(warps=[warps], chunk=chunks)

    def cost(self, config: Config, problem: Problem, device: Device) -> float:
        """Few rows want few steps, and many want small blocks that leave no thread idle."""
        steps = -(-problem["cols"] // config["chunk"])
        moved = 3 * problem["rows"] * steps * config["chunk"]
        return 3 + 0.5 * steps + device.memory_us(moved) * (1 + config["warps"] / 32)

    def example(self, problem: Problem) -> Any:
        from tuner.kernels.common.triton.example import MetaTensors
        from tuner.kernels.quantise.inputs import make_case

        case = make_case(SIGNATURES[self.operator], {**problem, "rows": 2}, MetaTensors())
        return QuantiserArguments(**case.args)

    def bind(self, config: Config, problem: Problem, device: Device, compiled: Any) -> Launch:
        from tuner.kernels.quantise.kernel import block_quantiser

        return block_quantiser(
            problem["format"], device, block=problem["block"], chunk=config["chunk"], warps=config["warps"]
        )


class PortableQuantiser(Implementation):
    name, space_tested = "torch", True

    def configs(self, bucket: Bucket, device: Device) -> Iterator[Config]:
        return grid(chunk=[2**18, 2**22] if device.is_cpu else [2**25])

    def cost(self, config: Config, problem: Problem, device: Device) -> float:
        return 200 + device.memory_us(150 * problem["rows"] * problem["cols"])

    def bind(self, config: Config, problem: Problem, device: Device, compiled: Any) -> Launch:
        from tuner.kernels.quantise.portable import bind

        return bind(problem, config["chunk"])
