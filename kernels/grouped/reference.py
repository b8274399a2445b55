"""The definition of the grouped operators, in float32."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from tuner.kernels.formats import E4M3, ROW_FORMATS, RowFormat
from tuner.kernels.fp8 import reference as fp8
from tuner.kernels.grouped import kinds, signature, strides
from tuner.kernels.grouped.kinds import Constants
from tuner.kernels.quantise import reference as blockwise
from tuner.runtime.lists import ExpertList
from tuner.spec.problem import Problem

_BATCH_VALUES = 1 << 25
# A larger weight gradient is not held in float32, but computed again in pieces for each comparison.
_MOST_HELD_VALUES = 1 << 26
_GELU_FORMS = {"gelu_tanh_glu": "tanh", "gelu_glu": "none"}


def group_ends(offsets: Tensor | None, rows: int) -> Tensor:
    """Offsets that never fall and stay within the rows. The dense case is one group."""
    return torch.tensor([rows]) if offsets is None else offsets.clamp(0, rows).cummax(0).values


def groups(ends: Tensor) -> Iterator[tuple[int, slice]]:
    """Each expert that has rows, and its rows. This waits for a GPU."""
    bounds = [0, *ends.tolist()]
    for expert in range(len(ends)):
        if bounds[expert + 1] > bounds[expert]:
            yield expert, slice(bounds[expert], bounds[expert + 1])


def gathered(x: Tensor, gather: Tensor | None) -> Tensor:
    """The picked rows. As in the kernels, an index out of range picks the nearest row."""
    return x if gather is None else x.index_select(0, gather.clamp(0, x.shape[0] - 1))


class _Weights:
    """Weights that are put together in float32 as experts are picked: all at once, they might not fit."""

    def __init__(self, width: int, decode: Callable[..., Tensor], *parts: Tensor | None) -> None:
        self.shape, self._decode, self._parts = (None, width), decode, parts

    def __getitem__(self, experts: Any) -> Tensor:
        # PyTorch cannot index the 8-bit floats, or uint16.
        bits = {1: torch.int8, 2: torch.int16, 4: torch.int32}
        parts = [one for one in self._parts if one is not None]
        return self._decode(*(part.view(bits[part.itemsize])[experts].view(part.dtype) for part in parts))


def operands(kind: str, problem: Problem, args: Mapping[str, Any]) -> tuple[Tensor, Any]:
    """The x and the w of x·wᵀ."""
    x, name = args["x"], kinds.weight_format(problem)
    if problem.get("gathered") == "dy":
        return strides.as_product(kind, x, gathered(args["w"], args["gather"]))
    if args["w_scale"] is None:
        w = ExpertList(args["w"]) if "w_list" in problem else args["w"]
        return strides.as_product(kind, gathered(x, args["gather"]), w)
    stored = [strides.as_weights(kind, args[part]) for part in ("w", "w_scale", "w_zero")]
    decode: Callable[..., Tensor]
    if name == "e4m3":
        x, decode = E4M3.decode(x, args["x_scale"]), partial(E4M3.decode, dims=(-2, -1))
    elif args["x_scale"] is not None:
        x, decode = ROW_FORMATS[name].dequantise(x, args["x_scale"]), ROW_FORMATS[name].dequantise
    else:
        x, decode = x.float(), partial(_dequantise_weights, ROW_FORMATS[name], problem["w_major"])
    return gathered(x, args["gather"]), _Weights(kinds.weight_rows(kind, problem), decode, *stored)


def _dequantise_weights(form: RowFormat, along: str, *parts: Tensor) -> Tensor:
    return form.dequantise(*parts) if along == "k" else form.dequantise(*(part.mT for part in parts)).mT


def owners(ends: Tensor, rows: int) -> Tensor:
    """The expert of each row, and E for a row of no group."""
    return torch.searchsorted(ends, torch.arange(rows, device=ends.device, dtype=ends.dtype), right=True)


def unrounded(kind: str, problem: Problem, out: Tensor) -> Tensor:
    """Room for the result in float32, before any of it is packed."""
    width = problem["n"] * (kinds.preacts_per_column(problem["activation"]) if kind == "dglu" else 1)
    return out.new_empty((out.shape[0], width), dtype=torch.float32)


def quantise(problem: Problem, args: Mapping[str, Any], out: Tensor, ends: Tensor) -> dict[str, Tensor]:
    """What a product of scaled operands makes of its float32 result."""
    results = {"out": out}
    if form := ROW_FORMATS.get(problem["out_dtype"]):
        results["out"], results["out_scale"] = blockwise.quantise_floats(form, out)
    if problem["out_dtype"] == "e4m3":
        results["out"], results["out_scale"] = fp8.quantise_rows(out)
    if problem.get("columnwise"):
        count = len(args["column_scale"])
        scale = fp8.scale_of(fp8.largest_of(out, fp8.column_blocks(ends, len(out), count), count))
        results |= {"columnwise": out / fp8.column_scales(scale, ends, len(out)), "column_scale": scale}
    if problem.get("amax"):
        by_row = out.abs().amax(1, keepdim=True)
        results["amax"] = fp8.largest_of(by_row, owners(ends, len(out)), len(ends))[:, 0]
    return results


def decode(output: str, args: Mapping[str, Any]) -> Tensor:
    """A result as the verifier compares it.

    The columnwise copy is multiplied out, as a block of it may be a single value that is all but zero, whose
    sign and scale mean nothing.
    """
    if output == "columnwise":
        rows = len(args[output])
        return args[output].float() * fp8.column_scales(
            args["column_scale"], group_ends(args["offsets"], rows), rows
        )
    if output == "column_scale":
        return args[output].masked_fill(args[output] == 1, 0)
    return blockwise.as_numbers(args[output], is_scale=output == "out_scale")


def exact_product(a: Tensor, b: Tensor) -> Tensor:
    """a·b of two matrices, or batches of them, summed and returned in float32."""
    if not a.is_cuda or a.dtype == torch.float32:
        return a.float() @ b.float()
    # Products of 16-bit values are exact in float32, so the tensor cores lose nothing here.
    return (torch.mm if a.dim() == 2 else torch.bmm)(a, b, out_dtype=torch.float32)


def _paired(preact: Tensor, layout: str) -> Tensor:
    """A view of shape (rows, runs, 2, columns of a run), with the gates before the ups."""
    run = {"halves": preact.shape[1] // 2, "interleaved": 1, "blocks32": 32}[layout]
    return preact.unflatten(1, (-1, 2, run))


def activate(preact: Tensor, activation: str, layout: str, constants: Constants) -> Tensor:
    """f(g, u) of a pre-activation (rows, 2N)."""
    if activation == "relu2":
        return preact.relu().square()
    gate, up = _paired(preact, layout).unbind(2)
    if activation == "swiglu_clamped":
        glu_alpha, linear_offset, low, high = constants
        gate = gate.clamp(max=high)
        return ((up.clamp(low, high) + linear_offset) * gate * torch.sigmoid(glu_alpha * gate)).flatten(1)
    if activation == "swiglu":
        return (up * silu(gate)).flatten(1)
    return (up * gelu(gate, approximate=_GELU_FORMS[activation])).flatten(1)


def preact_gradient(
    grad: Tensor, preact: Tensor, activation: str, layout: str, constants: Constants
) -> Tensor:
    """The backward of `activate`, written out because it also runs where autograd is off."""
    if activation == "relu2":
        return grad * (2 * preact.relu())
    gate, up = _paired(preact, layout).unbind(2)
    grad = grad.reshape(gate.shape)
    if activation == "swiglu_clamped":
        glu_alpha, linear_offset, low, high = constants
        scaled = glu_alpha * gate.clamp(max=high)
        by_gate = torch.ops.aten.silu_backward(grad * (up.clamp(low, high) + linear_offset), scaled)
        by_up = grad * gate.clamp(max=high) * torch.sigmoid(scaled)
        both = by_gate.masked_fill(gate > high, 0), by_up.masked_fill((up < low) | (up > high), 0)
    elif activation == "swiglu":
        both = torch.ops.aten.silu_backward(grad * up, gate), grad * silu(gate)
    else:
        by_gate = torch.ops.aten.gelu_backward(grad * up, gate, approximate=_GELU_FORMS[activation])
        both = by_gate, grad * gelu(gate, approximate=_GELU_FORMS[activation])
    return torch.stack(both, 2).flatten(1)


def finish(
    kind: str, problem: Problem, args: Mapping[str, Any], product: Tensor, rows: slice, experts: Any
) -> dict[str, Tensor]:
    """The results for these rows, from their x·wᵀ. `experts` is their expert, or each one's."""
    if args["alpha"] is not None:
        product = product * args["alpha"][experts, None]
    if args["bias"] is not None:
        product = product + args["bias"][experts]

    def weighted(values: Tensor) -> Tensor:
        return values if args["prob"] is None else values * args["prob"][rows, None]

    if kind not in ("glu", "dglu"):
        return {"out": weighted(product)}
    gate = (problem["activation"], problem["layout"], args["constants"])
    if kind == "glu":
        return {"out": weighted(activate(product, *gate)), "preact": product}
    preact = args["preact"][rows].to(product.dtype)
    results = {"out": preact_gradient(weighted(product), preact, *gate)}
    if problem["act"] or problem["dprob"]:
        value = activate(preact, *gate)
        results |= {"act": weighted(value), "dprob": (product * value).sum(1)}
    return results


def _weight_gradient(problem: Problem, args: Mapping[str, Any]) -> Iterator[Tensor]:
    """The result, a few experts at a time."""
    x, w = operands("wgrad", problem, args)
    rows_of, out = dict(groups(group_ends(args["offsets"], x.shape[1]))), args["out"]
    step = max(1, _BATCH_VALUES // out[0].numel())
    for first in range(0, len(out), step):
        piece = out.new_zeros(out[first : first + step].shape, dtype=torch.float32)
        for expert in rows_of.keys() & range(first, first + step):
            piece[expert - first] = exact_product(x[:, rows_of[expert]], w[0, :, rows_of[expert]].T)
        yield piece


def reference(kind: str, problem: Problem, args: Mapping[str, Any]) -> dict[str, Any]:
    if kind == "wgrad":
        pieces = partial(_weight_gradient, problem, args)
        return {"out": pieces if args["out"].numel() > _MOST_HELD_VALUES else torch.cat(list(pieces()))}
    results: dict[str, Any] = {
        name: torch.zeros_like(args[name], dtype=torch.float32) for name in signature.results(kind, problem)
    }
    results["out"] = unrounded(kind, problem, args["out"]).zero_()
    x, w = operands(kind, problem, args)
    ends = group_ends(args["offsets"], len(x))
    # Small groups share one pass over their products, or the host's work for each would outlast the GPU's.
    experts, batch_rows = owners(ends, len(x)), max(1, _BATCH_VALUES // w.shape[1])
    for _, batch in groupby(groups(ends), lambda group: group[1].start // batch_rows):
        parts = dict(batch)
        rows = slice(parts[min(parts)].start, parts[max(parts)].stop)
        products = [exact_product(x[part], w[expert].T) for expert, part in parts.items()]
        product = torch.cat(products) if len(products) > 1 else products[0]
        values = finish(kind, problem, args, product, rows, experts[rows])
        for name in results.keys() & values.keys():
            results[name][rows] = values[name]
    if form := ROW_FORMATS.get(problem.get("out_dtype", "")):
        results["out"], results["out_scale"] = blockwise.expected(
            form, results["out"], lambda: args["out_scale"]
        )
    elif "out_dtype" in problem:
        results |= quantise(problem, args, results["out"], ends)
        results = {name: decode(name, {**args, **results}) for name in results}
    return results
