"""Estimates a config's time in microseconds. The cheapest config is the heuristic's choice."""

from functools import lru_cache
from math import ceil, exp
from statistics import NormalDist

from tuner.spec.config import Config
from tuner.spec.device import H100, Device
from tuner.spec.problem import Problem

# Shares of the experts, and the load of each over the mean, for a log-normal router. The tail is cut finer.
_SHARES = (0.3, 0.3, 0.2, 0.13, 0.05, 0.02)
_POPULARITY = [exp(0.8 * NormalDist().inv_cdf(sum(_SHARES[:i]) + s / 2)) for i, s in enumerate(_SHARES)]
_MEAN = sum(share * load for share, load in zip(_SHARES, _POPULARITY, strict=True))

# Fitted to exhaustive recordings on an H100. Times are nanoseconds of one multiprocessor.
_LAUNCH_US = 6.0
_MMA_NS = 1.45
"""For one row of x against 64 weight rows, 64 deep, at the clock of sustained load."""
_MMA_LEAST_ROWS = 40.0
"""Below this many rows a WGMMA waits for its weights to leave shared memory."""
_LOAD_NS = 1.8
"""For 128 bytes from L2."""
_STAGE_NS = 60.0
_EPILOGUE_NS = 4.0
_OVERLAPPED = 0.3
_LATENCY_NS = 1200.0
_BLEND = 4.0
_ENERGY = 0.1


@lru_cache(maxsize=256)
def _groups(experts: int, rows: int, height: int) -> list[tuple[float, int, float]]:
    """Classes of the experts that get rows: how many they are, and the row tiles and the rows of each."""
    if rows <= max(2, experts // 8):  # One or two tokens, whose experts are distinct.
        return [(min(rows, experts), 1, 1.0)]
    classes = []
    for share, popularity in zip(_SHARES, _POPULARITY, strict=True):
        mean = rows / experts * (popularity / _MEAN if experts > 1 else 1)
        active = 1 - exp(-mean)
        classes.append((share * experts * active, ceil(mean / active / height), mean / active))
    return classes


def _blend(*limits: float) -> float:
    """A soft maximum: two limits that are close together cost more than either."""
    return float(sum(limit**_BLEND for limit in limits) ** (1 / _BLEND))


def hopper_us(config: Config, problem: Problem, device: Device) -> float:
    tile_n, tile_k, (cluster_m, cluster_n) = config["tile_n"], config["tile_k"], config["cluster"]
    k, n = problem["k"], problem["n"]
    columns = ceil(2 * n / (tile_n * cluster_n)) * cluster_n
    slabs = tile_k // 64
    depth = ceil(k / tile_k) * slabs
    # A slab cannot be loaded until its stage is free, and one stage is always being read.
    refill_ns = _LATENCY_NS / ((config["stages"] - 1) * slabs)
    epilogue_ns = (
        _EPILOGUE_NS * tile_n / 128 * (_OVERLAPPED if config["pingpong"] or config["stagger"] else 1)
    )
    classes = []
    for count, row_tiles, rows in _groups(problem["experts"], problem["rows"], config["tile_m"] * cluster_m):
        height = rows / (row_tiles * cluster_m) + 8
        mma_ns = _MMA_NS * max(height, _MMA_LEAST_ROWS) * tile_n / 64
        load_ns = _LOAD_NS * (tile_n / cluster_m + height / cluster_n) + _STAGE_NS / slabs
        tile_ns = depth * (_blend(mma_ns, load_ns, refill_ns) + _ENERGY * load_ns) + epilogue_ns * height
        classes.append(
            (count * row_tiles * cluster_m * columns, tile_ns, count * 2 * (2 * n * k + rows * (k + n)))
        )
    tiles = sum(count for count, _, _ in classes)
    waves = ceil(tiles / device.sm_count) if tiles < 2 * device.sm_count else tiles / device.sm_count + 0.5
    bytes_per_ns = (device.bandwidth or H100.bandwidth) / 1e9
    total_ns = sum(
        _blend(count * tile_ns * waves / tiles, moved / bytes_per_ns) for count, tile_ns, moved in classes
    )
    return _LAUNCH_US + total_ns / 1000


def portable_us(config: Config, problem: Problem, device: Device) -> float:
    """Rough: it orders the methods, and keeps them behind the CuTe kernel."""
    experts, rows, weights = problem["experts"], max(problem["rows"], 1), 2 * problem["n"] * problem["k"]
    active = min(experts, rows)
    if device.is_cpu:
        bandwidth, flops, call_us = 1e10, 3e10 * device.sm_count, 40.0
    else:
        bandwidth, flops, call_us = device.bandwidth or H100.bandwidth, device.flops or H100.flops, 8.0
    if config["method"] == "padded":
        blocks = min(rows, rows // config["block"] + experts)
        reads, products, calls = 3 * blocks, blocks * config["block"], 10 + blocks * weights / 2**22
    elif config["method"] == "loop":
        calls = active + rows // config["chunk"]
        # Few CPUs multiply 16-bit values as fast as 32-bit ones.
        reads, products = (calls + 3 * active, rows) if config["upcast"] else (calls, 4 * rows)
    else:
        reads, products, calls = 2 * active, (4 if device.is_cpu else 2) * rows, 8
    return calls * call_us + 1e6 * weights * 2 * (reads / bandwidth + products / flops)
