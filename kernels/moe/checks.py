"""Checks the tensors of a `moe_experts` call against each other."""

from typing import Any

import torch
from torch import Tensor

from tuner.kernels.grouped.checks import expect
from tuner.runtime.dispatch import MAX_SIGNATURES
from tuner.spec.errors import InputError

_passed: set[tuple[Any, ...]] = set()


def check_layer(*tensors: Any) -> None:
    if torch.compiler.is_compiling():
        return _check(*tensors)
    signature = tuple([(t.shape, t.dtype, t.device) if isinstance(t, Tensor) else type(t) for t in tensors])
    if signature not in _passed:
        _check(*tensors)
        if len(_passed) >= MAX_SIGNATURES:
            _passed.clear()
        _passed.add(signature)


def _check(
    x: Any, gate_up: Any, down: Any, index: Any, weights: Any, gate_up_bias: Any, down_bias: Any
) -> None:
    sizes: dict[str, Any] = {}

    def fit(name: str, tensor: Any, labels: tuple[str, ...], *dtypes: torch.dtype) -> None:
        expect(name, tensor, labels, dtypes, sizes, x)

    fit("x", x, ("tokens", "H"), torch.bfloat16, torch.float16)
    fit("gate_up", gate_up, ("E", "2N", "H"), x.dtype)
    if sizes["2N"] % 2:
        raise InputError(f"gate_up has {sizes['2N']} rows for each expert, but needs N gates and N ups")
    sizes["N"] = sizes["2N"] // 2
    fit("down", down, ("E", "H", "N"), x.dtype)
    fit("top_k_index", index, ("tokens", "top_k"), torch.int64, torch.int32)
    fit("top_k_weights", weights, ("tokens", "top_k"), torch.float32, x.dtype)
    if gate_up_bias is not None:
        fit("gate_up_bias", gate_up_bias, ("E", "2N"), torch.float32, x.dtype)
    if down_bias is not None:
        fit("down_bias", down_bias, ("E", "H"), torch.float32, x.dtype)
