"""Seeded inputs for the sort and the combine."""

import torch

from tuner.kernels.moe.signature import COMBINE, SORT
from tuner.spec.device import Work
from tuner.spec.dtypes import torch_dtype
from tuner.spec.operator import Case, Tensors
from tuner.spec.problem import Problem


def sort_case(problem: Problem, scenario: str, tensors: Tensors) -> Case:
    """In the scenario `skipped`, a third of the ids name no expert."""
    experts, shape = problem["experts"], (problem["tokens"], problem["top_k"])
    slots, dtype = shape[0] * shape[1], getattr(torch, problem["index_dtype"])
    generator = tensors.generator("routing")
    popularity = torch.exp(0.9 * torch.randn(experts, generator=generator))
    index = torch.multinomial(popularity, slots, replacement=True, generator=generator)
    if scenario == "skipped":
        # The last has the low half of a valid id.
        strays = torch.tensor([experts, experts + 1, -1, torch.iinfo(dtype).max // 2 + 1])
        picks = torch.randint(3 * len(strays), (slots,), generator=generator)
        index = torch.where(picks < len(strays), strays[picks % len(strays)], index)
    args = {
        "index": index.view(shape).to(tensors.device, dtype),
        "offsets": tensors.output((experts,), torch.int32),
        "tokens": tensors.output((slots,), torch.int32),
        "rows": tensors.output(shape, torch.int32),
    }
    work = Work(bytes=slots * (dtype.itemsize + 8) + 4 * experts)
    return Case(args, outputs=("offsets", "tokens", "rows"), work=work, record=SORT.call)


def combine_case(problem: Problem, scenario: str, tensors: Tensors) -> Case:
    """In the scenario `skipped`, a third of the rows are in no group, and hold NaN."""
    tokens, top_k, cols = problem["tokens"], problem["top_k"], problem["cols"]
    slots, dtype, device = tokens * top_k, torch_dtype(problem["dtype"]), tensors.device
    y, live = tensors.normal("y", (slots, cols), dtype), slots
    weights = tensors.normal("weights", (tokens, top_k), torch.float32 if scenario == "skipped" else dtype)
    if scenario == "skipped":
        y, live = y.clone(), slots * 2 // 3
        y[live:] = torch.nan
    args = {
        "y": y,
        "rows": torch.randperm(slots, generator=tensors.generator("rows")).view(tokens, -1).int().to(device),
        "offsets": torch.tensor([live // 2, live], dtype=torch.int32, device=device),
        "weights": None if scenario == "unweighted" else weights,
        "out": tensors.output((tokens, cols), dtype),
    }
    return Case(args, outputs=("out",), work=Work(bytes=2 * (live + tokens) * cols), record=COMBINE.call)
