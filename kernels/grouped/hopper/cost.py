"""Estimates a config's time in microseconds. The cheapest config is the heuristic's choice.

It assumes a log-normal router, and adds up waves of tiles, each limited by arithmetic, L2 or memory.
"""

from math import ceil

from tuner.kernels.grouped.estimates import blend, expert_classes
from tuner.kernels.grouped.hopper.space import geometry
from tuner.kernels.grouped.kinds import EPILOGUE_VALUES
from tuner.spec.config import Config
from tuner.spec.device import Device
from tuner.spec.problem import Problem

# Fitted to exhaustive recordings on an H100. Times are nanoseconds of one multiprocessor.
_LAUNCH_US = 6.0
_CLUSTER_US = 0.5
_RING_US = 0.01
"""For each KiB of the ring: a short call is slower with more loads queued than it needs, if it runs alone."""
_MMA_NS = 1.06
"""For one row of x against 64 weight rows, 64 deep, at the clock of sustained load."""
_LOAD_NS = 1.7
"""For 128 bytes from L2."""
_MULTICAST = 0.72
"""What a load that the cluster shares costs each block, against one of its own, unless rows are gathered."""
_LOAD_POWER = 0.12
"""Loads that the arithmetic hides still draw power, and so lower the clock."""
_LATENCY_NS = 1000.0
_STALL = 0.8
"""The share of time lost to late loads, with one stage in flight."""
_EPILOGUE_NS = 11.0
"""For one row against 128 weight rows."""
_TAIL = 0.18
"""The share of a tile's time for which a block ends after the others."""

_COUNTER_US = 1.5
"""The launch that clears the counter of a `dynamic` config."""
_COUNTER_GAIN = {"wgrad": 0.12, "dglu": 0.04}
_COOPERATIVE_COUNTER_GAIN = 0.03
"""The share of time that it saves. In the other products it saves none with `pingpong`."""
_COUNTER_WRITE_GAIN = 0.028
"""It also saves this share of the time that writing the result takes, as blocks write at unequal speeds."""
_SPLIT_US = 5.0
"""The two launches that sum the segments."""


def time_us(kind: str, config: Config, problem: Problem, device: Device) -> float:
    tile_n, tile_k, (cluster_m, cluster_n) = config["tile_n"], config["tile_k"], config["cluster"]
    split, k_blocks, span = config.get("split", 1), tile_k // 64, config["tile_m"] * cluster_m
    groups, all_rows, k, weight_rows = geometry(kind, problem, split)
    if kind in ("wgrad", "dense"):
        shares = [(float(groups), ceil(all_rows / groups / span), all_rows / groups)]
    else:
        shares = expert_classes(groups, all_rows, span)
    columns = ceil(weight_rows / (tile_n * cluster_n)) * cluster_n
    in_flight = (config["stages"] - 1) * k_blocks
    depth = ceil(k / tile_k) * k_blocks * (1 + _STALL / in_flight**2)
    shared = 1 if problem.get("gather") else _MULTICAST
    w_share, x_share = (shared if blocks > 1 else 1 for blocks in config["cluster"])
    classes = []  # (tiles, nanoseconds for each, bytes of memory for all)
    for count, row_tiles, rows in shares:
        height = rows / (row_tiles * cluster_m) + 8
        load_ns = _LOAD_NS * (tile_n * w_share + height * x_share)
        mma_ns = _MMA_NS * height * tile_n / 64
        k_block_ns = blend(mma_ns, load_ns, _LATENCY_NS / in_flight)
        loop_ns = depth * (k_block_ns + _LOAD_POWER * load_ns)
        epilogue_ns = _EPILOGUE_NS * height * tile_n / 128 * max(1, EPILOGUE_VALUES[kind])
        tile_ns = max(loop_ns, loop_ns / 2 + epilogue_ns) if config["pingpong"] else loop_ns + epilogue_ns
        moved = 2 * (weight_rows + rows) * k + 2 * rows * EPILOGUE_VALUES[kind] * weight_rows
        classes.append((count * row_tiles * cluster_m * columns, tile_ns, count * moved))
    tiles = sum(count for count, _, _ in classes)
    waves = tiles / device.sm_count
    waves = ceil(waves) if waves < 4 else waves
    tail_ns = _TAIL * sum(count * ns for count, ns, _ in classes) / tiles
    total_ns = sum(
        blend(count / tiles * waves * ns, 1000 * device.memory_us(moved)) for count, ns, moved in classes
    )
    ring_kib = config["stages"] * k_blocks * (tile_n + config["tile_m"]) / 8
    is_followed = problem.get("gather") and config["tile_m"] <= 32  # as the first product of a short layer
    fixed_us = (
        _LAUNCH_US + _CLUSTER_US * (cluster_m * cluster_n > 1) + _RING_US * ring_kib * (not is_followed)
    )
    if config.get("dynamic"):
        written = 2 * all_rows * EPILOGUE_VALUES[kind] * weight_rows
        fixed_us += _COUNTER_US - _COUNTER_WRITE_GAIN * device.memory_us(written)
        total_ns *= 1 - _COUNTER_GAIN.get(kind, 0 if config["pingpong"] else _COOPERATIVE_COUNTER_GAIN)
    return fixed_us + _SPLIT_US * (split > 1) + (total_ns + tail_ns) / 1000
