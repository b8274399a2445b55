"""The legal configs of the row operators."""

from collections.abc import Iterator

from tuner.kernels import support
from tuner.kernels.rows.gpu.tiling import Tiling, ceil_div, peel_of
from tuner.kernels.rows.variants import ITEMSIZE, Variant
from tuner.spec.config import Config, grid
from tuner.spec.device import Device
from tuner.spec.problem import Problem
from tuner.spec.support import capability

_LAYOUT = ("thr_m", "thr_n", "val_m", "val_n", "vec", "cluster")
_HELD_WORDS = 64


def portable_configs(device: Device) -> Iterator[Config]:
    return grid(impl=["torch"], chunk=[2**18, 2**15, 2**21, 2**28] if device.is_cpu else [2**28])


def tiling_of(config: Config, problem: Problem) -> Tiling:
    return Tiling(problem["cols"], problem["alignment"], *(config[knob] for knob in _LAYOUT))


def row_words(variant: Variant, problem: Problem, vec: int) -> int:
    """Registers that one vector of a row takes while it is read."""
    words = vec * ITEMSIZE[problem["dtype"]] // 4
    return words * (1 + variant.add) * (1 + (problem["alignment"] == "skewed"))


def weight_words(variant: Variant, problem: Problem, vec: int) -> int:
    if not variant.weights:
        return 0
    words = vec * ITEMSIZE[problem["weight_dtype"]] // 4
    return variant.weights * (words + min(4, words) * (problem["alignment"] != "aligned"))


def weights_ahead(variant: Variant, config: Config, problem: Problem) -> int:
    """As many vectors of weights as fit in 16 registers, and at least one."""
    return min(config["val_n"], max(1, 16 // max(1, weight_words(variant, problem, config["vec"]))))


def stays_packed(variant: Variant, config: Config, problem: Problem) -> bool:
    """A sum is float32 anyway, and a softmax of few values does better to keep its powers."""
    if variant.add or problem["dtype"] == "fp32":
        return False
    return variant.statistic != "softmax" or config["val_m"] * config["val_n"] * config["vec"] > 32


def reduction_configs(variant: Variant, problem: Problem, device: Device) -> Iterator[Config]:
    """Layouts that hold a row in registers, and for the widest rows some that read it twice."""
    cols, alignment, grain = problem["cols"], problem["alignment"], 16 // ITEMSIZE[problem["dtype"]]
    if not support.ROWS.serves(problem, device):
        return
    # A cluster of 16 needs a GPC of 16 SMs, which only a whole data-centre GPU is sure to have.
    generation = capability(device.arch)
    widest = 1 if generation < 90 else 16 if generation < 110 and device.sm_count > 127 else 8
    # Half vectors give a narrow row more threads, and let a warp read float32 weights without gaps.
    halves_pay = cols <= 4096 or problem.get("weight_dtype") == "fp32"
    for layout in grid(
        vec=sorted({grain, 4 if halves_pay else grain}, reverse=True),
        cluster=[size for size in (1, 2, 4, 8, 16) if size <= widest],
        thr_n=[1 << power for power in range(11)],
        val_m=[1] if alignment == "skewed" else [1, 2, 4],
    ):
        vec, cluster, thr_n, val_m = layout.values()
        vectors = ceil_div(cols + peel_of(cols, vec, alignment) - 1, vec)
        val_n, words = ceil_div(vectors, thr_n * cluster), val_m * row_words(variant, problem, vec)
        if thr_n * cluster >= 2 * vectors or val_m > problem["rows"] or (thr_n < 8 and val_n > 2):
            continue
        if cluster > 1 and (thr_n < 128 or cols < 8192):
            continue
        if val_n * words > _HELD_WORDS // (2 if thr_n == 1024 else 1):
            fits_elsewhere = vectors * words <= _HELD_WORDS * 256 * widest
            if fits_elsewhere or thr_n < 512 or val_m > 1 or cluster not in (1, widest):
                continue
            val_n = 16 // words
        heights = {max(1, threads // thr_n) for threads in (64, 128, 256)} if cluster == 1 else {1}
        for thr_m in sorted(heights):
            yield {"impl": "cute", "thr_m": thr_m, "val_n": val_n, **layout}


def pointwise_configs(widest: int, device: Device) -> Iterator[Config]:
    if support.POINTWISE.runs_on(device):
        vecs = [widest, 4] if widest > 4 else [widest]
        yield from grid(impl=["cute"], vec=vecs, thr_n=[256, 128, 512], val_n=[1, 2, 4])
