"""Estimates a config's time in microseconds. The constants were fitted to timings on an H100."""

import math

from tuner.kernels.common.pdl import SIGNALLING_BLOCKS
from tuner.kernels.rows.gpu.program import Program, ceil_div, row_words
from tuner.kernels.rows.variants import ITEMSIZE
from tuner.spec.config import Config
from tuner.spec.device import Device
from tuner.spec.problem import Problem

_LAUNCH_US = 4.9
_ISSUE_US = 3.6e-5
"""The time for an SM to issue one instruction of one warp."""
_BLOCK_US = 6.2e-4
"""The time for the whole GPU to start one block, or to take one block's signal to the next kernel."""
_L1_BYTE_US, _L2_BYTE_US = 2.2e-6, 4.3e-6
_L1_BYTES = 150e3
_SHARPNESS = 1.4
"""Limits combine as a p-norm with this p. As near ones add to the largest, each is set below its time."""


def _instructions(program: Program) -> float:
    """The instructions that one thread runs."""
    aligned = program.alignment == "aligned"
    numbers, per_value = {
        "rms": (1, 5.5 + 3 * program.add),
        "softmax": (2, 10.5 if program.stays_packed else 7.5),
        "layer": (3, 9.5),
    }[program.statistic]
    row_warps = max(1, program.thr_n // 32) * program.cluster
    shuffles = min(32, program.thr_n).bit_length() + min(32, row_warps).bit_length() - 2
    per_row = 20 + numbers * (2.5 * shuffles + 4 * (row_warps > 1) + 3 * (row_warps // 32))
    per_vector = program.val_m * (2 + per_value * program.vec) + program.weight_words * (2 if aligned else 3)
    per_edge = (3.3 if aligned else 11) * (1 + program.val_m / 2)
    per_chunk = program.val_n * per_vector + sum(map(program.at_edge, range(program.val_n))) * per_edge
    return 40 + program.val_m * per_row + program.chunks * per_chunk


def _registers(program: Program, words: int) -> float:
    """The registers that one thread needs, when a vector of a row is read into so many `words`."""
    held = words if program.stays_packed else max(words, program.vec)
    edges = sum(map(program.at_edge, range(program.val_n))) * (program.alignment != "aligned")
    weights = min(program.val_n, program.weights_ahead + 1) * program.weight_words
    per_row = 4 + 1.05 * program.val_n * held + 0.2 * edges * program.vec
    return 12.8 + program.val_m * per_row + 0.88 * weights


def _life_us(program: Program, words: int, instructions: float) -> float:
    """A block's time on an SM: reading its rows, arithmetic, and meeting the others."""
    warps = program.threads / 32
    read = 4 * words * program.val_m * program.val_n * program.chunks * program.threads
    cluster = 0.19 * math.log2(program.cluster) + 0.7 * (program.cluster == 16)
    return 6.2e-6 * read + (0.0016 + 2.6e-5 * warps) * instructions + 3e-4 * program.thr_n + cluster


def _weights_us(program: Program) -> float:
    """One thread's share of the SM's time for reading weights."""
    cached = program.cluster == 1 and 4 * program.weight_words * program.max_cols / program.vec < _L1_BYTES
    return (
        4 * program.weight_words * program.chunks * program.val_n * (_L1_BYTE_US if cached else _L2_BYTE_US)
    )


def reduction_us(program: Program, problem: Problem, device: Device) -> float:
    """The limits are memory, instruction issue, weight traffic, the blocks' lifetimes, and their number."""
    rows, size = max(1, problem["rows"]), ITEMSIZE[problem["dtype"]]
    read = rows * problem["cols"] * size * (1 + program.add)
    written = rows * problem["cols"] * ((1 if program.quant else size) + size * program.add)
    words = row_words(program, program.dtype, program.vec, program.alignment)
    instructions, registers = _instructions(program), _registers(program, words)
    life = _life_us(program, words, instructions)
    spills = max(1.0, registers * program.threads / 65536) ** 3
    resident = max(1, min(32, 2048 // program.threads, 8192 // (program.threads * math.ceil(registers / 8))))
    blocks = program.blocks(rows)
    turns = ceil_div(blocks, device.sm_count)  # blocks that the busiest SM runs
    waves = 0.26 * turns / resident + 0.74 * ceil_div(turns, resident)  # a part of a wave is nearly a whole
    gapped = program.vec * ITEMSIZE[problem.get("weight_dtype", "bf16")] > 16
    limits = (
        0.74 * device.memory_us(read * min(2, program.chunks) + written),
        turns * program.threads / 32 * instructions * spills * _ISSUE_US,
        turns * program.threads * _weights_us(program) * (2 if gapped else 1),
        (waves - 0.3) * life,
    )
    # Short runs of an unaligned row end in the middle of sectors.
    waste = 0.02 * (program.vec * size < 16) + 12 * (program.peel > 1) / (program.thr_n * program.vec * size)
    busy = sum(limit**_SHARPNESS for limit in limits) ** (1 / _SHARPNESS) * (1 + waste)
    return _LAUNCH_US + 0.6 * life + max(busy, (blocks + min(blocks, SIGNALLING_BLOCKS)) * _BLOCK_US)


def pointwise_us(config: Config, problem: Problem, device: Device) -> float:
    """A thread does best with 16 bytes of each tensor: with fewer, too little is in flight."""
    size = ITEMSIZE[problem["dtype"]]
    moved = 2 * problem["rows"] * problem["cols"] * size
    share = config["vec"] * config["val_n"] * size / 16
    waste = max(0.2 * (1 - share), 0.005 * share)
    return _LAUNCH_US + 0.3 * config["val_n"] + device.memory_us(moved) * (1 + waste)
