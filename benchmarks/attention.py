"""The attention example on a GPU: tuned by a sweep, and by `triton.autotune` over the same 128 configs.

    python -m benchmarks.attention [SHAPE]

Each side starts with an empty compile cache. The sweep's time includes starting its workers.
"""

import os
import sys
import time
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory

import torch

import tuner
from benchmarks.glu import host_us
from examples.triton_attention import ATTENTION, CONFIGS, attention_kernel
from tuner.measure.clock import Clock, synchronize
from tuner.measure.tensors import SeededTensors
from tuner.measure.verify import Verifier
from tuner.spec.problem import parse_shape

SHAPE = "batch=2,heads=32,kv_heads=8,queries=4096,keys=4096"
TARGETS = {"kernel, us": 1.02, "search, s": 1 / 3, "host, us a call": 1.0}


def measure(shape: str, where: torch.device, folder: str) -> dict[str, list[float]]:
    """Each figure for the sweep, and then for autotune."""
    for name in ("TUNER_URL", "TUNER_REVISION"):
        os.environ.pop(name, None)
    os.environ.update(
        TUNER_DB=f"{folder}/tuner.db", TUNER_CACHE_DIR=f"{folder}/cache", TRITON_CACHE_DIR=f"{folder}/sweep"
    )
    problem, tensors = ATTENTION.problem(parse_shape(shape)), SeededTensors(where)
    report = tuner.sweep(ATTENTION, [problem], device=str(where))
    (result,) = report.results
    if not result.winner:
        sys.exit(f"the sweep found no winner: {result.error}")

    os.environ["TRITON_CACHE_DIR"] = f"{folder}/autotune"
    autotuned = partial(ATTENTION.launch, attention_kernel)
    case = ATTENTION.case(problem, "default", tensors)
    synchronize(where)
    start = time.perf_counter()
    case.call(autotuned)()
    synchronize(where)
    autotune_s = time.perf_counter() - start
    print(f"{report.devices[0].name}, {len(CONFIGS)} configs, {dict(problem)}")
    print(f"sweep, in {result.trials} trials: {result.winner.config}")
    print(f"autotune: {attention_kernel.best_config}")

    verifier, sides = Verifier(ATTENTION, problem, case), (ATTENTION, autotuned)
    for side in sides:
        verifier.check(case.call(side))
    samples = Clock(where).time({side: case.call(side) for side in sides}, rounds=60)
    return {
        "kernel, us": [median(samples[side]) for side in sides],
        "search, s": [report.seconds, autotune_s],
        "host, us a call": [host_us(case.call(side)) for side in sides],
    }


def show(figures: dict[str, list[float]]) -> None:
    print(f"{'':16}{'sweep':>10}{'autotune':>10}{'ratio':>8}{'target':>8}")
    for name, (ours, theirs) in figures.items():
        verdict = "met" if ours <= TARGETS[name] * theirs else "MISSED"
        print(f"{name:16}{ours:10.1f}{theirs:10.1f}{ours / theirs:8.3f}{TARGETS[name]:8.3f}  {verdict}")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA GPU")
    with TemporaryDirectory() as scratch:
        show(measure(sys.argv[1] if sys.argv[1:] else SHAPE, torch.device("cuda", 0), scratch))
