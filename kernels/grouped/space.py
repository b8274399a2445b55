"""The legal configs of the Hopper kernel."""

from collections.abc import Iterator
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
        and not (t.split_gates and t.blocks % 2)
        and not (t.gather and t.cluster[1] > 1)  # cp.async cannot multicast
        and t.tile_n // BLOCK % t.cluster[0] == 0
    )


def configs(problem: Problem, device: Device) -> Iterator[Config]:
    if device.arch != "sm_90a" or problem["experts"] > MAX_EXPERTS:
        return
    for tile_m, (tile_n, warpgroups, pingpong), cluster, tile_k in product(
        _TILE_M, _TEAMS, _CLUSTERS, (64, 128)
    ):
        knobs = dict(
            zip(_COMPILED_KNOBS, (tile_m, tile_n, tile_k, warpgroups, pingpong, cluster), strict=True)
        )
        t = Tiling(**compile_params(knobs, problem))
        stages = t.most_stages
        if _is_legal(t) and stages >= 3:
            yield {"impl": "cute", **knobs, "stages": stages, "band": 16}
