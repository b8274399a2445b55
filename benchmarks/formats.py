"""Times the experts layer on 4-bit weights beside the same layer in bf16, in CUDA graphs with a cold L2.

    python -m benchmarks.formats [--quick] [--held-out] [--no-sweep] [--peer MODULE:FUNCTION...]

The weights are repacked, and gpt-oss-20b's are also timed as they are stored. Its target is set against
`triton_kernels`. A peer takes the arguments of `moe_experts` for the stored layer, and returns a call without
arguments. Of several peers, the fastest counts in each case.
"""

from dataclasses import replace
from functools import cache, partial
from pkgutil import resolve_name
from statistics import median

import torch

from benchmarks.shapes import DEEPSEEK_LITE, GPT_OSS, PHI, QWEN3_30B, Shape
from benchmarks.triton_layer import summarise
from benchmarks.tuned import parser_for, prepare, tune
from tuner import refresh
from tuner.kernels.formats import FOR_WEIGHTS, ROW_FORMATS
from tuner.kernels.grouped.kinds import DEFAULT_CONSTANTS
from tuner.kernels.grouped.reference import activate
from tuner.kernels.moe.shapes import Layer
from tuner.measure.clock import STEADY_S, Clock
from tuner.ops import moe_experts, quantize, repack
from tuner.runtime.devices import describe

SHIPPED = (GPT_OSS, "mxfp4")
MODELS = [GPT_OSS, QWEN3_30B]
HELD_OUT = [DEEPSEEK_LITE, PHI]
TOKENS = (1, 16, 256, 2048, 16384)
TARGETS = {16: ">= 2.8", 256: ">= 2.8", 16384: ">= 0.87"}
CHECKED_TOKENS = 256
MATRICES = ("gate_up", "down")


def gate_of(model):
    if model == GPT_OSS:
        return {"activation": "swiglu_clamped", "layout": "interleaved"}
    return {"activation": "swiglu", "layout": "halves"}


def calls_of(model, format, tokens):
    layer = Layer(*model[1:], **gate_of(model), bias=model == GPT_OSS, format=format, alpha=format == "nvfp4")
    yield from replace(layer, repacked=True).calls(tokens, train=False)
    if (model, format) == SHIPPED:
        yield from layer.calls(tokens, train=False)


@cache
def weights_of(model, format, where):
    """The keywords of `moe_experts` that do not depend on the tokens. Every format holds the same numbers."""
    if format:
        given = weights_of(model, None, where) | {"format": format}
        for name in MATRICES:
            parts = (name, f"{name}_scale", f"{name}_alpha")
            given |= zip(parts, quantize(given[name], format), strict=False)
        return given
    (_, experts, _, hidden, width), given = model, gate_of(model)
    for name, rows, cols in (("gate_up", 2 * width, hidden), ("down", hidden, width)):
        given[name] = torch.empty(experts, rows, cols, device=where, dtype=torch.bfloat16).normal_(
            0, cols**-0.5
        )
        if model == GPT_OSS:
            given[f"{name}_bias"] = torch.randn(experts, rows, device=where) / 10
    return given


def in_float32(x, top_k_index, top_k_weights, format, **given):
    def product(rows, name, expert):
        w = ROW_FORMATS[format].dequantise(given[name][expert], given[f"{name}_scale"][expert])
        alpha, bias = given.get(f"{name}_alpha"), given.get(f"{name}_bias")
        return rows @ w.T * (1 if alpha is None else alpha[expert]) + (0 if bias is None else bias[expert])

    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in top_k_index.unique().tolist():
        token, slot = torch.where(top_k_index == expert)
        preact = product(x[token].float(), "gate_up", expert)
        act = activate(preact, given["activation"], given["layout"], DEFAULT_CONSTANTS)
        out.index_add_(0, token, product(act, "down", expert) * top_k_weights[token, slot, None])
    return out


def measure(model, formats, tokens, peers, clock):
    """The median time of each layer and peer, and the error of its worst row among the first tokens."""
    shape, where = Shape(*model, tokens), clock.device
    logits, ids = (tensor.to(where) for tensor in shape.routing())
    batch = {"top_k_index": ids.int(), "top_k_weights": logits.softmax(1)}
    batch["x"] = torch.randn(tokens, shape.hidden, device=where).bfloat16()
    first = {name: tensor[:CHECKED_TOKENS] for name, tensor in batch.items()}
    captured = {"bf16": clock.capture(partial(moe_experts, **batch, **weights_of(model, None, where)))}
    errors = {}
    for format in formats:
        weights = weights_of(model, format, where)
        repacked = {name: repack(weights[name], format) for name in MATRICES}
        calls = {format: partial(moe_experts, **batch, **weights | repacked)}
        if (model, format) == SHIPPED:
            calls["stored"] = partial(moe_experts, **batch, **weights)
            calls |= {peer: resolve_name(peer)(**batch, **weights) for peer in peers}
        expected = in_float32(**first, **weights)
        for name, call in calls.items():
            captured[name] = clock.capture(call)
            difference = captured[name]().view(tokens, -1)[:CHECKED_TOKENS] - expected
            errors[name] = float((difference.norm(dim=1) / expected.norm(dim=1)).max())
            if not errors[name] < 0.03:
                raise SystemExit(f"{name} is off by {errors[name]:.1%} on {shape}")
    clock.warm(captured, STEADY_S if tokens > 1024 else 0.02)
    times = clock.rounds(captured, 11 if tokens > 1024 else 31)
    return {name: median(samples) for name, samples in times.items()}, errors


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--quick", action="store_true", help="no sweep, and gpt-oss in its own format only")
    parser.add_argument("--budget", help="for the sweep")
    parser.add_argument("--peer", nargs="+", default=[], metavar="MODULE:FUNCTION")
    parser.add_argument("--device", default="cuda:0", type=torch.device)
    args = parser.parse_args()
    cases = [
        (model, ("mxfp4",) if args.quick and model == GPT_OSS else FOR_WEIGHTS, tokens)
        for model in (HELD_OUT if args.held_out else MODELS)
        for tokens in (TOKENS if model == GPT_OSS or not args.quick else TARGETS)
    ]
    calls = [
        call
        for model, formats, tokens in cases
        for one in (None, *formats)
        for call in calls_of(model, one, tokens)
    ]
    if not (args.quick or args.no_sweep):
        tune(
            [call for call in calls if call[0].startswith("grouped")],
            device=str(args.device),
            budget=args.budget,
        )
        refresh()
    prepare(calls, args.device, sweep=False)
    print(f"{describe(args.device).name}: time in us, and the worst row's error")
    clock, over_bf16, over_peer, worst = Clock(args.device), {}, {}, dict.fromkeys(FOR_WEIGHTS, 0.0)
    for model, formats, tokens in cases:
        times, errors = measure(model, formats, tokens, args.peer, clock)
        columns = [f"{name} {times[name]:7.1f} {error:.2%} " for name, error in errors.items()]
        print(f"{model[0]:17}{tokens:6}  bf16 {times['bf16']:7.1f} ", *columns, flush=True)
        for format in formats:
            over_bf16.setdefault(tokens, []).append(times["bf16"] / times[format])
            worst[format] = max(worst[format], errors[format])
        for name in ("mxfp4", "stored") if args.peer and model == GPT_OSS else ():
            over_peer.setdefault(name, []).append(min(times[peer] for peer in args.peer) / times[name])
    for name, gains in over_peer.items():
        summarise(f"gpt-oss-20b, {name}, over the peer", gains, ">= 1.35, worst >= 1")
    for tokens, target in TARGETS.items():
        summarise(f"over bf16 at {tokens} tokens", over_bf16[tokens], f"worst {target}")
    print("worst row:", *(f"{format} {error:.2%}" for format, error in worst.items()), " < 0.5%")


if __name__ == "__main__":
    main()
