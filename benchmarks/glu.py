"""Times `grouped_gemm_glu` beside PyTorch, Triton and quack, on a Hopper GPU.

    python -m benchmarks.glu [--held-out] [--json FILE] [--autotuner]

It sweeps the shapes that the database lacks, picks each peer's best config, verifies every contender, and
then times them together: CUDA graphs, cold L2, shuffled order, steady power. It needs quack-kernels.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean, median

import torch

import tuner
from benchmarks import triton_glu
from benchmarks.compiling import compile_all
from benchmarks.quack_configs import finalists
from benchmarks.shapes import HELD_OUT, TWENTY
from benchmarks.tuned import prepare
from tuner.kernels.grouped.inputs import make_case
from tuner.kernels.grouped.operators import GROUPED_GEMM_GLU as OP
from tuner.measure.clock import Clock
from tuner.measure.tensors import SeededTensors
from tuner.measure.verify import Verifier
from tuner.ops import grouped_gemm_glu
from tuner.runtime.devices import describe
from tuner.spec.device import Device

OPERANDS = ("x", "w", "offsets")
PEERS = ("torch", "triton", "quack", "quack_tuned")
COLUMNS = ("floor", "tuned", "heuristic", *PEERS)


def ceilings(clock: Clock) -> Device:
    """The two rates of the floor, at steady power."""
    a = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    source, target = (torch.randn(1 << 28, device="cuda") for _ in range(2))
    multiply = median(clock.time({0: lambda: a @ a.T})[0])
    copy = median(clock.time({0: lambda: torch.neg(source, out=target)}, warm_s=0.1)[0])
    return Device("", "", 0, bandwidth=2e6 * source.nbytes / copy, flops=2e6 * 8192**3 / multiply)


def quack_call(x, w, offsets):
    """As a function of its config, or else of whether it runs its autotuner."""
    from quack.gemm_interface import gemm_gated

    starts, weights = torch.cat([offsets.new_zeros(1), offsets]), w.transpose(1, 2)
    options = {"activation": "swiglu", "store_preact": False, "concat_layout": ("B",), "cu_seqlens_m": starts}
    return lambda config=None, tuned=False: gemm_gated(x, weights, config=config, tuned=tuned, **options)[1]


def fastest(calls, clock):
    samples = clock.time(calls, rounds=9, warm_s=0)
    return calls[min(calls, key=lambda config: median(samples[config]))]


def contenders(clock, problem, case, heuristic):
    """Every contender as a call without arguments."""
    x, w, offsets = (case.args[name] for name in OPERANDS)
    triton = {config: triton_glu.bind(x, w, offsets, config) for config in triton_glu.CONFIGS}
    rough = {config: min(samples) for config, samples in clock.time(triton, rounds=1, warm_s=0).items()}
    close = {config: call for config, call in triton.items() if rough[config] < 1.3 * min(rough.values())}
    quack = quack_call(x, w, offsets)
    return {
        "tuned": lambda: grouped_gemm_glu(x, w, offsets),
        "heuristic": lambda: grouped_gemm_glu(x, w, offsets, config=heuristic),
        "torch": case.call(OP.baseline(problem, describe(x.device))),
        "triton": fastest(close, clock),
        "quack": quack,
        "quack_tuned": fastest(finalists(quack, clock, gated=True), clock),
    }


def time_quacks_autotuner(shapes, tensors):
    """The seconds that it takes from an empty cache, to set against those of `benchmarks.sweep`."""
    seconds = 0
    with tempfile.TemporaryDirectory() as empty:
        os.environ.update(QUACK_CACHE_DIR=empty, QUACK_COMPILE_WORKERS=str(os.cpu_count()))
        for shape in shapes:
            case = make_case("glu", OP.problem(shape.fields), shape.group_sizes(), tensors)
            quack, start = quack_call(*(case.args[name] for name in OPERANDS)), time.perf_counter()
            quack(tuned=True)
            torch.cuda.synchronize()
            seconds += time.perf_counter() - start
    return seconds


def host_us(call):
    """The host's time for one eager call, in bursts too short to fill the GPU's queue."""
    bursts = []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(200):
            call()
        bursts.append((time.perf_counter() - start) / 200 * 1e6)
    return median(bursts)


def workspace_bytes(call):
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    result = call()
    return torch.cuda.max_memory_allocated() - before - result.nbytes


def measure(shape, heuristic, clock, tensors, rates):
    problem = OP.problem(shape.fields)
    case = make_case("glu", problem, shape.group_sizes(), tensors)
    calls = contenders(clock, problem, case, heuristic)
    verifier = Verifier(OP, problem, case)
    for call in calls.values():
        verifier.check(call, returns=True)
    floor = rates.floor_us(case.work)
    samples = clock.time(calls, **shape.timing | {"rounds": max(15, min(300, int(1e5 / floor)))})
    row = {"model": shape.model, "tokens": shape.tokens, "skew": shape.skew, "floor": floor}
    row |= {name: median(times) for name, times in samples.items()}
    row["workspace_bytes"] = workspace_bytes(calls["tuned"])
    if floor < 100:
        row["host_us"] = {name: host_us(calls[name]) for name in ("tuned", "torch", "quack_tuned")}
    return row | {"config": dict(tuner.lookup(OP.name, **shape.fields).config)}


def summarise(rows):
    def ratios(times):
        return [times(row) / row["tuned"] for row in rows]

    best, heuristic = (
        ratios(lambda row: min(row[peer] for peer in PEERS)),
        ratios(lambda row: row["heuristic"]),
    )
    hosts = [row["host_us"] for row in rows if "host_us" in row]
    ours, quack = (median(host[name] for host in hosts) for name in ("tuned", "quack_tuned"))
    for label, value, target in (
        ("faster than torch", geometric_mean(ratios(lambda row: row["torch"])), ">= 1.4"),
        ("faster than Triton", geometric_mean(ratios(lambda row: row["triton"])), ""),
        ("faster than tuned quack", geometric_mean(ratios(lambda row: row["quack_tuned"])), ">= 1.11"),
        ("faster than the best peer", geometric_mean(best), ">= 1.04"),
        ("  on the worst shape", min(best), ">= 0.97"),
        ("heuristic over tuned", geometric_mean(heuristic), "<= 1.10"),
        ("  on the worst shape", max(heuristic), "<= 1.25"),
        ("tuned over the floor", 1 / geometric_mean(ratios(lambda row: row["floor"])), ""),
        ("host cost, us", ours, ""),
        ("  over quack's", ours / quack, "<= 0.25"),
        ("workspace, MiB", max(row["workspace_bytes"] for row in rows) / 2**20, "< 64"),
    ):
        print(f"{label:28}{value:9.3f}  {target}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--held-out", action="store_true", help="other models, token counts and routing")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    parser.add_argument("--autotuner", action="store_true", help="only time the search of quack's autotuner")
    args = parser.parse_args()
    shapes, device = HELD_OUT if args.held_out else TWENTY, describe(torch.device("cuda:0"))
    if args.autotuner:
        print(f"quack's autotuner: {time_quacks_autotuner(shapes, SeededTensors('cuda:0')):.0f} s")
        return

    # Importing quack patches the compiler, so our kernels are built first.
    prepare([(OP.name, shape.fields) for shape in shapes], torch.device("cuda:0"))
    problems = [OP.problem(shape.fields) for shape in shapes]
    heuristics = [OP.ranked(OP.bucket(problem), device)[0] for problem in problems]
    compile_all(((OP, *pair) for pair in zip(heuristics, problems, strict=True)), device)

    clock, tensors, rows = Clock("cuda:0"), SeededTensors("cuda:0"), []
    rates = ceilings(clock)
    print(f"{device.name}: {rates.bandwidth / 1e12:.2f} TB/s, {rates.flops / 1e12:.0f} TFLOP/s; times in us")
    print(f"{'':18}tokens skew" + "".join(f"{name:>12}" for name in COLUMNS))
    for shape, heuristic in zip(shapes, heuristics, strict=True):
        rows.append(measure(shape, heuristic, clock, tensors, rates))
        times = "".join(f"{rows[-1][name]:12.1f}" for name in COLUMNS)
        print(f"{shape.model:18}{shape.tokens:6}{shape.skew:5}{times}", flush=True)
        if args.json:
            args.json.write_text(json.dumps(rows, indent=1))
    summarise(rows)


if __name__ == "__main__":
    main()
