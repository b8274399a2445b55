"""Times the experts layer with its products held to the Triton implementation, on any GPU.

    python -m benchmarks.triton_layer [PHASE...] [--peer MODULE:FUNCTION] [--budget 120s] [--no-sweep]

model      a sweep of Qwen3-30B-A3B's forward pass, from an empty database and cache
forward    the layer in bf16 and in FP8, in CUDA graphs with a cold L2: on the heuristic, and after a sweep
training   forward and backward by the wall clock, on the heuristic, beside transformers' `grouped_mm`

The targets of `forward` are set against vLLM's Triton layer. A peer is a function of (x, gate_up, down, ids,
weights, gate_up_scale, down_scale), with None for the scales in bf16, that returns a call without arguments.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from functools import cache, partial
from pathlib import Path
from pkgutil import resolve_name
from statistics import geometric_mean, median
from tempfile import TemporaryDirectory

import torch

import tuner
from benchmarks.shapes import DEEPSEEK_RANK, GLM_AIR, GRANITE, MIXTRAL, QWEN3_30B, Shape
from benchmarks.tuned import prepare, tune
from tuner.kernels.moe.shapes import Layer
from tuner.measure.clock import Clock
from tuner.ops import moe_experts
from tuner.runtime.devices import describe

MODELS = [QWEN3_30B, MIXTRAL, GLM_AIR, GRANITE, DEEPSEEK_RANK]
CASES = [Shape(*model, tokens) for model in MODELS for tokens in (1, 48, 700, 5000)] + [
    Shape(*MODELS[0], 16384)
]
TRAINING = [Shape(*model, tokens) for model in MODELS for tokens in (2048, 16384)]
TARGETS = {
    ("bf16", "peer", "heuristic"): ">= 1, worst >= 0.87",
    ("bf16", "peer", "tuned"): ">= 1.05",
    ("fp8", "peer", "tuned"): ">= 1",
}


def calls_of(shape, dtype="bf16", train=False):
    layer = Layer(shape.experts, shape.top_k, shape.hidden, shape.width, fp8=dtype == "fp8")
    return list(layer.calls(shape.tokens, train))


@cache
def weights_of(experts, rows, cols, dtype):
    values = torch.empty(experts, rows, cols, device="cuda", dtype=torch.bfloat16)
    if dtype == "bf16":
        return values.normal_(std=cols**-0.5), None
    scales = (0.5 + torch.rand(experts, rows // 128, cols // 128, device="cuda")) * cols**-0.5 / 64
    return values.normal_(std=64).to(torch.float8_e4m3fn), scales


def inputs_of(shape, dtype):
    gate_up, gate_up_scale = weights_of(shape.experts, 2 * shape.width, shape.hidden, dtype)
    down, down_scale = weights_of(shape.experts, shape.hidden, shape.width, dtype)
    x, (logits, ids) = torch.randn(shape.tokens, shape.hidden, device="cuda").bfloat16(), shape.routing()
    return x, gate_up, down, ids.int().cuda(), logits.softmax(1).cuda(), gate_up_scale, down_scale


def ours(*inputs):
    *tensors, gate_up_scale, down_scale = inputs
    return partial(moe_experts, *tensors, gate_up_scale=gate_up_scale, down_scale=down_scale)


def summarise(title, gains, target=""):
    print(
        f"{title}: {geometric_mean(gains):.3f} times faster, {min(gains):.2f} to {max(gains):.2f}  {target}"
    )


def forward(where, args):
    clock, cases = Clock(where), [(dtype, shape) for dtype in ("bf16", "fp8") for shape in CASES]
    calls = [call for dtype, shape in cases for call in calls_of(shape, dtype)]
    prepare(calls, where, sweep=False)
    inputs = {(dtype, shape): inputs_of(shape, dtype) for dtype, shape in cases}
    # A graph keeps the kernels that it captured, so the heuristic can be timed beside the winners.
    graphs = {case: {"heuristic": clock.capture(ours(*inputs[case]))} for case in cases}
    if not args.no_sweep:
        tune([call for call in calls if call[0].startswith("grouped")], device=str(where), budget=args.budget)
        tuner.refresh()
    rows = {"bf16": [], "fp8": []}
    for dtype, shape in cases:
        captured = graphs.pop((dtype, shape))
        for name, build in {
            "tuned": ours,
            **({"peer": resolve_name(args.peer)} if args.peer else {}),
        }.items():
            captured[name] = clock.capture(build(*inputs[dtype, shape]))
            result, expected = captured[name]().float(), captured["heuristic"]().float()
            if not (result - expected).norm() < 0.03 * expected.norm():
                raise SystemExit(f"{name} and the heuristic differ on {shape} in {dtype}")
        clock.warm(captured, 0.4 if shape.tokens > 1024 else 0.02)
        times = clock.rounds(captured, 101 if shape.tokens == 1 else 15)
        rows[dtype].append(row := {name: median(samples) for name, samples in times.items()})
        print(
            f"{dtype:5}{shape.model:16}{shape.tokens:6}", *(f"{name} {us:7.1f}" for name, us in row.items())
        )
    for dtype, own in rows.items():
        for slow, fast in (("peer", "heuristic"), ("peer", "tuned"), ("heuristic", "tuned")):
            if slow in own[0]:
                gains = [row[slow] / row[fast] for row in own]
                summarise(f"{dtype}, {fast} over {slow}", gains, TARGETS.get((dtype, slow, fast), ""))
    weights_of.cache_clear()


def training(where, args):
    from benchmarks import layer

    prepare([call for shape in TRAINING for call in calls_of(shape, train=True)], where, sweep=False)
    layer.register()
    gains = []
    for shape in TRAINING:
        pair, (logits, ids) = layer.experts_pair(shape, where), shape.routing()
        x, dout = torch.randn(2, shape.tokens, shape.hidden, device=where, dtype=torch.bfloat16)
        steps = layer.training_steps(pair, x, ids.to(where), logits.softmax(1).to(x), dout)
        times = layer.wall_us(steps, where, repeats=3, rounds=3)
        print(f"{shape.model:16}{shape.tokens:6}", *(f"{name} {us:7.0f}" for name, us in times.items()))
        gains.append(times[layer.PEER] / times[layer.OURS])
    summarise("forward and backward", gains, ">= 1.3")


def model(where, args):
    _, experts, top_k, hidden, width = MODELS[0]
    config = {"model_type": "qwen3_moe", "num_experts": experts, "num_experts_per_tok": top_k}
    config |= {"hidden_size": hidden, "moe_intermediate_size": width, "dtype": "bfloat16"}
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        empty = {
            "TUNER_DB": f"{folder}/tuner.db",
            "TUNER_CACHE_DIR": folder,
            "TRITON_CACHE_DIR": f"{folder}/triton",
        }
        command = [
            sys.executable,
            "-m",
            "tuner",
            "sweep",
            "--model",
            folder,
            "--device",
            str(where),
            "--json",
        ]
        start = time.perf_counter()
        done = subprocess.run(command, env=os.environ | empty, stdout=subprocess.PIPE, check=True)
        seconds, report = time.perf_counter() - start, json.loads(done.stdout)
    trials, failures = (sum(result[name] for result in report["results"]) for name in ("trials", "failures"))
    print(f"model: {seconds:.0f} s (< 180), {len(report['results'])} buckets, {failures} of {trials} failed")


def main():
    phases = {phase.__name__: phase for phase in (model, forward, training)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("phases", nargs="*", metavar="PHASE", default=list(phases))
    parser.add_argument("--peer", metavar="MODULE:FUNCTION")
    parser.add_argument("--budget", help="for the sweep of `forward`")
    parser.add_argument("--no-sweep", action="store_true", help="time only the heuristic")
    args, where = parser.parse_args(), torch.device("cuda:0")
    with TemporaryDirectory() as folder:
        os.environ.setdefault("TUNER_DB", f"{folder}/tuner.db")
        os.environ["TUNER_IMPL"] = "triton"
        print(f"{describe(where).name}, times in us")
        for name in args.phases:
            phases[name](where, args)


if __name__ == "__main__":
    main()
