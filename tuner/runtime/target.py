"""What decides where a compiled kernel can run, besides the GPU: the host's CPU and CUDA's version."""

import ctypes
import os
import platform
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from tuner.spec import loaded
from tuner.spec.code import importing

_BASELINES = {"x86_64": ("x86-64", "+sse2")}
"""For a kind of host: the CPU and the features, in LLVM's words, that every such machine has."""


@cache
def instruction_set() -> str:
    """That of a kernel's host code: the baseline where there is one, and else all that this CPU has."""
    machine = platform.machine()
    if machine in _BASELINES:
        return " ".join(_BASELINES[machine])
    with suppress(OSError):
        description = Path("/proc/cpuinfo").read_text()
        if found := re.search(r"^(?:flags|Features)\s*:(.*)$", description, re.MULTILINE):
            return machine + found[1]
    return f"{machine} {platform.node()}"


def keep_to_baseline(module: Any) -> None:
    """Mark the host functions of an MLIR module. Left alone, the compiler uses all that this CPU has."""
    from cutlass._mlir import ir

    if platform.machine() not in _BASELINES:
        return
    cpu, features = _BASELINES[platform.machine()]
    with module.context:
        for function in (one for one in module.body.operations if one.operation.name == "llvm.func"):
            attributes = function.operation.attributes
            attributes["target_cpu"] = ir.StringAttr.get(cpu)
            attributes["target_features"] = ir.Attribute.parse(f'#llvm.target_features<["{features}"]>')


@cache
def cuda_flavour() -> int | None:
    """The major version of CUDA that the compiler builds for, found without importing it.

    It takes the newest of its installed builds that the driver supports, or with no driver of them all.
    """
    with importing:
        package = loaded.find("cutlass._mlir._mlir_libs")
    files = [name for folder in (package.folders if package else ()) for name in os.listdir(folder)]
    installed = [int(found[1]) for name in files if (found := re.match(r"_cutlass_ir\.cu(\d+)\.", name))]
    driver = driver_major()
    return max((major for major in installed if driver is None or major <= driver), default=driver)


def driver_major() -> int | None:
    """This call does not start CUDA, so it is safe before a fork."""
    version = ctypes.c_int()
    with suppress(OSError, AttributeError):
        if ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version)) == 0:
            return version.value // 1000
    return None
