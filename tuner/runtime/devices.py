"""Describes the devices of this machine."""

from __future__ import annotations

import os
import platform
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

from tuner.spec.device import H100, Device

if TYPE_CHECKING:
    import torch


@cache
def describe(device: torch.device) -> Device:
    import torch

    if device.type == "cpu":
        return Device("cpu", platform.machine(), os.cpu_count() or 1)
    card = torch.cuda.get_device_properties(device)
    arch = f"sm_{card.major}{card.minor}{'a' if card.major >= 9 else ''}"
    name = card.name.removeprefix("NVIDIA ")
    found = Device(
        arch, name, card.multi_processor_count, card.shared_memory_per_block_optin, card.L2_cache_size
    )
    return replace(found, bandwidth=H100.bandwidth, flops=H100.flops) if name == H100.name else found
