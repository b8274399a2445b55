"""The legal configs of the row kernels. Their knobs are:

- `thr_m`, `thr_n`: a block's rows of threads, and the threads along each.
- `val_m`, `val_n`: a thread's rows, which share one read of the weights, and its vectors in each.
- `vec`: the values in a vector.
- `cluster`: the blocks that share a row, on sm_90 and later.

A row stays in registers between its summary and its output. A layout that is too small for the row reads it
twice, which is how GPUs without clusters take very wide rows. `rope` and `elementwise` have only `thr_n`,
`val_n` and `vec`. `rope` narrows its vectors to the field `align`: what the row, its half and the strides are
aligned to.
"""

from collections.abc import Iterator

from tuner.kernels.rows.gpu.program import ceil_div, peel_of, row_words
from tuner.kernels.rows.variants import ITEMSIZE, Variant
from tuner.spec.config import Config, grid
from tuner.spec.device import Device
from tuner.spec.problem import Problem
from tuner.spec.support import capability

_HELD_WORDS = 64
"""The most registers that a thread spends on its rows."""


def reduction_configs(variant: Variant, problem: Problem, device: Device) -> Iterator[Config]:
    """Layouts that hold a row in registers, and for the widest rows some that read it twice."""
    cols, alignment, dtype = problem["cols"], problem["alignment"], problem["dtype"]
    full_vec = 16 // ITEMSIZE[dtype]
    # A cluster of 16 needs a GPC of 16 SMs, which only a whole data-centre GPU is sure to have.
    generation = capability(device.arch)
    widest = 1 if generation < 90 else 16 if generation < 110 and device.sm_count > 127 else 8
    # Half vectors give a narrow row more threads, and let a warp read float32 weights without gaps.
    halves_pay = cols <= 4096 or problem.get("weight_dtype") == "fp32"
    for layout in grid(
        vec=sorted({full_vec, 4 if halves_pay else full_vec}, reverse=True),
        cluster=[size for size in (1, 2, 4, 8, 16) if size <= widest],
        thr_n=[1 << power for power in range(11)],
        val_m=[1] if alignment == "skewed" else [1, 2, 4],
    ):
        vec, cluster, thr_n, val_m = (layout[knob] for knob in ("vec", "cluster", "thr_n", "val_m"))
        vectors = ceil_div(cols + peel_of(cols, vec, alignment) - 1, vec)
        val_n, words = ceil_div(vectors, thr_n * cluster), val_m * row_words(variant, dtype, vec, alignment)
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
            yield {"thr_m": thr_m, "val_n": val_n, **layout}


def pointwise_configs(problem: Problem) -> Iterator[Config]:
    widest = problem.get("align", 16 // ITEMSIZE[problem["dtype"]])
    return grid(vec=[widest, 4] if widest > 4 else [widest], thr_n=[256, 128, 512], val_n=[1, 2, 4])
