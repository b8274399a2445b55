"""Fills the kernel cache on all cores, so that a benchmark does not compile one kernel after another."""

from collections.abc import Iterable

from tuner.measure.compiler import Binary, CompilePool
from tuner.spec.config import Config
from tuner.spec.device import Device
from tuner.spec.operator import Operator
from tuner.spec.problem import Problem


def compile_all(wanted: Iterable[tuple[Operator, Config, Problem]], device: Device) -> None:
    """A kernel that fails here fails again, with its whole error, where it is used."""
    binaries = [Binary.of(*one, device) for one in wanted]
    with CompilePool(timeout=600) as pool:
        for binary in binaries:
            pool.request(binary)
        for binary in binaries:
            pool.finish(binary)
