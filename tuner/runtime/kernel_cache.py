"""Compiled kernels: object files on disk, and a bounded cache of loaded ones in memory."""

import hashlib
import os
from functools import lru_cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from filelock import FileLock

from tuner.spec.config import Config, config_key
from tuner.spec.device import Device
from tuner.spec.operator import CuteKernel, Launch, Operator
from tuner.spec.problem import Problem
from tuner.spec.provenance import source_hash, version
from tuner.spec.settings import cache_dir


def build(op: Operator, config: Config, problem: Problem, device: Device) -> Launch:
    """The config as a callable, compiling its kernel if the cache lacks it."""
    kernel = op.kernel(config, problem, device)
    return op.bind(config, problem, device, kernel and _load(compile_kernel(op, kernel, device.arch)))


def object_path(op: Operator, kernel: CuteKernel, arch: str) -> Path:
    parts = (source_hash(op), kernel.builder, config_key(dict(kernel.params)), version("nvidia-cutlass-dsl"))
    return cache_dir() / "kernels" / arch / f"k{hashlib.sha256('|'.join(parts).encode()).hexdigest()[:32]}.o"


def compile_kernel(op: Operator, kernel: CuteKernel, arch: str) -> Path:
    """Make sure that the kernel's object file exists. This needs no GPU."""
    path = object_path(op, kernel, arch)
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            from cutlass import cute

            function, args = resolve_name(kernel.builder)(**dict(kernel.params))
            compiled = cute.compile(function, *args, options=f"--enable-tvm-ffi --gpu-arch {arch}")
            partial = path.with_suffix(".part")
            compiled.export_to_c(str(partial), function_name=path.stem)
            os.replace(partial, path)
    return path


@lru_cache(maxsize=512)
def _load(path: Path) -> Any:
    from cutlass import cute

    return cute.runtime.load_module(str(path), enable_tvm_ffi=True)[path.stem]
