"""The declaration of `grouped_gemm_glu`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from tuner.kernels.grouped import cost, fields, space
from tuner.spec.config import Config, grid
from tuner.spec.device import Device
from tuner.spec.operator import Case, CuteKernel, Launch, Operator, Tensors
from tuner.spec.problem import Bucket, Problem


class GroupedGemmGlu(Operator):
    name = "grouped_gemm_glu"
    fields = fields.FIELDS
    sources = tuple(f"tuner.kernels.grouped.{name}" for name in ("hopper", "portable", "reference"))
    space_tested = True
    timed_scenarios = ("skewed", "even")
    checked_scenarios = ("ragged",)

    def normalize(self, problem: dict[str, Any]) -> None:
        fields.normalize(problem)

    def configs(self, bucket: Bucket, device: Device) -> Iterator[Config]:
        problem = bucket.upper
        yield from space.configs(problem, device)
        if device.is_cpu:
            yield from grid(impl=["torch"], method=["loop"], upcast=[True, False], chunk=[4096, 256, 32])
        # Elsewhere PyTorch's grouped product reads the offsets on the host, or refuses so many groups.
        native = device.arch == "sm_90a" and problem["dtype"] == "bf16" and problem["experts"] < 1024
        if problem["aligned"] and (device.is_cpu or native):
            yield {"impl": "torch", "method": "grouped"}
        yield from grid(impl=["torch"], method=["padded"], block=[128, 32, 8])

    def cost(self, config: Config, problem: Problem, device: Device) -> float:
        return (cost.hopper_us if config["impl"] == "cute" else cost.portable_us)(config, problem, device)

    def workload(self, device: Device) -> list[dict[str, int]]:
        if device.is_cpu:
            return [{"experts": 8, "k": 256, "n": 128, "rows": rows} for rows in (2, 32, 512)]
        return [
            {"experts": 128, "k": 2048, "n": 768, "rows": 8 * tokens} for tokens in (1, 16, 256, 2048, 16384)
        ]

    def case(self, problem: Problem, scenario: str, tensors: Tensors) -> Case:
        from tuner.kernels.grouped.inputs import glu_case, group_sizes

        sizes = group_sizes(problem["experts"], problem["rows"], scenario, tensors.generator("routing"))
        return glu_case(problem, sizes, tensors)

    def reference(self, problem: Problem, args: Mapping[str, Any]) -> Mapping[str, Any]:
        from tuner.kernels.grouped.reference import glu_reference

        return glu_reference(problem, args)

    def bind(self, config: Config, problem: Problem, device: Device, compiled: Any) -> Launch:
        from tuner.kernels.grouped import portable
        from tuner.kernels.grouped.hopper import launch

        if config["impl"] == "cute":
            return launch.bind(config, problem, device, compiled)
        return portable.bind(config, problem)

    def kernel(self, config: Config, problem: Problem, device: Device) -> CuteKernel | None:
        if config["impl"] != "cute":
            return None
        return CuteKernel.of(
            "tuner.kernels.grouped.hopper.kernel:build", **space.compile_params(config, problem)
        )

    def baseline(self, problem: Problem, device: Device) -> Launch | None:
        from tuner.kernels.grouped import portable

        return portable.stock(problem)


GROUPED_GEMM_GLU = GroupedGemmGlu()
