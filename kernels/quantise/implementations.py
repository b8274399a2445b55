"""The quantisers in Triton and in plain PyTorch."""

from collections.abc import Iterator
from typing import Any

from tuner.kernels.common.triton.implementation import TritonImplementation
from tuner.kernels.quantise.signature import SIGNATURES, QuantiserArguments
from tuner.spec.config import Config, grid
from tuner.spec.device import Device
from tuner.spec.implementation import Implementation, Launch
from tuner.spec.problem import Bucket, Problem

_MOST_BLOCKS, _MOST_WARPS = 32, 64
"""On one multiprocessor."""
_REREAD = 0.6
"""What reading the inputs twice adds to the bytes that are moved."""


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
        moved = 3.0 * problem["rows"] * steps * config["chunk"]
        moved *= 1 + _REREAD * self._evicted(config, problem, device)
        return 3 + 0.5 * steps + device.memory_us(moved) * (1 + config["warps"] / 32)

    def _evicted(self, config: Config, problem: Problem, device: Device) -> float:
        """The share of a row that has left L2 when its block reads it again, after taking its statistic."""
        if not device.l2_bytes or (self.operator == "quantize" and problem["format"] != "int8"):
            return 0
        inputs = 2 if "residual" in SIGNATURES[self.operator].by_name else 1
        blocks = min(problem["rows"], device.sm_count * min(_MOST_BLOCKS, _MOST_WARPS // config["warps"]))
        # Each half of the L2 keeps its own copy of what its multiprocessors read.
        return float(min(max(blocks * inputs * 2 * problem["cols"] / (device.l2_bytes / 2) - 1, 0), 1))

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
