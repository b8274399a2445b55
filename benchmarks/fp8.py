"""Times the FP8 products beside our bf16 GLU and PyTorch's FP8 products, on a Hopper GPU.

    python -m benchmarks.fp8 [--held-out] [--no-sweep]

PyTorch's grouped product takes a scale for each row, and its dense product is given one for each matrix.
"""

from statistics import geometric_mean, median

import torch
from torch.nn.functional import silu

from benchmarks.shapes import LAYERS, OTHER_LAYERS
from benchmarks.tuned import parser_for, prepare
from tuner.kernels.grouped.inputs import make_case
from tuner.kernels.grouped.operators import GROUPED_GEMM_GLU as GLU
from tuner.kernels.grouped.operators import GROUPED_GEMM_QUANT as QUANT
from tuner.measure.clock import Clock
from tuner.measure.tensors import SeededTensors
from tuner.ops import grouped_gemm_glu, grouped_gemm_quant
from tuner.runtime.devices import describe

LARGE = {"experts": 4, "rows": 4 * 8192, "k": 7168, "n": 4096}
OPERANDS = ("x", "w", "offsets")


def worst_row(op, problem, case, result):
    """The largest error of a row, in norm, against float32 on the dequantised inputs."""
    exact = op.reference(problem, case.args)["out"]
    return float(((result - exact).norm(dim=1) / exact.norm(dim=1)).max())


def medians(clock, calls, **timing):
    return {name: median(times) for name, times in clock.time(calls, **timing).items()}


def measure_glu(shape, clock, tensors):
    problem, sizes = GLU.problem({**shape.fields, "dtype": "e4m3"}), shape.group_sizes()
    case, wide = (make_case("glu", one, sizes, tensors) for one in (problem, GLU.problem(shape.fields)))
    (x, w, offsets), wide_operands = ([one.args[name] for name in OPERANDS] for one in (case, wide))
    scales = {name: case.args[name] for name in ("x_scale", "w_scale")}
    row_scales = scales["x_scale"][:, 0].contiguous(), scales["w_scale"].new_full(w.shape[:2], 1e-4)

    def stock():
        preact = torch._scaled_grouped_mm(x, w.mT, *row_scales, offs=offsets, out_dtype=torch.bfloat16)
        gate, up = preact.chunk(2, dim=1)
        return silu(gate) * up

    calls = {
        "fp8": lambda: grouped_gemm_glu(x, w, offsets, **scales),
        "bf16": lambda: grouped_gemm_glu(*wide_operands),
        "torch": stock,
    }
    row = {"error": worst_row(GLU, problem, case, calls["fp8"]())}
    return row | medians(clock, calls, **shape.timing)


def measure_large(clock, tensors):
    problem = QUANT.problem(LARGE)
    case = QUANT.case(problem, "even", tensors)
    x, w, *rest = (case.args[name] for name in (*OPERANDS, "x_scale", "w_scale"))
    one = torch.full((), 1e-3, device=x.device)

    def dense(fast):
        return lambda: torch._scaled_mm(x, w[0].T, one, one, out_dtype=torch.bfloat16, use_fast_accum=fast)

    calls = {"ours": lambda: grouped_gemm_quant(x, w, *rest), "dense": dense(False), "fast": dense(True)}
    error = worst_row(QUANT, problem, case, calls["ours"]())
    return {name: case.work.flops / us / 1e6 for name, us in medians(clock, calls, rounds=200).items()}, error


def main(where):
    args = parser_for(__doc__).parse_args()
    shapes = [shape for shape in (OTHER_LAYERS if args.held_out else LAYERS) if shape.tokens > 1]
    problems = [
        (GLU.name, {**shape.fields, "dtype": dtype}) for dtype in ("e4m3", "bf16") for shape in shapes
    ]
    prepare([*problems, (QUANT.name, LARGE)], where, not args.no_sweep)

    clock, tensors, rows = Clock(where), SeededTensors(where), []
    print(f"{describe(where).name}, times in us\n{'':18}tokens       FP8      bf16     torch  error, %")
    for shape in shapes:
        rows.append(row := measure_glu(shape, clock, tensors))
        times = "".join(f"{row[name]:10.1f}" for name in ("fp8", "bf16", "torch"))
        print(f"{shape.model:18}{shape.tokens:6}{times}{100 * row['error']:10.2f}", flush=True)
    for peer, target in (("bf16", ">= 1.6"), ("torch", ">= 1.75, worst >= 1")):
        gains = [row[peer] / row["fp8"] for row in rows]
        print(f"faster than {peer:6}{geometric_mean(gains):6.2f}, worst {min(gains):.2f}  ({target})")
    rates, error = measure_large(clock, tensors)
    print("TFLOP/s: ours {ours:.0f}, _scaled_mm {dense:.0f}, with use_fast_accum {fast:.0f}".format(**rates))
    print(f"  {rates['ours'] / rates['dense']:.3f} of _scaled_mm  (>= 0.9)")
    print(f"worst row's error: {100 * max(error, *(row['error'] for row in rows)):.2f}%  (< 0.5%)")


if __name__ == "__main__":
    main(torch.device("cuda:0"))
