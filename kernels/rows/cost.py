"""Estimates a config's time in microseconds. The constants were fitted to timings on an H100."""

from tuner.kernels.rows import space
from tuner.kernels.rows.gpu.tiling import Tiling, ceil_div
from tuner.kernels.rows.variants import ITEMSIZE, Variant
from tuner.spec.config import Config
from tuner.spec.device import H100, Device
from tuner.spec.problem import Problem

_LAUNCH_US = 4.0
P = {
    "issue": 0.00011,
    "life": 0.24,
    "life_i": 0.0035,
    "cluster": 0.079,
    "wround": 0.052,
    "l2": 1.3e-05,
    "l1": 8.5e-06,
    "block": 0.002,
    "sync": 0.019,
    "norm": 2.9,
    "tail": 0.55,
    "regs": 25.0,
    "rowregs": 1.6,
    "launch": 5.0,
    "edge": 37.0,
    "half": 0.0061,
    "wregs": 1.3,
}


def _memory_us(size: float, device: Device) -> float:
    bandwidth = device.bandwidth or (
        1e10 if device.is_cpu else H100.bandwidth * device.sm_count / H100.sm_count
    )
    return 1e6 * size / bandwidth


def _portable_us(size: float, device: Device) -> float:
    """Several launches and passes. All portable configs tie, and so rank in the order listed."""
    return 5 * _LAUNCH_US + 8 * _memory_us(size, device)


def _instructions(variant: Variant, tiling: Tiling, packed: bool, weight_words: int) -> float:
    """What one thread runs, as counted in the assembly."""
    numbers = {"rms": 1, "softmax": 2, "layer": 3}[variant.statistic]
    per_value = {"rms": 5.5, "softmax": 10.5 if packed else 7.5, "layer": 9.5}[
        variant.statistic
    ] + 3 * variant.add
    senders = max(1, tiling.thr_n // 32) * tiling.cluster
    shuffles = min(32, tiling.thr_n).bit_length() + min(32, senders).bit_length() - 2
    per_row = 20 + numbers * (2.5 * shuffles + 4 * (senders > 1) + 3 * (senders // 32))
    per_vector = tiling.val_m * (2 + per_value * tiling.vec) + weight_words * (2 if tiling.peel == 1 else 3)
    edges = sum(map(tiling.at_edge, range(tiling.val_n))) * (0.3 if tiling.peel == 1 else 1)
    return (
        40
        + tiling.val_m * per_row
        + tiling.chunks * (tiling.val_n * per_vector + edges * P["edge"] * (1 + tiling.val_m / 2))
    )


def reduction_us(variant: Variant, config: Config, problem: Problem, device: Device) -> float:
    """A smooth maximum of four limits: memory, instruction issue, weight traffic, and blocks' latency."""
    rows, cols, size = max(1, problem["rows"]), problem["cols"], ITEMSIZE[problem["dtype"]]
    read, written = size * (1 + variant.add), (1 if variant.quant else size) + size * variant.add
    if config["impl"] != "cute":
        return _portable_us(rows * cols * (read + written), device)
    tiling, packed = space.tiling_of(config, problem), space.stays_packed(variant, config, problem)
    weight_words, ahead = (
        space.weight_words(variant, problem, tiling.vec),
        space.weights_ahead(variant, config, problem),
    )
    instructions = _instructions(variant, tiling, packed, weight_words)

    held = max(space.row_words(variant, problem, tiling.vec), tiling.vec * (not packed))
    registers = (
        P["regs"] + tiling.val_m * (P["rowregs"] + tiling.val_n * held) + P["wregs"] * ahead * weight_words
    )
    spills = max(1.0, registers * tiling.threads / 65536) ** 3
    resident = max(1, min(32, 2048 // tiling.threads, int(8192 // (tiling.threads * -(-registers // 8)))))
    turns = ceil_div(tiling.blocks(rows), device.sm_count)  # blocks that the busiest SM runs

    waits = tiling.chunks * (2 * (tiling.chunks > 1) + bool(weight_words) * (tiling.val_n - ahead) / ahead)
    life = (
        P["life_i"] * instructions
        + P["wround"] * waits
        + P["cluster"] * (tiling.cluster.bit_length() - 1)
        + P["sync"] * tiling.thr_n / 32
    )
    weight_bytes = turns * tiling.threads * tiling.chunks * tiling.val_n * 4 * weight_words
    in_l1 = tiling.cluster == 1 and cols * 4 * weight_words / tiling.vec < 150e3
    limits = (
        _memory_us(rows * cols * (read * min(2, tiling.chunks) + written), device),
        P["issue"] * turns * tiling.threads / 32 * instructions * spills,
        weight_bytes * P["l1" if in_l1 else "l2"],
        max(0, turns / resident - 1) * (P["life"] + life),
        turns * P["block"] * (1 + tiling.cluster / 4 * (tiling.cluster > 1)),
    )
    return (
        P["launch"]
        + P["tail"] * life
        + sum(limit ** P["norm"] for limit in limits) ** (1 / P["norm"])
        * (1 + P["half"] * (tiling.vec * size < 16))
    )


def pointwise_us(config: Config, problem: Problem, device: Device) -> float:
    """A thread does best with 16 bytes of each tensor: with fewer, too little is in flight."""
    size = ITEMSIZE[problem["dtype"]]
    moved = 2 * problem["rows"] * problem["cols"] * size
    if config["impl"] != "cute":
        return _portable_us(moved, device)
    share = config["vec"] * config["val_n"] * size / 16
    return (
        _LAUNCH_US
        + 0.3 * config["val_n"]
        + _memory_us(moved, device) * (1 + max(0.2 * (1 - share), 0.005 * share))
    )
