"""The host side: from an operator's arguments to launches of the kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tuner.kernels.common.triton.example import MetaTensors
from tuner.kernels.common.triton.fp8 import row_quantiser
from tuner.kernels.common.triton.memory import strided, strided_bytes, untyped
from tuner.kernels.common.triton.program import Program, has_fp8, has_pdl
from tuner.kernels.formats import FORMATS, ROW_FORMATS
from tuner.kernels.fp8.format import BLOCK, blocks
from tuner.kernels.grouped import kinds, strides
from tuner.kernels.grouped.inputs import make_case
from tuner.kernels.grouped.reference import unrounded
from tuner.kernels.grouped.signature import Arguments
from tuner.kernels.grouped.triton import kernel, listed, quantise
from tuner.kernels.grouped.triton.plan import (
    Plan,
    make_plan,
    quantises_later,
    resident_blocks,
    searched_experts,
)
from tuner.kernels.quantise.kernel import block_quantiser
from tuner.kernels.quantise.signature import QuantiserArguments
from tuner.spec.config import Config
from tuner.spec.device import Device
from tuner.spec.implementation import Launch
from tuner.spec.problem import Problem
from tuner.spec.support import capability


def _matrix(problem: Problem, device: Device) -> Callable[[Tensor | None], Any]:
    """How to pass a tensor that may be in e4m3."""
    is_scaled = FORMATS[kinds.weight_format(problem)].scale is not None
    return strided_bytes if is_scaled and not has_fp8(device) else strided


def _most_tiles(rows: int, experts: int, height: int) -> int:
    """The most row tiles of any routing. Each group may end in a short tile, as may the rows of no group."""
    return (rows + min(rows, experts + 1) * (height - 1)) // height


def _boxes(x: Any, w: Any, gathered: bool, plan: Plan) -> tuple[TensorDescriptor | None, TensorDescriptor]:
    """The TMA descriptors of the operands. Gathered rows have none."""
    if w.is_cuda:  # Encoding a descriptor needs a CUDA context, which a new thread lacks.
        torch._C._cuda_setDevice(torch._C._cuda_getDevice())
    if plan.paired:
        w, box = w.unflatten(1, (2, -1)), [1, 2, plan.tile_columns, plan.step_k]
    elif plan.w_major == "k":
        box = [1, plan.tile_n, plan.step_k]
    else:
        w, box = w.mT, [1, plan.step_k, plan.tile_n]
    x_boxes = None if gathered else TensorDescriptor.from_tensor(x, [plan.tile_m, plan.step_k])
    return x_boxes, TensorDescriptor.from_tensor(w, box)


def _product(kind: str, config: Config, problem: Problem, device: Device) -> Callable[..., None]:
    """A launch of the main loop, which writes to `out` and `out_scale` in place of the record's."""
    plan, tma = make_plan(kind, config, problem, device, pdl=has_pdl(device)), config["tma"]
    experts, n = problem["experts"], problem["k" if kind == "wgrad" else "n"]
    k = problem["k"]
    column_tiles, matrix = -(-n // (plan.parts * plan.tile_columns)), _matrix(problem, device)
    scales = strides.block_scales({"format": plan.format})
    hinted = (*strides.MATRICES, *scales, "n", "rows" if kind == "wgrad" else "k")
    starts_of = listed.starts(device) if "w_list" in problem else None
    # Triton divides the stages between a load of indices and the loads that use them.
    stages = 2 * config["stages"] - 1 if plan.gathered else config["stages"]
    options = {"num_warps": config["warps"], "num_stages": stages}
    if capability(device.arch) == 90:
        # Left alone, the compiler often takes the registers of a further block.
        threads = 32 * config["warps"] * resident_blocks(config, problem, device)
        options["maxnreg"] = min(255, max(128, 65536 // threads // 8 * 8))
    product = Program(
        kernel.product, plan, device, hinted=hinted, vary=not problem["aligned"], pdl=plan.pdl, **options
    )

    def multiply(args: Arguments, out: Tensor, out_scale: Tensor | None) -> None:
        w, w_starts = (args.w[0][None], starts_of(args.w)) if starts_of else (args.w, None)
        (x, w), gather = strides.as_product(kind, args.x, w), args.gather
        (tokens, depth), rows = x.shape, out.shape[-2]
        if kind == "wgrad":
            w, out = w.expand(experts, -1, -1), out.flatten(0, 1)
            tokens, depth = (depth, w.shape[2]) if plan.gathered == "dy" else (w.shape[2], depth)
        if kind in ("wgrad", "dense"):
            row_tiles = experts * -(-rows // plan.tile_m)
        else:
            row_tiles = _most_tiles(rows, experts, plan.tile_m)
        sums = None if args.dprob is None else args.dprob.new_empty((column_tiles, rows))
        call = kernel.Call(  # Naming every field would cost a microsecond for each call.
            matrix(x),
            matrix(w),
            strided(args.preact),
            matrix(out),
            strided(args.act),
            matrix(args.x_scale),
            None if args.w_scale is None else matrix(strides.as_weights(kind, args.w_scale)),
            None if args.w_zero is None else strided(strides.as_weights(kind, args.w_zero)),
            w_starts,
            matrix(out_scale),
            strided(args.offsets),
            None if gather is None else (gather.data_ptr(), gather.stride(0) * gather.itemsize // 4),
            untyped(args.bias),
            untyped(args.alpha),
            untyped(args.prob),
            args.constants and tuple(args.constants),
            dprob=strided(sums),
            experts=experts,
            tokens=tokens,
            rows=rows,
            n=n,
            k=depth if kind == "wgrad" else k,
        )
        boxes = _boxes(x, w, gather is not None, plan) if tma else (None, None)
        product(out.device, row_tiles * column_tiles, call, *boxes)
        if sums is not None:
            torch.sum(sums, 0, out=args.dprob)

    return multiply


def _second_pass(problem: Problem, device: Device) -> Callable[[Arguments, Tensor], None]:
    """A launch that makes the quantised results from the unrounded one."""
    experts, vary, matrix = problem["experts"], not problem["aligned"], _matrix(problem, device)
    if problem["dtype"] in ROW_FORMATS:
        quantise_blocks = block_quantiser(problem["dtype"], device, vary=vary)
        return lambda args, values: quantise_blocks(QuantiserArguments(values, args.out, args.out_scale))
    if not (problem["columnwise"] or problem["amax"]):
        quantise_rows = row_quantiser(device, vary=vary)
        return lambda args, values: quantise_rows(values, args.out, args.out_scale)
    hinted = (*strides.MATRICES, "unrounded", "width")
    by_groups = Program(
        quantise.by_groups, searched_experts(problem), device, hinted=hinted, vary=vary, num_warps=8
    )

    def launch(args: Arguments, values: Tensor) -> None:
        if args.columnwise is not None:
            args.column_scale.fill_(1)  # The groups may need fewer blocks than there is room for.
        if args.amax is not None:
            args.amax.zero_()
        rows, width = values.shape
        results = quantise.Results(
            unrounded=strided(values),
            offsets=strided(args.offsets),
            out=matrix(args.out),
            out_scale=strided(args.out_scale),
            columnwise=matrix(args.columnwise),
            column_scale=strided(args.column_scale),
            amax=strided(args.amax),
            experts=experts,
            rows=rows,
            width=width,
        )
        by_groups(values.device, _most_tiles(rows, experts, BLOCK) * blocks(width), results)

    return launch


def bind(kind: str, config: Config, problem: Problem, device: Device) -> Launch:
    multiply = _product(kind, config, problem, device)
    if not (quantises_later(kind, config, problem) or problem.get("columnwise") or problem.get("amax")):
        return lambda args: multiply(args, args.out, args.out_scale)
    second_pass = _second_pass(problem, device)

    def in_two_passes(args: Arguments) -> None:
        values = unrounded(kind, problem, args.out)
        multiply(args, values, None)
        second_pass(args, values)

    return in_two_passes


def example(kind: str, problem: Problem) -> Arguments:
    """Arguments with no memory, for which a launch compiles what the problem's calls will need."""
    case = make_case(kind, {**problem, "rows": 2}, torch.ones(problem["experts"]), MetaTensors())
    return Arguments(**case.args)
