"""The products on the Hopper kernel."""

from collections.abc import Iterator
from typing import Any

from tuner.kernels.formats import FOR_WEIGHTS
from tuner.kernels.grouped.hopper import cost, fp8_cost, packed_cost, space
from tuner.kernels.grouped.hopper.traits import Traits
from tuner.kernels.grouped.kinds import DTYPES, SIXTEEN_BITS, WITH_WEIGHTS
from tuner.spec.config import Config
from tuner.spec.device import Device
from tuner.spec.implementation import CuteKernel, Implementation, Launch
from tuner.spec.problem import Bucket, Problem, Value
from tuner.spec.support import Limit, Support

# These multiples keep the start of the ups from falling inside a warpgroup's block of a scale.
_FP8_LIMITS = {
    "glu": (Limit("n", multiple=64, when={"layout": "halves"}),),
    "dglu": (Limit("n", multiple=128, when={"layout": "halves", "out_dtype": "e4m3"}),),
}
_FOUR_BITS: dict[str, tuple[Value, ...]] = {"w_dtype": FOR_WEIGHTS, "w_major": ("k",), "aligned": (True,)}


class Hopper(Implementation):
    name, space_tested = "cute", True

    def __init__(self, kind: str) -> None:
        self.kind, experts = kind, () if kind == "dense" else (Limit("experts", 32 * 32),)
        served = (
            Support("sm_90a", SIXTEEN_BITS, experts, ("w_dtype", "w_list") * (kind in WITH_WEIGHTS)),
            Support("sm_90a", ("e4m3",), experts + _FP8_LIMITS.get(kind, ())),
        )
        self.support = tuple(part for part in served if part.dtypes[0] in DTYPES[kind])
        if kind in ("glu", "plain"):
            self.support += (Support("sm_90a", SIXTEEN_BITS, experts, only=_FOUR_BITS),)

    def configs(self, bucket: Bucket, device: Device) -> Iterator[Config]:
        return space.configs(self.kind, bucket.upper, device)

    def cost(self, config: Config, problem: Problem, device: Device) -> float:
        model = fp8_cost if problem["dtype"] == "e4m3" else packed_cost if "w_dtype" in problem else cost
        return float(model.time_us(self.kind, config, problem, device))

    def is_interchangeable(self, problem: Problem) -> bool:
        """Every tile sums K in one order. Only a split of K and the sums of `dprob` follow the config."""
        return self.kind != "dense" and not problem.get("dprob")

    def kernel(self, config: Config, problem: Problem, device: Device) -> CuteKernel:
        params = space.compile_params(self.kind, config, problem)
        return CuteKernel.of("tuner.kernels.grouped.hopper.kernel:build", **params)

    def bind(self, config: Config, problem: Problem, device: Device, compiled: Any) -> Launch:
        from tuner.kernels.grouped.hopper import launch

        traits = Traits.of(**space.compile_params(self.kind, config, problem))
        return launch.bind(traits, config, problem, device, compiled)
