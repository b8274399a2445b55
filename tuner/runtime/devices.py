"""Describes the devices of this machine."""

from __future__ import annotations

import os
import platform
import re
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tuner.spec.device import Device
from tuner.spec.errors import InputError
from tuner.spec.gpus import KNOWN, arch_name, model_name, named, read_arch, slice_of
from tuner.spec.provenance import version

if TYPE_CHECKING:
    import torch

_AMD_DRIVER = Path("/dev/kfd")
_WHOLE_CARD = 0.75
"""A device with less than this share of its model's SMs is a partition."""


def describe(device: torch.device) -> Device:
    if device.type == "cpu":
        return _cpu()
    if device.type != "cuda":
        raise InputError(f"tensors on {device} are not supported: use the CPU, or a CUDA or ROCm GPU")
    import torch

    return _gpu(torch.cuda.current_device() if device.index is None else device.index)


def find_device(arch: str | None = None, gpu: str | None = None, *, may_load_torch: bool = True) -> Device:
    """The device that a lookup names, by default this machine's first GPU, or else its CPU.

    An architecture alone means this machine's device if it has one of that kind. NVML says what is here;
    PyTorch is asked only about a local device that NVML cannot describe exactly, such as one of AMD's.
    """
    if gpu:
        return _cpu() if arch in (None, "cpu") and model_name(gpu) == _cpu().name else named(arch, gpu)
    if arch and read_arch(arch) == "cpu":
        return _cpu()
    here, exact = _first_visible()
    if may_load_torch and not exact and (here.is_cpu or not arch):
        import torch

        here = _gpu(0) if torch.cuda.is_available() else _cpu()
    return named(arch, "") if arch and here.arch != read_arch(arch) else here


@cache
def _cpu() -> Device:
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        if match := re.search(r"^model name\s*:(.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            name = match[1]
    return Device("cpu", model_name(name), os.cpu_count() or 1)


@cache
def _gpu(index: int) -> Device:
    import torch

    return from_properties(torch.cuda.get_device_properties(index))


def from_properties(card: Any) -> Device:
    """A GPU as PyTorch reports it. Only a whole card of a measured model has measured rates."""
    name, cores = model_name(card.name), card.multi_processor_count
    # ROCm gives a major and a minor version too, but they are not CUDA's: an MI250X has 9.0, like an H100.
    if (target := getattr(card, "gcnArchName", "")).startswith("gfx"):
        arch, smem = read_arch(target), getattr(card, "shared_memory_per_block", 64 << 10)
    else:
        arch, smem = arch_name(card.major, card.minor), card.shared_memory_per_block_optin
    found = Device(arch, name, cores, smem, card.L2_cache_size)
    if (known := KNOWN.get(name.partition(" MIG ")[0])) is None:
        return found
    if name == known.name and cores >= _WHOLE_CARD * known.sm_count:
        return replace(known, arch=arch, sm_count=cores, smem_bytes=smem, l2_bytes=found.l2_bytes)
    if name == known.name:  # A partition, under a driver that gives it the whole card's name.
        name = f"{name} MIG {cores}sm"
    return replace(found, name=name, peak_bandwidth=slice_of(known, name, cores).peak_bandwidth)


@cache
def _first_visible() -> tuple[Device, bool]:
    """The first device by NVML, which unlike CUDA is safe before a fork, and whether that is certain."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    if first in ("", "-1") or version("torch").endswith("+cpu"):
        return _cpu(), True
    if "rocm" in version("torch"):
        return _cpu(), False
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return _cpu(), not _AMD_DRIVER.exists()
    try:
        cards = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        if not cards or (first.isdecimal() and int(first) >= len(cards)):
            return _cpu(), True
        card = cards[int(first) if first.isdecimal() else 0]
        arch = arch_name(*pynvml.nvmlDeviceGetCudaComputeCapability(card))
        device = named(arch, pynvml.nvmlDeviceGetName(card))
        # CUDA orders different models its own way, and a slice has fewer SMs than its card.
        alike = len({pynvml.nvmlDeviceGetName(card) for card in cards}) == 1
        return device, alike and device.name in KNOWN and not any(_is_sliced(pynvml, card) for card in cards)
    except pynvml.NVMLError:
        return _cpu(), False
    finally:
        pynvml.nvmlShutdown()


def _is_sliced(pynvml: Any, card: object) -> bool:
    try:
        return bool(pynvml.nvmlDeviceGetMigMode(card)[0])
    except pynvml.NVMLError_NotSupported:
        return False
