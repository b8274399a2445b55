"""The spaces, the costs and the launches of the sort and the combine in Triton."""

from collections.abc import Iterator
from typing import Any

from tuner.kernels.common.triton.implementation import TritonImplementation
from tuner.kernels.moe.signature import COMBINE, SORT
from tuner.spec.config import Config, grid
from tuner.spec.device import Device
from tuner.spec.dtypes import torch_dtype
from tuner.spec.implementation import Launch
from tuner.spec.problem import Bucket, Problem

_LAUNCH_US = 5.0


def _meta(dtype: str, *shape: int) -> Any:
    import torch

    return torch.empty(shape, dtype=torch_dtype(dtype), device="meta")


class TritonSort(TritonImplementation):
    def configs(self, bucket: Bucket, device: Device) -> Iterator[Config]:
        return grid(chunk=[256, 1024, 4096])

    def cost(self, config: Config, problem: Problem, device: Device) -> float:
        """Each expert's block reads every slot twice, so PyTorch's radix sort is the better for very many."""
        turns = -(-problem["tokens"] * problem["top_k"] // config["chunk"])
        waves = problem["experts"] // (2 * device.sm_count) + 1
        return _LAUNCH_US + 0.01 * problem["experts"] + waves * turns * (1 + config["chunk"] / 2048)

    def example(self, problem: Problem) -> Any:
        numbers = _meta("int32", 1)
        return SORT.call(
            index=_meta(problem["index_dtype"], 1), offsets=numbers, tokens=numbers, rows=numbers
        )

    def bind(self, config: Config, problem: Problem, device: Device, compiled: Any) -> Launch:
        from tuner.kernels.common.triton.program import Program
        from tuner.kernels.moe.triton import kernels

        experts, top_k = problem["experts"], problem["top_k"]
        sort = Program(kernels.sort, config["chunk"], device, num_warps=8 if config["chunk"] > 1024 else 4)

        def launch(args: Any) -> None:
            tensors = (args.index, args.offsets, args.tokens, args.rows)
            sort(args.index.device, experts + 1, *tensors, args.index.numel(), top_k, experts)

        return launch


class TritonCombine(TritonImplementation):
    def configs(self, bucket: Bucket, device: Device) -> Iterator[Config]:
        return grid(warps=[2, 4, 1])

    def cost(self, config: Config, problem: Problem, device: Device) -> float:
        return _LAUNCH_US + device.memory_us(6 * problem["tokens"] * (problem["top_k"] + 1) * problem["cols"])

    def example(self, problem: Problem) -> Any:
        y, numbers = _meta(problem["dtype"], 1, problem["cols"]), _meta("int32", 1)
        return COMBINE.call(y=y, rows=numbers, offsets=numbers, weights=y, out=y)

    def bind(self, config: Config, problem: Problem, device: Device, compiled: Any) -> Launch:
        from tuner.kernels.common.triton.memory import untyped
        from tuner.kernels.common.triton.program import Program
        from tuner.kernels.moe.triton import kernels

        width, hinted = problem["cols"], ("y", "out", "width")
        column_tiles = -(-width // kernels.COMBINED_COLUMNS.value)
        # A program keeps the binary of its first call, and the two forms need different ones.
        weighted, unweighted = (
            Program(kernels.combine, problem["top_k"], device, hinted=hinted, num_warps=config["warps"])
            for _ in range(2)
        )

        def launch(args: Any) -> None:
            combine, out = unweighted if args.weights is None else weighted, args.out
            tensors = (args.y, args.rows, args.offsets, untyped(args.weights), out)
            combine(out.device, out.shape[0] * column_tiles, *tensors, args.offsets.shape[0], width)

        return launch
