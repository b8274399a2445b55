"""Seeded inputs for the quantisers."""

from typing import Any

import torch

from tuner.spec.device import Work
from tuner.spec.dtypes import torch_dtype
from tuner.spec.operator import Case, Tensors
from tuner.spec.problem import Problem
from tuner.spec.signature import LEADING, Role, Signature, formats_of, shape_of


def make_case(signature: Signature, problem: Problem, tensors: Tensors) -> Case:
    facts = {
        **problem,
        LEADING: (problem["rows"],),
        "K": problem["cols"],
        "x.dtype": problem["dtype"],
        "gains": 1,
    }
    facts = signature.complete(facts)
    args: dict[str, Any] = dict.fromkeys(signature.record._fields) | {"eps": 1e-6, "block": problem["block"]}
    arrays = [array for array in signature.arrays if problem.get(array.name, True)]
    for array in arrays:
        name, shape, elements = array.name, shape_of(array, facts), formats_of(array, facts)
        dtype = torch_dtype(problem["dtype"] if problem["dtype"] in elements else elements[0])
        if name == "gain":
            args[name] = torch.full(shape, 40.0, device=tensors.device)
        elif array.role is Role.READ:
            args[name] = tensors.normal(name, shape, dtype)
        else:
            args[name] = tensors.output(shape, dtype)
    in_place = ("residual",) if "residual" in signature.by_name else ()
    if in_place:
        args["residual"].copy_(tensors.normal("residual", args["x"].shape, args["x"].dtype))
    outputs = tuple(array.name for array in arrays if array.role is not Role.READ)
    work = Work(sum(args[name].nbytes for name in (*in_place, *(array.name for array in arrays))))
    return Case(args, outputs, in_place, work=work, record=signature.record)
