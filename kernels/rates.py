"""The memory bandwidth that the cost models assume."""

from tuner.spec.device import H100, Device


def bandwidth(device: Device) -> float:
    """Bytes per second. A GPU whose rate is unknown is taken for an H100."""
    return 1e10 if device.is_cpu else device.bandwidth or H100.bandwidth
