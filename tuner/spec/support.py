"""What one implementation of an operator serves."""

from collections.abc import Callable
from dataclasses import dataclass

from tuner.spec.device import Device
from tuner.spec.problem import Problem


def capability(arch: str) -> int:
    """90 for sm_90a, and 0 for a CPU."""
    return int("0" + "".join(filter(str.isdigit, arch)))


@dataclass(frozen=True)
class Support:
    impl: str
    arch: str = "any"
    """One architecture, or with a plus all from that one on, as in `sm_80+`."""
    dtypes: tuple[str, ...] = ()
    """The values of the field `dtype`; none for all."""
    limits: str = ""
    """What `within` tests, in words."""
    within: Callable[[Problem], bool] | None = None

    def runs_on(self, device: Device) -> bool:
        if self.arch.endswith("+"):
            return capability(device.arch) >= capability(self.arch)
        return self.arch in ("any", device.arch)

    def serves(self, problem: Problem, device: Device) -> bool:
        """`problem` is the upper edge of a bucket."""
        return (
            self.runs_on(device)
            and (not self.dtypes or problem["dtype"] in self.dtypes)
            and (self.within is None or self.within(problem))
        )
