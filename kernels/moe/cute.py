"""The sort and the combine on the kernels in `gpu`."""

from collections.abc import Iterator
from math import gcd
from typing import Any

from tuner.kernels.common.pdl import has_pdl
from tuner.spec.config import Config, grid
from tuner.spec.device import Device
from tuner.spec.implementation import CuteKernel, Implementation, Launch
from tuner.spec.problem import Bucket, Problem
from tuner.spec.support import Limit, Support

_LAUNCH_US = 2.0


def _most_experts(warps: int) -> int:
    """The most whose counts, in a row for each warp and two more, fit in the sort's static shared memory."""
    return (47 << 10) // (4 * (warps + 2)) - 1


def _vectors(problem: Problem) -> int:
    """The vectors of a row, each of up to 8 values."""
    return problem["cols"] // gcd(problem["cols"], 8)


class CuteSort(Implementation):
    name, space_tested = "cute", True
    support = (Support("sm_80+", limits=(Limit("experts", _most_experts(warps=4)),)),)

    def configs(self, bucket: Bucket, device: Device) -> Iterator[Config]:
        return grid(
            warps=[warps for warps in (4, 8, 16, 32) if bucket.upper["experts"] <= _most_experts(warps)]
        )

    def cost(self, config: Config, problem: Problem, device: Device) -> float:
        """A thread waits for eight slots at a time, and clears and scans its share of the table."""
        slots, warps = problem["tokens"] * problem["top_k"], config["warps"]
        passes = problem["experts"] // (32 * warps) + 1
        return _LAUNCH_US + 0.5 * -(-slots // (256 * warps)) + passes * (0.15 + 0.015 * warps)

    def is_interchangeable(self, problem: Problem) -> bool:
        return True

    def kernel(self, config: Config, problem: Problem, device: Device) -> CuteKernel:
        params = {name: problem[name] for name in ("experts", "top_k", "index_dtype")}
        params |= {"warps": config["warps"], "pdl": has_pdl(device)}
        return CuteKernel.of("tuner.kernels.moe.gpu.sort:build", **params)

    def bind(self, config: Config, problem: Problem, device: Device, compiled: Any) -> Launch:
        most_warps = config["warps"] * device.sm_count

        def launch(args: Any) -> None:
            slots = args.index.numel()
            # The shortest spans that one wave of blocks covers, since each block reads every slot.
            span_bits = max(5, ((slots - 1) // most_warps).bit_length())
            addresses = args.index.data_ptr(), args.tokens.data_ptr(), args.rows.data_ptr()
            compiled(args.offsets, addresses, slots, span_bits)

        return launch


class CuteCombine(Implementation):
    name, space_tested = "cute", True
    support = (Support("sm_80+", limits=(Limit("top_k", 32),)),)

    def configs(self, bucket: Bucket, device: Device) -> Iterator[Config]:
        for config in grid(threads=[128, 64, 256], vectors=[1, 2, 4]):
            fills = config["threads"] * config["vectors"] < max(2 * _vectors(bucket.upper), 65)
            if fills and config["vectors"] * bucket.upper["top_k"] <= (32 if config["vectors"] == 1 else 16):
                yield config

    def cost(self, config: Config, problem: Problem, device: Device) -> float:
        moving = device.memory_us(2 * problem["tokens"] * (problem["top_k"] + 1) * problem["cols"])
        idle = -_vectors(problem) % (config["threads"] * config["vectors"]) / _vectors(problem)
        # A thread needs several loads in flight to hide the wait for its row numbers.
        waiting = 0.3 / min(8, problem["top_k"] * config["vectors"])
        return _LAUNCH_US + 0.1 * config["vectors"] + moving * (1 + 0.2 * idle + waiting)

    def is_interchangeable(self, problem: Problem) -> bool:
        return True

    def kernel(self, config: Config, problem: Problem, device: Device) -> CuteKernel:
        params = {name: problem[name] for name in ("top_k", "cols", "dtype")}
        params |= {"threads": config["threads"], "vectors": config["vectors"], "pdl": has_pdl(device)}
        return CuteKernel.of("tuner.kernels.moe.gpu.combine:build", **params)

    def bind(self, config: Config, problem: Problem, device: Device, compiled: Any) -> Launch:
        def launch(args: Any) -> None:
            weights, out = args.weights, args.out
            weights_at, weight_size = (
                (0, 0) if weights is None else (weights.data_ptr(), weights.element_size())
            )
            compiled(
                args.offsets,
                (out.data_ptr(), args.y.data_ptr(), args.rows.data_ptr(), weights_at),
                weight_size,
                1 if args.early else 0,
                out.shape[0],
            )

        return launch
