"""The quantisers' results in plain PyTorch, which are also their reference."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tuner.kernels.formats import ROW_FORMATS, RowFormat
from tuner.kernels.quantise import reference
from tuner.kernels.quantise.signature import QuantiserArguments
from tuner.spec.implementation import Launch
from tuner.spec.problem import Problem


def format_of(problem: Problem) -> RowFormat:
    block = problem["cols"] if problem["format"] == "int8" else problem["block"]
    return replace(ROW_FORMATS[problem["format"]], block=block)


def unrounded(args: Mapping[str, Any], rows: slice = slice(None)) -> dict[str, Tensor]:
    """These rows of `out` before they are quantised, and of the results that are not, in float32."""
    x = args["x"].view(-1, args["x"].shape[-1])
    values, results = x[rows].float(), {}
    if args["residual"] is not None:
        values = results["residual"] = values + args["residual"].view_as(x)[rows]
    if args["weight"] is not None:
        values = values * (values.square().mean(1, keepdim=True) + args["eps"]).rsqrt() * args["weight"]
    if args["normed"] is not None:
        results["normed"] = values
    if (gain := args["gain"]) is not None:
        values = values * gain[torch.arange(len(x), device=x.device)[rows] // (len(x) // len(gain)), None]
    return results | {"out": values}


def stored(problem: Problem, args: Mapping[str, Any], values: Tensor) -> dict[str, Tensor]:
    """The quantised results, from rows in float32."""
    form = format_of(problem)
    if form.element.startswith("int"):
        parts = reference.quantise_integers(form, values, args["scale"].dtype, args["zero"] is not None)
    else:
        parts = reference.quantise_floats(form, values)
    return dict(zip(("out", "scale", "zero"), parts, strict=False))


def bind(problem: Problem, chunk: int) -> Launch:
    """A launch that takes about `chunk` values at a time."""
    step = max(1, chunk // problem["cols"])

    def launch(given: QuantiserArguments) -> None:
        args, count = given._asdict(), given.x.numel() // problem["cols"]
        if given.swizzled is not None:
            places = reference.swizzled_places(count, problem["cols"] // problem["block"], given.x.device)
            swizzled = given.swizzled.view(torch.uint8).zero_()
        for rows in (slice(first, first + step) for first in range(0, count, step)):
            results = unrounded(args, rows)
            results |= stored(problem, args, results["out"])
            for name, value in results.items():
                if args[name] is not None:
                    args[name].view(count, -1)[rows] = value
            if given.swizzled is not None:
                swizzled[places[rows]] = results["scale"].view(torch.uint8)

    return launch
