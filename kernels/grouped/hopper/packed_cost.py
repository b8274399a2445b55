"""Estimates the time of a config on 4-bit weights in microseconds, from waves of tiles as `cost` does.

Widening adds to the time of the WGMMAs, so even few rows keep a multiprocessor busy, and an idle one counts.
"""

from math import ceil

from tuner.kernels.grouped.estimates import blend, expert_classes, likely_waves
from tuner.kernels.grouped.hopper.parts import BOX
from tuner.kernels.grouped.hopper.space import geometry
from tuner.kernels.grouped.kinds import EPILOGUE_VALUES
from tuner.spec.config import Config
from tuner.spec.device import Device
from tuner.spec.problem import Problem

# Fitted to recordings on an H100. Times are nanoseconds of one multiprocessor.
_LAUNCH_US = 6.5
_RING_US = 0.004
"""For each KiB of the ring: a short call is slower with more loads queued than it needs."""
_WIDEN_NS = 44.0
"""For a box: 64 repacked weight rows, 64 deep."""
_PICK_NS = 21.0
"""What a checkpoint's order adds to that."""
_SHARED_ROW_NS = 0.65
_ROW_NS = 1.2
"""What a row of x adds to a box's time, and what it takes in tall tiles, which meet the power limit."""
_WAIT_NS = 38.0
_ALONE = 2.2
"""A warpgroup's wait for a k-block's WGMMAs, and how much slower its own work is when no other fills gaps."""
_STAGE_NS = 160.0
"""For a stage's barriers and scales."""
_GATHER_NS = 0.39
"""For the producer to copy a row of x, 64 deep."""
_LATENCY_NS = 1200.0
_TILE_NS = 350.0
_EPILOGUE_NS = 3.8
"""For one row against 128 weight rows."""
_TAIL = 0.69
"""The share of a tile's time for which a block ends after the others."""
_WEIGHT_BYTES = 0.55
"""With its share of the scales."""
_COUNTER_US = 1.5
_COUNTER_GAIN = 0.037
"""What a `dynamic` config's further launch takes, and the share of time that it saves."""


def _tile_ns(kind: str, config: Config, problem: Problem, rows: float) -> float:
    boxes, k_blocks = config["tile_n"] // BOX, config["tile_k"] // 64
    height = min(rows + 8, config["tile_m"])
    widen_ns = _WIDEN_NS + _PICK_NS * ("w_repacked" not in problem)
    busy_ns = boxes * blend(widen_ns + _SHARED_ROW_NS * height, _ROW_NS * height)
    serial_ns = _WAIT_NS + _ALONE * busy_ns / config["warpgroups"]
    busy_ns += _STAGE_NS / k_blocks + _GATHER_NS * height * problem["gather"]
    k_block_ns = blend(busy_ns, serial_ns, _LATENCY_NS / ((config["stages"] - 1) * k_blocks))
    half = max(k_blocks // 2, 1)  # Of a last stage, only one half is multiplied if that covers K.
    epilogue_ns = _TILE_NS + _EPILOGUE_NS * height * boxes / 2 * EPILOGUE_VALUES[kind]
    return float(ceil(problem["k"] / (64 * half)) * half * k_block_ns + epilogue_ns)


def time_us(kind: str, config: Config, problem: Problem, device: Device) -> float:
    groups, all_rows, k, weight_rows = geometry(kind, problem)
    columns = ceil(weight_rows / config["tile_n"])
    tiles = work_ns = moved = 0.0
    for count, row_tiles, rows in expert_classes(groups, all_rows, config["tile_m"]):
        tiles += count * row_tiles * columns
        work_ns += count * row_tiles * columns * _tile_ns(kind, config, problem, rows / row_tiles)
        moved += count * (
            _WEIGHT_BYTES * weight_rows * k + 2 * rows * (k + EPILOGUE_VALUES[kind] * weight_rows)
        )
    waves, tile_us = likely_waves(tiles, device.sm_count, all_rows / groups), work_ns / tiles / 1000
    loop_us = blend(waves * tile_us, device.memory_us(moved)) + _TAIL * tile_us
    if config.get("dynamic"):
        loop_us = loop_us * (1 - _COUNTER_GAIN) + _COUNTER_US
    ring_kib = config["stages"] * config["tile_k"] * (2 * config["tile_m"] + config["tile_n"] / 2) / 1024
    return float(_LAUNCH_US + _RING_US * ring_kib + loop_us)
