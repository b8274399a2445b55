"""The legal configs of the Hopper kernel. Its knobs are:

- `tile_m`, `tile_n`, `tile_k`: a tile's most rows, its weight rows, and the depth of a stage.
- `stages`: the loads in flight.
- `warpgroups`, `pingpong`: the consumers, which share a tile or take tiles in turn.
- `cluster`: two blocks share the rows or the weights by multicast, or up to four a quantised result's maxima.
- `band`: how many columns of tiles advance together.
- `dynamic`: blocks claim their tiles from a counter, which costs one more launch.
- `split`: the segments of K, in `gemm` only.
"""

from collections.abc import Iterator
from dataclasses import fields
from functools import cache
from itertools import product
from math import ceil
from operator import attrgetter
from typing import Any, NamedTuple

from tuner.kernels.grouped import kinds
from tuner.kernels.grouped.hopper.parts import BOX, FORMATS, TileShape
from tuner.kernels.grouped.hopper.smem import COUNTER_SLOTS
from tuner.kernels.grouped.hopper.traits import Traits
from tuner.spec.config import Config, grid
from tuner.spec.device import Device
from tuner.spec.problem import Problem

_COMPILED_KNOBS = ("tile_m", "tile_n", "tile_k", "warpgroups", "pingpong", "cluster")
_tile_values = attrgetter(*(field.name for field in fields(TileShape)))
_RUN_TIME_FIELDS = ("experts", "k", "n", "rows", "ep", "aligned", "impl")

_TILE_M = (16, 32, 64, 96, 128, 160, 192, 256)
# (tile_n, warpgroups, pingpong)
_WARPGROUPS = ((64, 1, False), (128, 2, False), (192, 3, False), (256, 2, False), (128, 2, True))
_FP8_WARPGROUPS = ((64, 1, False), (128, 1, False), (128, 2, False), (256, 2, False))
# Warpgroups that took turns would widen one at a time.
_PACKED_WARPGROUPS = ((64, 1, False), (128, 2, False), (192, 3, False), (256, 2, False), (256, 4, False))
_CLUSTERS = ((1, 1), (1, 2), (2, 1))


class Geometry(NamedTuple):
    """A problem as the main loop sees it."""

    groups: int
    rows: int
    """Of all groups together."""
    depth: float
    weight_rows: int


def geometry(kind: str, problem: Problem, split: int = 1) -> Geometry:
    k, n, rows = problem["k"], problem["n"], kinds.live_rows(problem)
    if kind == "dense":
        return Geometry(split, split * rows, k / split, n)
    experts = problem["experts"]
    if kind == "wgrad":
        return Geometry(experts, experts * n, rows / experts + BOX / 2, k)
    return Geometry(experts, rows, k, kinds.weight_rows(kind, problem))


def _compiled_fields(kind: str, problem: Problem) -> dict[str, Any]:
    return {"kind": kind, **{name: value for name, value in problem.items() if name not in _RUN_TIME_FIELDS}}


def compile_params(kind: str, config: Config, problem: Problem) -> dict[str, Any]:
    """The fields of a config's `Traits`. Its other knobs, like all sizes, are read at run time."""
    knobs = {name: config[name] for name in _COMPILED_KNOBS}
    return {**knobs, **_compiled_fields(kind, problem), "partial": config.get("split", 1) > 1}


def _is_legal_fp8(t: Traits) -> bool:
    if not t.format.swapped:
        return (
            (t.tile.boxes, t.k_blocks) == (2, 1)
            and t.tile.m in range(t.row_step, 129, t.row_step)
            and t.tile.cluster in _CLUSTERS
            and not (t.gather and t.tile.cluster[1] > 1)
            # The 128 columns of a scale, and the 128 rows of one, must lie in one tile.
            and not t.shares_maxima
            and not (t.epilogue.columnwise and t.tile.cluster[0] > 1)
        )
    # A cluster's only use is to cover the 128 columns of a scale, in the gated product of a layer.
    blocks = 256 // t.tile.n if t.epilogue.quantised else 1
    return (
        t.tile.boxes == 1
        and t.k_blocks > 1
        and t.tile.cluster == (1, blocks)
        and t.smem.most_stages >= 3
        and (t.paired or not t.epilogue.quantised)
        and not t.epilogue.columnwise
    )


def _is_legal_packed(t: Traits) -> bool:
    registers, group = {1: 128, 2: 224, 3: 152, 4: 96}[t.tile.warpgroups], t.format.group
    return (
        t.tile.accumulators + t.loop_registers + 32 <= registers
        and t.smem.most_stages >= 3
        and max(t.tile.k, group) % min(t.tile.k, group) == 0
        # Only weights that come from L2 can afford short rows, and only few rows of x a deep stage.
        and (t.tile.m >= 128 if t.tile.k == 64 else t.tile.m * t.tile.k <= 192 * 128)
    )


def _is_legal(t: Traits) -> bool:
    if t.format.weights:
        return _is_legal_packed(t)
    if t.format.scaled:
        return _is_legal_fp8(t)
    registers = 224 if t.tile.warpgroups == 2 else 128
    return (
        t.tile.accumulators + 32 <= registers
        and t.smem.most_stages >= 3
        and t.tile.m % t.row_step == 0
        and t.tile.n // BOX % t.tile.cluster[0] == 0
        and not (t.split_gates and t.tile.boxes % 2)
        # cp.async cannot multicast.
        and all(by_tma or blocks == 1 for by_tma, blocks in zip(t.by_tma, t.tile.cluster, strict=True))
        # A deep tile saves a barrier's round trip, which only the smallest tiles notice.
        and (t.k_blocks == 1 or (t.tile.m + t.tile.n <= 224 and t.kind != "wgrad"))
        and (t.k_blocks < 4 or (t.joins and t.tile.m <= 32 and t.tile.cluster_size == 1))
    )


@cache
def _legal_traits(**fields: Any) -> list[Traits]:
    if FORMATS[fields["dtype"]].scaled:
        shapes = product(_TILE_M, _FP8_WARPGROUPS, (128, 256, 512), (*_CLUSTERS, (1, 4)))
    elif "w_dtype" in fields:
        shapes = product(_TILE_M, _PACKED_WARPGROUPS, (64, 128, 256), [(1, 1)])
    else:
        shapes = product(_TILE_M, _WARPGROUPS, (64, 128, 256), _CLUSTERS)
    traits = (
        Traits.of(m, n, k, warpgroups=warpgroups, pingpong=pingpong, cluster=cluster, **fields)
        for m, (n, warpgroups, pingpong), k, cluster in shapes
    )
    return list(filter(_is_legal, traits))


def _splits(t: Traits, problem: Problem, device: Device) -> list[int]:
    """Ways to cut a dense product's K, where it has too few tiles for the device."""
    tiles = ceil(problem["rows"] / t.tile.m) * ceil(problem["n"] / t.tile.n)
    return [1, *(s for s in (2, 4, 8) if tiles * s <= device.sm_count and problem["k"] >= 256 * s)]


def _stages(t: Traits) -> tuple[int, ...]:
    """A full ring, and half of a long one, with which blocks that read the same weights stay closer."""
    is_long = t.smem.most_stages >= 8 or (t.format.scaled and t.format.swapped and t.smem.most_stages > 3)
    return (t.smem.most_stages, max(t.smem.most_stages // 2, 3)) if is_long else (t.smem.most_stages,)


def configs(kind: str, problem: Problem, device: Device) -> Iterator[Config]:
    """The configs for a bucket, given as its upper edge, less the tiles that are hopeless for its groups."""
    groups, rows, _, weight_rows = geometry(kind, problem)
    if rows > 2**30:
        return
    mean_rows = rows / groups
    # Segments are all of one height. A router may give an expert many times the mean, and a tile that only
    # just holds the mean, though it can win on mild routing, then reads that expert's weights several times.
    shortest, tallest = (1, 2) if kind in ("wgrad", "dense") else (2, 16)
    for t in _legal_traits(**_compiled_fields(kind, problem)):
        height, width = t.tile.m * t.tile.cluster[0], t.tile.n * t.tile.cluster[1]
        least = 2 * t.row_step if t.format.swapped else t.row_step
        if not min(shortest * mean_rows, 128) <= height <= max(least, tallest * mean_rows):
            continue
        if height * width < 128 * min(mean_rows, 192):
            continue
        knobs = dict(zip(_COMPILED_KNOBS, _tile_values(t.tile), strict=True))
        for chosen in grid(
            stages=_stages(t),
            band=(8, 2) if mean_rows > height else (8,),
            **({"split": _splits(t, problem, device)} if kind == "dense" else {}),
        ):
            yield knobs | chosen
        # The tile counter costs a launch, which only several waves of long tiles pay back.
        waves = ceil(rows / t.tile.m) * ceil(weight_rows / t.tile.n) / device.sm_count
        stages = min(t.smem.most_stages, COUNTER_SLOTS - 1) if t.format.weights else t.smem.most_stages
        # FP8's tiles come in two heights, and the counter evens those out from the second wave on.
        pays = waves > 1 if t.format.scaled else mean_rows > 64 and waves > 2
        if t.allows_dynamic and pays and stages < COUNTER_SLOTS:
            yield knobs | {"stages": stages, "band": 8, "dynamic": True}
