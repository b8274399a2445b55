"""The legal configs of the Hopper kernel."""

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import Any

from tuner.kernels.grouped.hopper.tiling import BLOCK, MAX_EXPERTS, Tiling
from tuner.spec.config import Config
from tuner.spec.device import Device
from tuner.spec.problem import Problem

_COMPILED_KNOBS = ("tile_m", "tile_n", "tile_k", "warpgroups", "pingpong", "cluster")
_COMPILED_FIELDS = ("dtype", "activation", "layout", "w_major", "bias", "alpha", "prob", "gather", "preact")

_TILE_M = (16, 32, 64, 96, 128, 160, 192, 256)
# (tile_n, warpgroups, pingpong)
_TEAMS = ((64, 1, False), (128, 2, False), (192, 3, False), (256, 2, False), (128, 2, True))
_CLUSTERS = ((1, 1), (1, 2), (2, 1))


def compile_params(config: Config, problem: Problem) -> dict[str, Any]:
    """The fields of a config's `Tiling`. Its other knobs, like all sizes, are read at run time."""
    return {
        **{name: config[name] for name in _COMPILED_KNOBS},
        **{name: problem[name] for name in _COMPILED_FIELDS},
    }


def _is_legal(t: Tiling) -> bool:
    return (
        t.accumulators <= (192 if t.warpgroups == 2 else 96)
        and t.most_stages >= 3
        and not (t.split_gates and t.blocks % 2)
        and not (t.gather and t.cluster[1] > 1)  # cp.async cannot multicast
        and t.tile_n // BLOCK % t.cluster[0] == 0
    )


@cache
def _tilings(options: tuple[Any, ...]) -> list[Tiling]:
    shapes = product(_TILE_M, _TEAMS, (64, 128), _CLUSTERS)
    tilings = [Tiling(m, n, k, *team, cluster, *options) for m, (n, *team), k, cluster in shapes]
    # A deep tile saves a barrier's round trip, which only the smallest tiles notice.
    return [t for t in tilings if _is_legal(t) and (t.tile_k == 64 or t.tile_m + t.tile_n <= 224)]


def configs(problem: Problem, device: Device) -> Iterator[Config]:
    """The configs for a bucket, given as its upper edge, less the tiles that are hopeless for its groups."""
    if device.arch != "sm_90a" or problem["experts"] > MAX_EXPERTS:
        return
    mean_rows = problem["rows"] / problem["experts"]
    for t in _tilings(tuple(problem[name] for name in _COMPILED_FIELDS)):
        height, width = t.tile_m * t.cluster[0], t.tile_n * t.cluster[1]
        if height > max(32, 16 * mean_rows) or height < min(mean_rows, 128):
            continue
        if height * width < min(mean_rows * 128, 192 * 128):
            continue
        knobs = {"impl": "cute", **{name: getattr(t, name) for name in _COMPILED_KNOBS}}
        for stages, band in product(
            (t.most_stages, t.most_stages // 2) if t.most_stages >= 8 else (t.most_stages,),
            (8, 2) if mean_rows > height else (8,),
        ):
            yield {**knobs, "stages": stages, "band": band}
