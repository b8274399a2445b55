"""The configs that fit a device's shared memory and registers, less those that are hopeless for a bucket.

- `tile_m`, `tile_n`, `tile_k`: a tile's most rows, its weight rows, and the depth of a stage.
- `stages`: the loads in flight.
- `warps`, `tma`: a block's warps, and whether it loads through tensor descriptors.
- `short_tiles`: a group's last tile has a loop of half the height.
- `parts`: a block multiplies two tiles in turn, to quantise 128 columns itself.
"""

from collections.abc import Iterator, Mapping, Sequence

from tuner.kernels.formats import FORMATS, ROW_FORMATS
from tuner.kernels.grouped.kinds import live_rows, weight_format, weight_rows
from tuner.kernels.grouped.triton.plan import (
    accumulators,
    is_native,
    is_widened,
    multiplies_from_shared_memory,
    quantises_in_tile,
    shared_bytes,
)
from tuner.spec.config import Config, grid
from tuner.spec.device import Device
from tuner.spec.problem import Problem
from tuner.spec.support import capability

# For each (tile_m, tile_n, warps): the bytes of a row that one stage may hold.
_TILES = {
    (16, 32, 2): (256, 512),
    (16, 64, 4): (128, 256, 512),
    (16, 128, 4): (128, 256),
    (16, 256, 4): (128,),
    (32, 64, 4): (128, 256),
    (32, 128, 4): (128, 256),
    (64, 64, 4): (128, 256),
    (64, 128, 4): (64, 128),
    (64, 256, 4): (64, 128),
    (128, 64, 4): (128,),
    (128, 128, 4): (64, 128),
    (128, 128, 8): (128,),
    (128, 256, 8): (64, 128),
    (256, 128, 8): (64, 128),
}
# The same, with the values of a row, for operands that are widened. That costs a thread registers, and
# each widened weight should serve many rows.
_WIDENED_TILES = {
    (16, 32, 2): (128,),
    (16, 64, 4): (128, 256),
    (16, 128, 8): (128, 256),
    (32, 64, 4): (128, 256),
    (32, 128, 8): (128,),
    (64, 64, 4): (128,),
    (64, 128, 4): (64,),
    (64, 128, 8): (128,),
    (128, 64, 4): (64, 128),
    (128, 128, 4): (64,),
    (128, 128, 8): (128,),
    (128, 256, 8): (64,),
    (256, 64, 4): (64,),
    (256, 128, 8): (64, 128),
}
# Blackwell's block-scaled instructions need 128 weight rows, and the scales of at least 128 values.
_NATIVE_TILES = {(tile_m, 128, 4 + 4 * (tile_m > 64)): (128, 256) for tile_m in (16, 32, 64, 128, 256)}
_TMA_BYTES, _TMA_ROWS = 96 << 20, 4096
"""TMA descriptors double the host's time for a launch, so a call needs so many bytes of weights, or rows."""


def _may_use_tma(kind: str, tile_m: int, problem: Problem, device: Device) -> bool:
    rows, size = live_rows(problem), FORMATS[problem["dtype"]].bits // 8
    weight_bytes = size * problem["k"] * weight_rows(kind, problem) * min(rows, problem["experts"])
    paired = weight_rows(kind, problem) > problem["n"] and problem["layout"] == "halves"
    return bool(
        capability(device.arch) >= 90
        and problem["aligned"]
        and not (weight_format(problem) in ROW_FORMATS or "w_list" in problem)
        and (rows >= _TMA_ROWS or weight_bytes >= _TMA_BYTES)
        # A box cannot stop at a group's end along K, nor hold two runs of its contiguous dimension.
        and kind != "wgrad"
        and not (paired and problem["w_major"] == "n")
        # Here the weight loader would not use it.
        and not (paired and tile_m < 64 and size > 1)
    )


def _is_legal(kind: str, config: Config, problem: Problem, device: Device) -> bool:
    fp8 = problem["dtype"] == "e4m3"
    return (
        shared_bytes(config, problem, device) <= device.smem_bytes
        # dGLU's epilogue needs as many registers again.
        and accumulators(config, problem) <= (64 if kind == "dglu" and not fp8 else 128)
        and not (fp8 and config["tile_k"] < 128)
        # So narrow a tile cannot use WGMMA, without which Hopper is slow in FP8 and in 4 bits.
        and not ((fp8 or is_widened(problem, device)) and config["tile_n"] < 64 and device.arch == "sm_90a")
        and not (kind == "glu" and problem["layout"] == "blocks32" and config["tile_n"] < 64)
    )


def _tiles(problem: Problem, device: Device) -> Mapping[tuple[int, int, int], Sequence[int]]:
    """The values of `tile_k` for each tile."""
    if is_widened(problem, device):
        highest = 256 if multiplies_from_shared_memory(device) else 128
        return {tile: depths for tile, depths in _WIDENED_TILES.items() if tile[0] <= highest}
    if is_native(problem, device):
        return _NATIVE_TILES
    bits = FORMATS[problem["dtype"]].bits
    return {tile: [8 * depth // bits for depth in depths] for tile, depths in _TILES.items()}


def _short_tiles(kind: str, tile_m: int) -> list[bool]:
    if kind == "wgrad" or tile_m < 64:
        return [False]
    return [True] if tile_m > 64 else [False, True]


def configs(kind: str, problem: Problem, device: Device) -> Iterator[Config]:
    group_rows = problem["n"] if kind == "wgrad" else live_rows(problem) / problem["experts"]
    for (tile_m, tile_n, warps), depths in _tiles(problem, device).items():
        if not min(group_rows, 64) <= tile_m <= max(16, 5 * group_rows):
            continue
        candidates = grid(
            tile_m=[tile_m],
            tile_n=[tile_n],
            tile_k=depths,
            warps=[warps],
            # AMD's pipelines go through registers, where a deep one does harm.
            stages=(2, 3) if device.is_amd else (3, 4, 6) if tile_m == 16 else (3, 4),
            short_tiles=_short_tiles(kind, tile_m),
            tma=[False, True] if _may_use_tma(kind, tile_m, problem, device) else [False],
        )
        for config in candidates:
            if not _is_legal(kind, config, problem, device):
                continue
            yield config
            doubled = {**config, "parts": 2}
            if (
                problem.get("out_dtype") == "e4m3"
                and tile_m > 16
                and quantises_in_tile(kind, doubled, problem)
            ):
                yield doubled
