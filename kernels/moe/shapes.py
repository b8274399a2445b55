"""The problems that `moe_experts` poses to its operators, known ahead of any call."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tuner.kernels.grouped.kinds import preacts_per_column

Call = tuple[str, dict[str, Any]]
"""An operator's name, and a shape."""


def gathers_backward(width: int) -> bool:
    """Whether the backward products read the tokens in place.

    That slows them by up to a tenth, which for wide experts is more than a copy in expert order takes.
    """
    return width <= 2048


@dataclass(frozen=True)
class Layer:
    """One rank's part of an experts layer."""

    experts: int
    top_k: int
    hidden: int
    width: int
    dtype: str = "bf16"
    activation: str = "swiglu"
    layout: str = "halves"
    transposed: bool = False
    """Whether the weights are stored as (E, H, 2N) and (E, N, H)."""
    bias: bool = False
    ep: int = 1
    fp8: bool = False
    """Whether the weights are block-scaled e4m3. `dtype` is then that of the activations."""
    copies: int = 1
    """How many of the layer's tokens one token of the model can become."""
    format: str | None = None
    """The format of 4-bit weights, which are never `transposed`."""
    group: int | tuple[int, int] = 32
    """The values of int4 that share a scale: in both weights, or in the first and in the second."""
    zero: bool = False
    """Whether int4 has zero points."""
    alpha: bool = False
    """Whether each matrix of 4-bit weights has a further scale, as in nvfp4."""
    repacked: bool = False
    """Whether 4-bit weights have been through `repack`."""
    listed: bool = False
    """Whether the weights are lists, with one tensor for each expert."""

    def workload(self, max_tokens: int, train: bool) -> Iterator[Call]:
        """A call in every bucket that up to `max_tokens` tokens can reach: doubling skips none."""
        most = max_tokens * self.copies
        for power in range((most - 1).bit_length() + 1):
            yield from self.calls(min(1 << power, most), train)

    def calls(self, tokens: int, train: bool) -> Iterator[Call]:
        """Those of a forward pass, and with `train` also those of a forward and backward pass."""
        hidden, width, slots = self.hidden, self.width, {"tokens": tokens, "top_k": self.top_k}
        groups = {"experts": self.experts, "rows": tokens * self.top_k, "dtype": self.dtype, "ep": self.ep}
        gate = {"activation": self.activation, "layout": self.layout}
        forward = {**groups, "w_major": "n" if self.transposed else "k", "bias": self.bias}
        gate_up, down = self._weight_fields()
        first = {**forward, **gate_up, **gate, "k": hidden, "n": width, "gather": True}
        second = {**forward, **down, "k": width, "n": hidden}
        yield "moe_sort", {**slots, "experts": self.experts}
        if self.fp8:
            yield "quantize_fp8", {"rows": tokens, "cols": hidden, "dtype": self.dtype}
            yield "grouped_gemm_glu", {**first, "dtype": "e4m3", "out_dtype": "e4m3"}
            yield "grouped_gemm_quant", {**second, "dtype": "e4m3", "out_dtype": self.dtype}
        else:
            yield "grouped_gemm_glu", first
            yield "grouped_gemm", second
        yield "moe_combine", {**slots, "cols": hidden, "dtype": self.dtype}
        if not train:
            return
        backward = {**groups, "w_major": "k" if self.transposed else "n"}
        preacts = preacts_per_column(self.activation) * width
        yield "grouped_gemm_glu", {**first, "preact": True}
        gathers = gathers_backward(width)
        results = {"gather": gathers, "prob": True, "dprob": True, "act": True}
        yield "grouped_gemm_dglu", {**backward, **down, **gate, **results, "k": hidden, "n": width}
        yield "grouped_gemm", {**backward, **gate_up, "k": preacts, "n": hidden}
        trained = () if self.format else ((preacts, self.transposed), (width, not self.transposed))
        for other, tokens_are_dy in trained:
            k, n, by_token = (other, hidden, "dy") if tokens_are_dy else (hidden, other, "x")
            gathered = by_token if gathers else "none"
            yield "grouped_gemm_wgrad", {**groups, "k": k, "n": n, "gathered": gathered}
        if self.bias:  # The first bias's gradient is a product with eight columns of ones.
            yield "grouped_gemm_wgrad", {**groups, "k": preacts, "n": 8}

    def _weight_fields(self) -> list[dict[str, Any]]:
        """What tells how they are stored, for the products with the first weights and with the second."""
        if self.format is None:
            return [{"w_list": True} if self.listed else {}] * 2
        fields = {"w_dtype": self.format, "alpha": self.alpha}
        if self.repacked:
            fields["w_repacked"] = True
        if self.format != "int4":
            return [fields] * 2
        groups = self.group if isinstance(self.group, tuple) else (self.group, self.group)
        return [{**fields, "group": group, "w_zero": self.zero} for group in groups]
