"""What the engine and the cost models know of a device."""

from dataclasses import dataclass

_ACHIEVABLE = 0.9
"""The share of the datasheet's bandwidth that the measured GPUs reach."""


@dataclass(frozen=True)
class Work:
    """The least that a call must move through memory, and compute on the matrix units."""

    bytes: float
    flops: float = 0.0
    bits: int = 16
    """Of the matrix units' operands: with 8, they work twice as fast."""


@dataclass(frozen=True)
class Device:
    arch: str
    """The compiler's target, such as `sm_90a` or `gfx942`, or `cpu`."""
    name: str
    """The model: winners are stored under it."""
    sm_count: int
    """Multiprocessors, an AMD GPU's compute units, or a CPU's cores."""
    smem_bytes: int = 0
    """The most shared memory that one block may use."""
    l2_bytes: int = 0
    bandwidth: float = 0.0
    """Achievable bytes per second; 0 where unknown."""
    flops: float = 0.0
    """Achievable dense 16-bit operations per second; 0 where unknown."""
    peak_bandwidth: float = 0.0
    """Bytes per second by the datasheet; 0 where unknown. It serves guesses, and never a floor."""

    @property
    def is_cpu(self) -> bool:
        return self.arch == "cpu"

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    def memory_us(self, size: float) -> float:
        """For cost models: the time to move this many bytes, at a guessed rate where none is known."""
        guess = 1e10 if self.is_cpu else H100.bandwidth * self.sm_count / H100.sm_count
        return 1e6 * size / (self.bandwidth or _ACHIEVABLE * self.peak_bandwidth or guess)

    def floor_us(self, work: Work) -> float | None:
        """The time that no implementation beats by much, where this device's two rates are known."""
        if not (self.bandwidth and self.flops):
            return None
        return 1e6 * max(work.bytes / self.bandwidth, work.flops * work.bits / 16 / self.flops)


H100 = Device(
    arch="sm_90a",
    name="H100 80GB HBM3",
    sm_count=132,
    smem_bytes=227 << 10,
    l2_bytes=50 << 20,
    bandwidth=3.1e12,
    flops=795e12,
    peak_bandwidth=3350e9,
)
