"""The configs that the engines' own scripts search, less those that cannot win, and an estimate of each."""

from collections.abc import Iterator
from math import ceil, gcd

from tuner.integrations.engines.engine import slot_count
from tuner.kernels.fp8.format import BLOCK
from tuner.kernels.grouped.estimates import blend, expert_classes
from tuner.spec.config import Config, grid
from tuner.spec.device import H100, Device
from tuner.spec.problem import Problem

KNOBS = {
    "BLOCK_SIZE_M": (16, 32, 64, 128, 256),
    "BLOCK_SIZE_N": (32, 64, 128, 256),
    "BLOCK_SIZE_K": (64, 128, 256),
    "GROUP_SIZE_M": (1, 16, 32, 64),
    "num_warps": (4, 8),
    "num_stages": (2, 3, 4, 5),
}
_WARPGROUP_ROWS = 64
"""From this height on, Hopper and Blackwell multiply asynchronously, straight from shared memory."""
_THREAD_REGISTERS, _SM_REGISTERS, _OTHER_REGISTERS = 256, 65536, 48

# These are rough figures for one multiprocessor of an H100. They only order the configs for the sampler.
_FLOPS_PER_US, _L2_BYTES_PER_US = 5.5e6, 60e3
_LATENCY_US, _STEP_US, _PROLOGUE_US = 1.0, 0.03, 2.5
_SPILLS, _STALL = 6, 0.5
_SHALLOW = 6.0
"""Memory prefers long runs: reading b bytes of a row at each step is slower by a factor of 1 + this / b."""
_WIDEN_US = 1e-4
"""The time to widen one int4 weight to 16 bits."""


def products(problem: Problem) -> tuple[tuple[int, int], ...]:
    """The N and the K of the up product, and of the down product."""
    hidden, width = problem["hidden"], problem["width"]
    return (width * (2 if problem["gated"] else 1), hidden), (hidden, width)


def weight_bytes(problem: Problem) -> float:
    return {"e4m3": 1, "int4": 0.5}.get(problem["weights"], 2)


def configs(problem: Problem, device: Device) -> Iterator[Config]:
    depths: tuple[int, ...] = KNOBS["BLOCK_SIZE_K"]
    if problem["weights"] == "e4m3":  # A step along K has one scale.
        depths = tuple(depth for depth in depths if depth <= BLOCK)
    elif problem["weights"] == "int4":  # Its kernel would read past the weights in a last, partial step.
        depths = tuple(one for one in (32, *depths) if gcd(problem["hidden"], problem["width"]) % one == 0)
    # No expert has more rows than there are tokens, so a taller block only multiplies padding.
    heights = [one for one in KNOBS["BLOCK_SIZE_M"] if one <= _WARPGROUP_ROWS or one < 2 * problem["tokens"]]
    for config in grid(**{**KNOBS, "BLOCK_SIZE_M": heights, "BLOCK_SIZE_K": depths}):
        fits = device.is_cpu or shared_bytes(config, problem, device) <= device.smem_bytes
        if fits and _accumulators(config) < _THREAD_REGISTERS:
            yield config


def shared_bytes(config: Config, problem: Problem, device: Device) -> float:
    """The least that Triton takes for its ring of stages."""
    rows, columns, depth, stages = _tile(config)
    stage = depth * (rows * (1 if problem["weights"] == "e4m3" else 2) + columns * weight_bytes(problem))
    holds_all = device.arch == "sm_90a" and rows >= _WARPGROUP_ROWS and problem["weights"] != "int4"
    return stage * (stages if holds_all else stages - 1)


def cost(config: Config, problem: Problem, device: Device) -> float:
    """Microseconds for both products."""
    device = H100 if device.is_cpu else device
    rows, columns, depth, stages = _tile(config)
    classes = expert_classes(problem["experts"], max(1, slot_count(problem) // problem["ep"]), rows)
    active, row_tiles = (
        sum(count for count, _, _ in classes),
        sum(count * tiles for count, tiles, _ in classes),
    )
    live, size = sum(count * each for count, _, each in classes), weight_bytes(problem)

    registers = _accumulators(config) * (2 if problem["weights"] == "e4m3" else 1) + _OTHER_REGISTERS
    by_registers = _SM_REGISTERS // (32 * _warps(config) * min(registers, _THREAD_REGISTERS))
    by_memory = device.smem_bytes // max(1, shared_bytes(config, problem, device))
    resident = max(1, min(by_registers, by_memory, 64 // _warps(config)))
    slowdown = (1 if rows >= _WARPGROUP_ROWS else 2) * max(1, registers / _THREAD_REGISTERS) ** _SPILLS
    if stages <= 2 or problem["weights"] == "e4m3":  # It waits at each step, for loads or to scale its sum.
        slowdown *= 1 + _STALL / resident
    flops = _FLOPS_PER_US * (2 if problem["weights"] == "e4m3" else 1) / slowdown
    step_us = columns * depth * (2 * rows / flops + _WIDEN_US * (problem["weights"] == "int4"))

    total = 0.0
    for n, k in products(problem):
        steps, share = ceil(k / depth), row_tiles * ceil(n / columns) / device.sm_count
        # Weights that do not stay in L2 are read again by each group of row tiles.
        rereads = max(1, row_tiles / active / config.get("GROUP_SIZE_M", 1))
        reads = rereads if n * k * size > device.l2_bytes / 2 else 1
        wait_us = max(step_us + _STEP_US, _LATENCY_US / max(1, stages - 1))
        total += blend(
            device.memory_us(active * n * k * size * reads + 2 * live * (n + k)),
            max(1, share) * steps * step_us,
            max(1, share) * k * (2 * live / row_tiles + columns * size) / _L2_BYTES_PER_US,
            max(1, share / resident) * (_PROLOGUE_US + steps * wait_us),
        )
    return total * (1 + _SHALLOW / (depth * size))


def _tile(config: Config) -> tuple[int, ...]:
    """Rows, columns, depth and stages. An engine's own config may leave some to its launcher, or Triton."""
    usual = {"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 32, "num_stages": 3}
    return tuple(max(1, config.get(knob, value)) for knob, value in usual.items())


def _warps(config: Config) -> int:
    return int(max(1, config.get("num_warps", 4)))


def _accumulators(config: Config) -> int:
    """How many accumulators one thread holds."""
    rows, columns, _, _ = _tile(config)
    return rows * columns // (32 * _warps(config))
