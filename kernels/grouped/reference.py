"""The definition of the grouped operators, in float32."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tuner.kernels.grouped.fields import Constants
from tuner.spec.problem import Problem


def group_ends(offsets: Tensor, rows: int) -> Tensor:
    """Offsets as every implementation reads them: never falling, and within the rows."""
    return offsets.clamp(0, rows).cummax(0).values


def groups(offsets: Tensor, rows: int) -> Iterator[tuple[int, int, int]]:
    """(expert, start, end) of each group that has rows. This waits for a GPU."""
    ends = group_ends(offsets, rows).tolist()
    for expert, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if end > start:
            yield expert, start, end


def gathered(x: Tensor, gather: Tensor | None) -> Tensor:
    return x if gather is None else x.index_select(0, gather.clamp(0, len(x) - 1))


def activate(preact: Tensor, problem: Problem, constants: Constants) -> Tensor:
    """f(g, u) of a pre-activation (rows, 2N)."""
    run = {"halves": problem["n"], "interleaved": 1, "blocks32": 32}[problem["layout"]]
    gate, up = (part.flatten(1) for part in preact.unflatten(1, (-1, 2, run)).unbind(2))
    if problem["activation"] == "swiglu":
        return torch.nn.functional.silu(gate) * up
    if problem["activation"] == "gelu_tanh_glu":
        return torch.nn.functional.gelu(gate, approximate="tanh") * up
    glu_alpha, linear_offset, low, high = constants
    gate = gate.clamp(max=high)
    return (up.clamp(low, high) + linear_offset) * gate * torch.sigmoid(glu_alpha * gate)


def glu_reference(problem: Problem, args: Mapping[str, Any]) -> dict[str, Tensor]:
    x, w = gathered(args["x"], args["gather"]), args["w"]
    results = {"out": x.new_zeros((len(x), problem["n"]), dtype=torch.float32)}
    if problem["preact"]:
        results["preact"] = x.new_zeros((len(x), 2 * problem["n"]), dtype=torch.float32)
    for expert, start, end in groups(args["offsets"], len(x)):
        preact = exact_product(x[start:end], w[expert].T)
        if args["alpha"] is not None:
            preact *= args["alpha"][expert]
        if args["bias"] is not None:
            preact += args["bias"][expert]
        results["out"][start:end] = activate(preact, problem, args["constants"])
        if args["prob"] is not None:
            results["out"][start:end] *= args["prob"][start:end, None]
        if problem["preact"]:
            results["preact"][start:end] = preact
    return results


def exact_product(a: Tensor, b: Tensor) -> Tensor:
    """a·b of 16-bit matrices, or batches of them, summed and returned in float32."""
    if not a.is_cuda:
        return a.float() @ b.float()
    # Products of 16-bit values are exact in float32, so the tensor cores lose nothing here.
    return (torch.mm if a.dim() == 2 else torch.bmm)(a, b, out_dtype=torch.float32)
