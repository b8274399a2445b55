"""Seeded inputs for the row operators."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tuner.kernels.rows import expression
from tuner.kernels.rows.signature import ROPE_SIGNATURE, ReductionArguments, elementwise_arguments
from tuner.kernels.rows.variants import Variant
from tuner.spec.device import Work
from tuner.spec.dtypes import torch_dtype
from tuner.spec.operator import Case, Tensors
from tuner.spec.problem import Problem


def _at_offset(
    make: Callable[..., Tensor], shape: tuple[int, ...], dtype: torch.dtype, offset: int
) -> Tensor:
    """A contiguous tensor that starts `offset` elements into its buffer."""
    return make((math.prod(shape) + offset,), dtype)[offset:].view(shape)


def _work(args: dict[str, Any], twice: tuple[str, ...] = ()) -> Work:
    tensors = [args[name] for name in (*args, *twice) if isinstance(args[name], Tensor)]
    return Work(bytes=sum(tensor.nbytes for tensor in tensors))


def reduction_case(variant: Variant, problem: Problem, scenario: str, tensors: Tensors) -> Case:
    """`extreme` has rows of very different scale, a large mean, masked entries and FP8 overflow."""
    rows, cols, dtype = problem["rows"], problem["cols"], torch_dtype(problem["dtype"])
    if problem["alignment"] == "aligned":  # The middle of a range of widths may not be.
        cols -= cols % (16 // dtype.itemsize)
    shape, extreme = (rows, cols), scenario == "extreme"
    offset = int(problem["alignment"] == "peeled" and cols * dtype.itemsize % 16 == 0)
    skew = int(problem["alignment"] == "skewed")

    def filled(name: str, offset: int, own: bool) -> Tensor:
        """Seeded tensors are shared between cases, so one that will be changed must be the case's `own`."""
        values = _at_offset(partial(tensors.normal, name), shape, dtype, offset)
        return _at_offset(tensors.output, shape, dtype, offset).copy_(values) if own else values

    x = filled("x", offset + skew, own=variant.in_place or extreme)
    if extreme:
        x[0::3] *= 100
        x[1::3] *= 2**-10
        if variant.statistic == "layer":
            x[2::3] += 30
        if variant.statistic == "softmax":
            x[2::3, : cols - 1 - cols // 8] = -math.inf
    args: dict[str, Any] = {"x": x, "eps": 1e-6, "pdl": not extreme}  # A call uses PDL by default.
    for name in variant.weight_names:
        args[name] = _at_offset(
            partial(tensors.normal, name), (cols,), torch_dtype(problem["weight_dtype"]), skew
        )
    out_dtype = torch_dtype(problem.get("out_dtype", problem["dtype"]))
    if not variant.in_place:
        args["out"] = _at_offset(tensors.output, shape, out_dtype, offset)
    if variant.add:
        args["residual"] = filled("residual", offset + skew * variant.in_place, own=True)
    if variant.quant and extreme:
        args["scale_value"] = 2 / torch.finfo(out_dtype).max
    elif variant.quant:
        args["scale"] = x.new_full((1,), 16 / torch.finfo(out_dtype).max, dtype=torch.float32)
    in_place = tuple(name for name in variant.outputs if name != "out")
    work = _work(args, twice=in_place)
    return Case(args, variant.outputs, in_place, work=work, record=ReductionArguments)


def rope_case(problem: Problem, tensors: Tensors) -> Case:
    """The key does not say how the rows divide into tokens and heads, so this takes up to 32 heads."""
    heads, dtype = math.gcd(problem["rows"], 32), torch_dtype(problem["dtype"])
    tokens, table = problem["rows"] // heads, torch_dtype(problem["table_dtype"])
    shape = (tokens, heads, problem["cols"])
    args = {
        "interleaved": problem["interleaved"],
        "out": tensors.output(shape, dtype),
        "x": _at_offset(
            partial(tensors.normal, "x"), shape, dtype, problem["align"] % (16 // dtype.itemsize)
        ),
        **{name: tensors.normal(name, (tokens, problem["rotated"] // 2), table) for name in ("cos", "sin")},
    }
    return Case(args, ("out",), work=_work(args), record=ROPE_SIGNATURE.call)


def elementwise_case(problem: Problem, tensors: Tensors) -> Case:
    """Inputs with the key's accesses: a slice of wider rows, or one value for each row."""
    operands, rows, cols = expression.operands(problem["inputs"]), problem["rows"], problem["cols"]
    accesses = {access for _, access in operands}
    if accesses & {"sliced", "strided"}:
        cols = max(8, cols + -cols % 8 if "sliced" in accesses else cols)
    args = {"out": tensors.output((rows, cols), torch_dtype(problem["dtype"]))}
    for index, (name, access) in enumerate(operands):
        make, dtype = partial(tensors.normal, f"x{index}"), torch_dtype(name)
        if access in ("dense", "offset"):
            tensor = _at_offset(make, (rows, cols), dtype, int(access == "offset"))
        elif access == "sliced":
            tensor = make((rows, cols + 8), dtype)[:, :cols]
        else:
            tensor = make((rows, 1) if problem["dims"] > 1 else (1, 1), dtype)
        args[f"x{index}"] = tensor
    return Case(args, ("out",), work=_work(args), record=elementwise_arguments(len(operands)))
