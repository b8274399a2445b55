"""Programmatic dependent launch, on sm_90 and later: a kernel is scheduled while the one before it drains."""

from typing import Any

from tuner.spec.device import Device
from tuner.spec.support import capability

SIGNALLING_BLOCKS = 1024
"""How many of a grid's last blocks tell the next kernel that it may start. For the others, their exit does.

The GPU takes these signals one at a time, more slowly than small blocks finish.
"""


def has_pdl(device: Device) -> bool:
    return capability(device.arch) >= 90


def follow_previous_kernel(signals: Any = True) -> None:
    """For a short kernel to run before it touches memory: wait, and then let the next one be scheduled.

    Where `signals` is false, the next one waits for this one's end.
    """
    from cutlass import cute  # Cost models import this module, where there may be no compiler.

    from tuner.kernels.common.vectors import when

    cute.arch.griddepcontrol_wait()
    among_last = cute.arch.grid_dim()[0] - cute.arch.block_idx()[0] <= SIGNALLING_BLOCKS
    when(among_last & signals, cute.arch.griddepcontrol_launch_dependents)
