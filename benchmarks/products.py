"""Times `grouped_gemm` and `grouped_gemm_dglu` beside quack's `gemm` and `gemm_dgated`, on a Hopper GPU.

    python -m benchmarks.products [--held-out] [--no-sweep]

The shapes are the experts layer's second product, and its backward with the gradient of `prob` and the
recomputed result. quack runs the best of its autotuner's configs, chosen on the clock that then times it.
"""

from functools import partial
from statistics import geometric_mean, median

import torch

from benchmarks.quack_configs import finalists
from benchmarks.shapes import LAYERS, OTHER_LAYERS
from benchmarks.tuned import parser_for, prepare
from tuner.kernels.grouped.inputs import make_case
from tuner.kernels.grouped.operators import GROUPED_GEMM, GROUPED_GEMM_DGLU
from tuner.measure.clock import Clock
from tuner.measure.tensors import SeededTensors
from tuner.measure.verify import Verifier
from tuner.ops import grouped_gemm, grouped_gemm_dglu
from tuner.runtime.devices import describe

TRAINING = {"prob": True, "dprob": True, "act": True, "layout": "interleaved"}  # quack has no other layout.


def problems(shape):
    second = {**shape.fields, "k": shape.width, "n": shape.hidden}
    return [(GROUPED_GEMM, second), (GROUPED_GEMM_DGLU, shape.fields | TRAINING)]


def contenders(op, case):
    """Our call, and quack's as a function of its config."""
    from quack.gemm_interface import gemm_dgated, gemm_tuned

    x, w, offsets, out, preact, prob = map(case.args.get, ("x", "w", "offsets", "out", "preact", "prob"))
    starts = torch.cat([offsets.new_zeros(1), offsets])

    def plain(config):
        result = torch.empty_like(out)
        gemm_tuned.fn(x, w.mT, result, cu_seqlens_m=starts, config=config)
        return result

    def dgated(config):
        scaled = {"colvec_scale": prob, "colvec_reduce": True}
        return gemm_dgated(x, w, preact, "swiglu", **scaled, cu_seqlens_m=starts, config=config)[0]

    if op is GROUPED_GEMM:
        return partial(grouped_gemm, x, w, offsets), plain
    results = {"return_dprob": True, "return_act": True}
    return partial(
        grouped_gemm_dglu, x, w, offsets, preact, layout="interleaved", prob=prob, **results
    ), dgated


def measure(op, fields, shape, clock, tensors):
    problem = op.problem(fields)
    case = make_case(op.kind, problem, shape.group_sizes(), tensors)
    ours, quack = contenders(op, case)
    calls = {"ours": ours} | finalists(quack, clock)
    verifier = Verifier(op, problem, case)
    for call in calls.values():
        verifier.check(call, returns=True)
    samples = clock.time(calls, **shape.timing)
    return median(samples.pop("ours")), min(map(median, samples.values()))


def main(where):
    args = parser_for(__doc__).parse_args()
    shapes = OTHER_LAYERS if args.held_out else LAYERS
    # Importing quack patches the compiler, so our kernels are built first.
    prepare(
        [(op.name, fields) for shape in shapes for op, fields in problems(shape)], where, not args.no_sweep
    )

    clock, tensors, rows = Clock(where), SeededTensors(where), []
    print(f"{describe(where).name}, times in us: ours / quack\n{'':18}tokens{'grouped_gemm':>20}{'dGLU':>20}")
    for shape in shapes:
        rows.append([measure(op, fields, shape, clock, tensors) for op, fields in problems(shape)])
        cells = "".join(f"{ours:11.1f} /{quack:7.1f}" for ours, quack in rows[-1])
        print(f"{shape.model:18}{shape.tokens:6}{cells}", flush=True)
    for (op, _), times in zip(problems(shapes[0]), zip(*rows, strict=True), strict=True):
        gains = [quack / ours for ours, quack in times]
        print(f"{op.name:18}{geometric_mean(gains):6.3f} times faster, worst {min(gains):.3f}  (>= 1)")


if __name__ == "__main__":
    main(torch.device("cuda:0"))
