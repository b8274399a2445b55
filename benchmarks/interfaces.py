"""Times every operator eagerly, in a CUDA graph and under torch.compile, and the layer in transformers.

    python -m benchmarks.interfaces [--only NAME]... [--json FILE]

It sweeps nothing, and no kernel or cost model was fitted to its sizes: small, large, and ten times large.
Every result is verified first. Eager and compiled times are by the wall clock, so they
include the host; graphs run with a cold L2. An operator that fails is reported, and the rest still run.
"""

import argparse
import json
import math
import traceback
from dataclasses import replace
from functools import partial
from heapq import nlargest
from pathlib import Path
from statistics import median

import torch

from benchmarks.layer import OURS, PEER, check, experts_pair, forward_work, wall_us
from benchmarks.shapes import Shape
from benchmarks.tuned import prepare
from tuner import ops
from tuner.integrations.transformers import register
from tuner.kernels.formats import FOR_WEIGHTS, ROW_FORMATS
from tuner.kernels.moe.shapes import Layer
from tuner.measure.clock import Clock
from tuner.measure.tensors import SeededTensors
from tuner.measure.verify import Verifier
from tuner.runtime.devices import describe
from tuner.spec import registry

GPU_SIZES = [Shape("", 64, 6, 2560, 1280, tokens) for tokens in (3, 7000, 70_000)]
CPU_SIZES = [Shape("", 8, 2, 256, 128, tokens) for tokens in (3, 70, 700)]
LAYERS = {
    "moe_experts": {},
    "transformers": {},
    "moe_experts in fp8": {"fp8": True},
    **{f"moe_experts in {name}": {"format": name, "alpha": name == "nvfp4"} for name in FOR_WEIGHTS},
    "moe_experts, repacked": {"format": "mxfp4", "repacked": True},
}
"""For each, how its `Layer` differs from one in bf16. The stock call is always in bf16."""
COLUMNS = ("floor", "graph", "torch graph", "eager", "torch eager", "compiled")


def _changing(function, changed, *names):
    """A call that returns nothing, made to return the argument that it changes."""

    def call(a):
        function(*[a[name] for name in names])
        return a[changed]

    return call


def _returning(function, *names):
    return lambda a: function(*[a[name] for name in names])


def _rows(s):
    return {"rows": s.tokens, "cols": s.hidden}


def _groups(s):
    return s.fields


def _fp4(s):
    return _rows(s) | {"format": "nvfp4"}


_GROUPED = ("x", "w", "offsets")
CALLS = {
    "grouped_gemm_glu": (_groups, _returning(ops.grouped_gemm_glu, *_GROUPED)),
    "grouped_gemm": (_groups, _returning(ops.grouped_gemm, *_GROUPED)),
    "grouped_gemm_dglu": (_groups, _returning(ops.grouped_gemm_dglu, *_GROUPED, "preact")),
    "grouped_gemm_wgrad": (_groups, _returning(ops.grouped_gemm_wgrad, *_GROUPED)),
    "grouped_gemm_quant": (_groups, _returning(ops.grouped_gemm_quant, *_GROUPED, "x_scale", "w_scale")),
    "quantize_fp8": (_rows, _returning(ops.quantize_fp8, "x")),
    "gemm": (lambda s: {"rows": s.tokens, "k": s.hidden, "n": s.width}, _returning(ops.gemm, "x", "w")),
    **{name: (_rows, _returning(getattr(ops, name), "x", "weight")) for name in ("rmsnorm", "gemma_rmsnorm")},
    **{
        name: (_rows, _changing(getattr(ops, name), "x", "x", "residual", "weight"))
        for name in ("fused_add_rmsnorm", "gemma_fused_add_rmsnorm")
    },
    "rmsnorm_quant": (_rows, _changing(ops.rmsnorm_quant, "out", "out", "x", "weight", "scale")),
    "fused_add_rmsnorm_quant": (
        _rows,
        _changing(ops.fused_add_rmsnorm_quant, "out", "out", "x", "residual", "weight", "scale"),
    ),
    "quantize": (lambda s: _rows(s) | {"format": "mxfp4"}, lambda a: ops.quantize(a["x"], "mxfp4")),
    "rmsnorm_fp4quant": (_fp4, _changing(ops.rmsnorm_fp4quant, "out", "x", "weight", "out", "scale")),
    "add_rmsnorm_fp4quant": (
        _fp4,
        _changing(ops.add_rmsnorm_fp4quant, "out", "x", "residual", "weight", "out", "scale"),
    ),
    "layernorm": (_rows, _returning(ops.layernorm, "x", "weight", "bias")),
    "softmax": (_rows, _returning(ops.softmax, "x")),
    "rope": (lambda s: {"rows": 32 * s.tokens, "cols": 96}, _returning(ops.rope, "x", "cos", "sin")),
    "elementwise": (_rows, _returning(partial(ops.elementwise, torch.add), "x0", "x1")),
}
"""For each function, its operator's shape at a size, and its call on the tensors of that operator's case."""


def calls_of(name, size):
    """What a call will ask dispatch for."""
    layer = Layer(size.experts, size.top_k, size.hidden, size.width, **LAYERS.get(name, {}))
    return layer.calls(size.tokens, train=False) if name in LAYERS else [(name, CALLS[name][0](size))]


def operator_setups(name, sizes, where):
    """For each size: our function, its argument, any stock call, the least work, and a check of a call."""
    op = registry.get(name)
    for size in sizes:
        problem = op.problem(CALLS[name][0](size))
        case = op.case(problem, op.timed_scenarios[0], SeededTensors(where))
        # Copies are plain tensors, where a case has views between guard bands.
        args = {key: one.clone() if torch.is_tensor(one) else one for key, one in case.args.items()}
        case = replace(case, args=args)
        tensors = {key: one for key, one in args.items() if torch.is_tensor(one)}
        stock, verifier = op.baseline(problem, describe(where)), Verifier(op, problem, case)
        # A norm's FP4 result is decoded where it lies, with its scales.
        verify = partial(verifier.check, returns=not name.endswith("fp4quant"))
        yield CALLS[name][1], tensors, stock and case.call(stock), case.work, verify


def _stored(name, weights, fp8=False, format=None, alpha=False, repacked=False):
    """The layer's keywords for one of its weights, which are rounded in place to what those stand for."""
    if fp8:
        scale = torch.full([len(weights), *(size // 128 for size in weights.shape[1:])], 2.0**-10)
        values = (weights * 2**10).to(torch.float8_e4m3fn)
        weights.copy_(values.to(weights.dtype) * 2**-10)
        return {name: values, f"{name}_scale": scale.to(weights.device)}
    if not format:
        return {name: weights}
    values, scale, *gain = ops.quantize(weights, format)
    weights.copy_(ROW_FORMATS[format].dequantise(values, scale) * (gain[0][:, None, None] if alpha else 1))
    return {
        name: ops.repack(values, format) if repacked else values,
        f"{name}_scale": scale,
        f"{name}_alpha": gain[0] if alpha else None,
        "format": format,
    }


def layer_setups(name, sizes, where):
    pair, form = experts_pair(sizes[0], where), LAYERS[name]
    stored = _stored("gate_up", pair[OURS].gate_up_proj, **form)
    stored |= _stored("down", pair[OURS].down_proj, **form)

    def call(a):
        if name == "transformers":
            return pair[OURS](a["x"], a["index"], a["weights"])
        return ops.moe_experts(a["x"], top_k_index=a["index"], top_k_weights=a["weights"], **stored)

    for size in sizes:
        logits, index = size.routing()
        x = torch.randn(size.tokens, size.hidden, device=where, dtype=torch.bfloat16)
        args = {"x": x, "index": index.to(where), "weights": logits.softmax(1).to(x)}
        stock = partial(pair[PEER], *args.values())
        work = forward_work(size, index, 1 if "fp8" in form else 0.5 if form else 2)
        work = replace(work, bits=8) if "fp8" in form else work
        # FP8 rounds the activations too, twice.
        yield call, args, stock, work, partial(_check_layer, stock, 0.08 if "fp8" in form else 0.02)


def _check_layer(stock, tolerance, call):
    check({OURS: lambda: [call()], PEER: lambda: [stock()]}, tolerance)


def measure(name, sizes, clock):
    torch.compiler.reset()
    where, compiled = clock.device, None
    setups = (layer_setups if name in LAYERS else operator_setups)(name, sizes, where)
    for size, (function, args, stock, work, verify) in zip(sizes, setups, strict=True):
        compiled = compiled or torch.compile(function, fullgraph=True, dynamic=True)
        calls = {"eager": partial(function, args), "compiled": partial(compiled, args)}
        graphs = {"graph": clock.capture(calls["eager"])}
        if stock:
            calls["torch eager"], graphs["torch graph"] = stock, clock.capture(stock)
        for call in (calls["eager"], calls["compiled"], graphs["graph"]):
            verify(call)
        us = {column: median(times) for column, times in clock.rounds(graphs, 7).items()}
        del graphs
        us |= wall_us(calls, where, repeats=max(1, min(50, int(3000 / us["graph"]))), rounds=3)
        us["floor"] = describe(where).floor_us(work)
        yield {"name": name, "tokens": size.tokens} | {one: us.get(one) or math.nan for one in COLUMNS}


def summarise(rows, sizes):
    small, large, tenfold = ([row for row in rows if row["tokens"] == size.tokens] for size in sizes)
    earlier = {row["name"]: row["graph"] for row in large}
    for title, among, gap in (
        ("graph over torch's", rows, lambda row: row["graph"] / row["torch graph"]),
        ("eager over torch's", rows, lambda row: row["eager"] / row["torch eager"]),
        ("graph over the floor", large + tenfold, lambda row: row["graph"] / row["floor"]),
        ("compiled over eager", rows, lambda row: row["compiled"] / row["eager"]),
        ("eager at the small size, us", small, lambda row: row["eager"]),
        ("ten times the size, over once", tenfold, lambda row: row["graph"] / earlier[row["name"]]),
    ):
        known = [row for row in among if not math.isnan(gap(row))]
        worst = (f"{gap(row):.2f} {row['name']} {row['tokens']}" for row in nlargest(3, known, gap))
        print(f"worst {title}: {', '.join(worst)}")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", action="append", choices=[*CALLS, *LAYERS])
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    args = parser.parse_args()
    where = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    names, sizes = args.only or [*CALLS, *LAYERS], CPU_SIZES if where.type == "cpu" else GPU_SIZES
    prepare([call for name in names for size in sizes for call in calls_of(name, size)], where, sweep=False)
    register()

    clock, rows, failed = Clock(where), [], sorted(set(ops.__all__) - {*CALLS, *LAYERS, "repack"})
    print(f"{describe(where).name}, times in us\n{'tokens':>32}" + "".join(f"{one:>13}" for one in COLUMNS))
    for name in names:
        try:
            for row in measure(name, sizes, clock):
                rows.append(row)
                times = "".join(f"{row[one]:13.1f}" for one in COLUMNS)
                print(f"{name:25}{row['tokens']:7}{times}", flush=True)
        except (Exception, SystemExit):
            traceback.print_exc(limit=-6)
            failed.append(name)
        if args.json:
            args.json.write_text(json.dumps(rows, indent=1))
    summarise(rows, sizes)
    if failed:
        raise SystemExit(f"not timed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
