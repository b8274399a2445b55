"""Estimates an FP8 config's time in microseconds, from waves of tiles as `cost` does.

Its tiles are done in half the time, so the producer's work for each, and the last wave, count for more.
"""

from math import ceil

from tuner.kernels.grouped.estimates import blend, expert_classes, likely_waves
from tuner.kernels.grouped.hopper.parts import BOX, FEW_ROWS
from tuner.kernels.grouped.hopper.space import geometry
from tuner.kernels.grouped.kinds import EPILOGUE_VALUES
from tuner.spec.config import Config
from tuner.spec.device import Device
from tuner.spec.problem import Problem

# Fitted to recordings on an H100. Times are nanoseconds of one multiprocessor.
_LAUNCH_US = 6.0
_CLUSTER_US = 0.77
_RING_US = 0.0067
"""For each KiB of the ring: a short call is slower with more loads queued than it needs."""
_MMA_NS = 1.2
"""For one row of x against 64 weight rows, 128 deep, where two warpgroups cover for each other's scaling."""
_ALONE = 1.1
"""What one warpgroup takes, against that."""
_SWAPPED_NS = 48.0
"""For 64 weight rows of a swapped tile, 128 deep."""
_LOAD_NS = 2.0
"""For 128 bytes from L2."""
_COUPLING = 0.097
"""The share of time that blocks which share their loads wait for each other."""
_LATENCY_NS = 830.0
_STAGE_NS = 270.0
_TILE_NS = 340.0
"""The producer's time for each stage, and to find each tile."""
_EPILOGUE_NS = 3.6
"""For one row against 128 weight rows."""
_TAIL = 0.55
"""The share of a tile's time for which a block ends after the others."""
_REREAD = 0.0047
"""For each KiB of the ring, the share of an expert's weights that its next row tile no longer finds in L2."""
_X_REREAD = 0.029
"""Likewise the share of x, for each further tile or cluster along the columns."""
_DRIFT_WAVES = 22.0
"""Blocks start together. After this many waves they have drifted apart enough for half of those reads."""
_COUNTER_US = 1.5
"""The launch that clears the counter of a `dynamic` config."""
_COUNTER_REREAD = 0.062
"""What the counter leaves of those reads, as it keeps the blocks together."""
_COUNTER_TAIL = 0.61
"""And what it leaves of the tail."""


def _tile_ns(kind: str, config: Config, height: float, k: float) -> float:
    """For a tile of `height` rows."""
    tile_m, tile_n, tile_k = config["tile_m"], config["tile_n"], config["tile_k"]
    stages, k_blocks, boxes = ceil(k / tile_k), tile_k // 128, tile_n // BOX
    if tile_m <= FEW_ROWS:
        mma_ns = _SWAPPED_NS * boxes
    else:
        rounded, coupling = min(max(height + BOX / 2, BOX), tile_m), _COUPLING * (max(config["cluster"]) > 1)
        mma_ns = _MMA_NS * rounded * boxes * (_ALONE if config["warpgroups"] == 1 else 1) * (1 + coupling)
    load_ns = _LOAD_NS * (tile_n + height)
    stage_ns = blend(k_blocks * mma_ns, k_blocks * load_ns, _LATENCY_NS / (config["stages"] - 1))
    epilogue_ns = _EPILOGUE_NS * height * tile_n / 128 * max(1, EPILOGUE_VALUES[kind])
    return blend(stages * stage_ns + epilogue_ns, _TILE_NS + stages * _STAGE_NS)


def time_us(kind: str, config: Config, problem: Problem, device: Device) -> float:
    tile_m, tile_n, (cluster_m, cluster_n) = config["tile_m"], config["tile_n"], config["cluster"]
    groups, all_rows, k, weight_rows = geometry(kind, problem)
    ring_kib = config["stages"] * config["tile_k"] * (tile_m + tile_n) / 1024
    columns, dynamic = ceil(weight_rows / (tile_n * cluster_n)), config.get("dynamic", False)
    classes = expert_classes(groups, all_rows, tile_m * cluster_m)
    all_row_tiles = sum(count * row_tiles for count, row_tiles, _ in classes)
    tiles = all_row_tiles * cluster_m * columns * cluster_n
    waves = likely_waves(tiles, device.sm_count, all_rows / groups)
    if cluster_n == 4 and tiles > 0.9 * device.sm_count:
        waves *= 2  # Four does not divide every group of multiprocessors, so some clusters wait for others.
    drift = (_COUNTER_REREAD if dynamic else 1) * waves / (waves + _DRIFT_WAVES)
    tail, total_ns = _TAIL * (_COUNTER_TAIL if dynamic else 1), 0.0
    for count, row_tiles, rows in classes:
        of_weights = weight_rows * (1 + drift * _REREAD * ring_kib * (1 - 1 / row_tiles))
        of_x = rows * (1 + drift * _X_REREAD * (columns - 1))
        moved = count * ((of_weights + of_x) * k + 2 * rows * EPILOGUE_VALUES[kind] * weight_rows)
        share, height = count * row_tiles / all_row_tiles, rows / (row_tiles * cluster_m)
        wave_ns = share * _tile_ns(kind, config, height, k)
        total_ns += blend(waves * wave_ns, 1000 * device.memory_us(moved)) + tail * wave_ns
    fixed_us = _LAUNCH_US + _CLUSTER_US * (cluster_m * cluster_n - 1)
    if all_rows > groups / 8:  # With fewer, a layer gains as much by filling a long ring early.
        fixed_us += _RING_US * ring_kib
    return fixed_us + _COUNTER_US * dynamic + total_ns / 1000
