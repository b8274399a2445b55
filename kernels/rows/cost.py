"""Estimates a config's time in microseconds. The constants were fitted to timings on an H100."""

import math
from dataclasses import dataclass

from tuner.kernels.rows import space
from tuner.kernels.rows.gpu.tiling import SIGNALLING_BLOCKS, Tiling, ceil_div
from tuner.kernels.rows.variants import ITEMSIZE, Variant
from tuner.spec.config import Config
from tuner.spec.device import Device
from tuner.spec.problem import Problem

_LAUNCH_US = 4.9
_ISSUE_US = 3.6e-5
"""For an SM to issue one instruction of one warp."""
_BLOCK_US = 6.2e-4
"""For the whole GPU to start one block, or to take one block's signal to the next kernel."""
_L1_BYTE_US, _L2_BYTE_US = 2.2e-6, 4.3e-6
_L1_BYTES = 150e3
_SHARPNESS = 1.4
"""Limits combine as this norm: the largest rules, and near ones add to it. So each is set low."""


def _portable_us(size: float, device: Device) -> float:
    """Several launches and passes. All portable configs tie, and so rank in the order listed."""
    return 5 * _LAUNCH_US + 8 * device.memory_us(size)


@dataclass(frozen=True)
class _Thread:
    """What one thread of the reduction kernel needs."""

    variant: Variant
    tiling: Tiling
    packed: bool
    row_words: int
    weight_words: int
    ahead: int

    def instructions(self) -> float:
        tiling, aligned = self.tiling, self.tiling.alignment == "aligned"
        numbers, per_value = {
            "rms": (1, 5.5 + 3 * self.variant.add),
            "softmax": (2, 10.5 if self.packed else 7.5),
            "layer": (3, 9.5),
        }[self.variant.statistic]
        senders = max(1, tiling.thr_n // 32) * tiling.cluster
        shuffles = min(32, tiling.thr_n).bit_length() + min(32, senders).bit_length() - 2
        per_row = 20 + numbers * (2.5 * shuffles + 4 * (senders > 1) + 3 * (senders // 32))
        per_vector = tiling.val_m * (2 + per_value * tiling.vec) + self.weight_words * (2 if aligned else 3)
        per_edge = (3.3 if aligned else 11) * (1 + tiling.val_m / 2)
        per_chunk = tiling.val_n * per_vector + sum(map(tiling.at_edge, range(tiling.val_n))) * per_edge
        return 40 + tiling.val_m * per_row + tiling.chunks * per_chunk

    def registers(self) -> float:
        tiling = self.tiling
        held = self.row_words if self.packed else max(self.row_words, tiling.vec)
        edges = sum(map(tiling.at_edge, range(tiling.val_n))) * (tiling.alignment != "aligned")
        weights = min(tiling.val_n, self.ahead + 1) * self.weight_words
        per_row = 4 + 1.05 * tiling.val_n * held + 0.2 * edges * tiling.vec
        return 12.8 + tiling.val_m * per_row + 0.88 * weights

    def life_us(self, instructions: float) -> float:
        """Its block's time on an SM: reading its rows, arithmetic, and meeting the others."""
        tiling, warps = self.tiling, self.tiling.threads / 32
        read = 4 * self.row_words * tiling.val_m * tiling.val_n * tiling.chunks * tiling.threads
        cluster = 0.19 * math.log2(tiling.cluster) + 0.7 * (tiling.cluster == 16)
        return 6.2e-6 * read + (0.0016 + 2.6e-5 * warps) * instructions + 3e-4 * tiling.thr_n + cluster

    def weights_us(self) -> float:
        """Its share of the SM's time for reading weights."""
        tiling = self.tiling
        cached = tiling.cluster == 1 and 4 * self.weight_words * tiling.cols / tiling.vec < _L1_BYTES
        return 4 * self.weight_words * tiling.chunks * tiling.val_n * (_L1_BYTE_US if cached else _L2_BYTE_US)


def reduction_us(variant: Variant, config: Config, problem: Problem, device: Device) -> float:
    """The limits are memory, instruction issue, weight traffic, the blocks' lifetimes, and their number."""
    rows, size = max(1, problem["rows"]), ITEMSIZE[problem["dtype"]]
    read = rows * problem["cols"] * size * (1 + variant.add)
    written = rows * problem["cols"] * ((1 if variant.quant else size) + size * variant.add)
    if config["impl"] != "cute":
        return _portable_us(read + written, device)
    tiling = space.tiling_of(config, problem)
    thread = _Thread(
        variant,
        tiling,
        space.stays_packed(variant, config, problem),
        space.row_words(variant, problem, tiling.vec),
        space.weight_words(variant, problem, tiling.vec),
        space.weights_ahead(variant, config, problem),
    )
    instructions, registers = thread.instructions(), thread.registers()
    life = thread.life_us(instructions)
    spills = max(1.0, registers * tiling.threads / 65536) ** 3
    resident = max(1, min(32, 2048 // tiling.threads, 8192 // (tiling.threads * math.ceil(registers / 8))))
    blocks = tiling.blocks(rows)
    turns = ceil_div(blocks, device.sm_count)  # blocks that the busiest SM runs
    waves = 0.26 * turns / resident + 0.74 * ceil_div(turns, resident)  # a part of a wave is nearly a whole
    gapped = tiling.vec * ITEMSIZE[problem.get("weight_dtype", "bf16")] > 16
    limits = (
        0.74 * device.memory_us(read * min(2, tiling.chunks) + written),
        turns * tiling.threads / 32 * instructions * spills * _ISSUE_US,
        turns * tiling.threads * thread.weights_us() * (2 if gapped else 1),
        (waves - 0.3) * life,
    )
    # Short runs of an unaligned row end in the middle of sectors.
    waste = 0.02 * (tiling.vec * size < 16) + 12 * (tiling.peel > 1) / (tiling.thr_n * tiling.vec * size)
    busy = sum(limit**_SHARPNESS for limit in limits) ** (1 / _SHARPNESS) * (1 + waste)
    return _LAUNCH_US + 0.6 * life + max(busy, (blocks + min(blocks, SIGNALLING_BLOCKS)) * _BLOCK_US)


def pointwise_us(config: Config, problem: Problem, device: Device) -> float:
    """A thread does best with 16 bytes of each tensor: with fewer, too little is in flight."""
    size = ITEMSIZE[problem["dtype"]]
    moved = 2 * problem["rows"] * problem["cols"] * size
    if config["impl"] != "cute":
        return _portable_us(moved, device)
    share = config["vec"] * config["val_n"] * size / 16
    waste = max(0.2 * (1 - share), 0.005 * share)
    return _LAUNCH_US + 0.3 * config["val_n"] + device.memory_us(moved) * (1 + waste)
