"""Estimates a config's time in microseconds. The cheapest config is the heuristic's choice."""

from math import ceil

from tuner.kernels.grouped.estimates import blend, expert_classes
from tuner.kernels.grouped.kinds import EPILOGUE_VALUES, live_rows, weight_rows
from tuner.kernels.grouped.triton.plan import (
    is_widened,
    quantises_later,
    resident_blocks,
    shared_bytes,
    value_bytes,
)
from tuner.spec.config import Config
from tuner.spec.device import Device
from tuner.spec.problem import Problem
from tuner.spec.support import capability

_FLOPS = {80: 2.2e6, 90: 5.5e6, 100: 9e6, 103: 9e6, 107: 9e6}
_OTHER_FLOPS = 1.5e6
"""The 16-bit operations of one multiprocessor in a microsecond. Only Hopper's were measured."""
_ON_HOPPER = 4.0
"""This model and the Hopper kernel's are too rough to compare, so this factor ranks that kernel first."""
_WIDENED_VALUES = 4e4
"""The values that one multiprocessor widens in a microsecond, going by the count of instructions."""

# Fitted to recordings on Hopper.
_LAUNCH_US = 5.2
_L2_BYTES = 78000.0
"""The bytes that reach one multiprocessor in a microsecond."""
_LOAD_POWER = 0.0048
"""Loads that the arithmetic hides still draw power, and so lower the clock."""
_FP8_TIME = 0.8
"""FP8's time over that of 16 bits. Scaling each block of K takes most of what it would save."""
_LATENCY_US = 1.7
_STEP_US = 0.027
"""What a block's step along K takes beyond its arithmetic."""
_PROLOGUE_US = 1.8
_EPILOGUE_US = 2.8e-05
"""The time to store one value."""
_SHALLOW = 6.1
"""A stage of b bytes to a row adds this over b to the time, as a share, since memory prefers long runs."""
_NARROW = 1.8
"""A tile of n weight rows likewise adds this over n, since a narrow one reads x again and again."""
_RING_US = 0.013
"""For each KiB of shared memory: a block starts later with more loads queued ahead of its first."""
_TMA_GAIN = 0.043
_SECOND_PASS_US = 1.1


def time_us(kind: str, config: Config, problem: Problem, device: Device) -> float:
    tile_m, tile_n, (size, w_size) = config["tile_m"], config["tile_n"], value_bytes(problem)
    widened = is_widened(problem, device)
    experts, rows, n, depth = problem["experts"], live_rows(problem), problem["n"], problem["k"]
    if kind == "wgrad":
        classes, n, depth = [(experts, ceil(n / tile_m), n)], depth, rows / experts + config["tile_k"] / 2
    else:
        classes, n = expert_classes(experts, rows, tile_m), weight_rows(kind, problem)
    parts = config.get("parts", 1)
    columns, steps = ceil(n / tile_n / parts), parts * ceil(depth / config["tile_k"])
    row_tiles = sum(count * tiles for count, tiles, _ in classes)
    active, live = sum(count for count, _, _ in classes), sum(count * each for count, _, each in classes)
    height = tile_m * (1 - config["short_tiles"] * active / row_tiles / 4)
    results = live * n * EPILOGUE_VALUES[kind]

    # A multiprocessor holds several blocks, which hide one another's waits.
    share = row_tiles * columns / device.sm_count
    waves = max(1, share / resident_blocks(config, problem, device))
    flops = _FLOPS.get(capability(device.arch), _OTHER_FLOPS) / (_FP8_TIME if size < 2 and not widened else 1)
    tile_us = 2 * height * tile_n * steps * config["tile_k"] / flops
    tile_us += widened * (tile_n + height * (size < 2)) * steps * config["tile_k"] / _WIDENED_VALUES
    loads_us = max(1, share) * (live / row_tiles * size + tile_n * w_size) * parts * depth / _L2_BYTES
    loop_us = max(tile_us + steps * _STEP_US, steps * _LATENCY_US / (config["stages"] - 1))
    epilogue_us = _EPILOGUE_US * height * tile_n * max(1, EPILOGUE_VALUES[kind])
    total = blend(
        device.memory_us((w_size * active * n + size * live) * depth + 2 * results),
        max(1, share) * tile_us + _LOAD_POWER * loads_us,
        loads_us,
        (waves if waves > 2 else ceil(waves)) * (parts * (_PROLOGUE_US + epilogue_us) + loop_us),
    )
    total *= 1 + _SHALLOW / (w_size * config["tile_k"]) + _NARROW / tile_n - _TMA_GAIN * config["tma"]
    total += _RING_US * shared_bytes(config, problem, device) / 1024
    if quantises_later(kind, config, problem):
        total += _SECOND_PASS_US + device.memory_us(6 * results)
    margin = _ON_HOPPER if device.arch == "sm_90a" and "impl" not in problem else 1
    return margin * (_LAUNCH_US + total)
