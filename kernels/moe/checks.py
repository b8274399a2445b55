"""Checks the tensors of a `moe_experts` call against each other."""

from typing import Any

import torch
from torch import Tensor

from tuner.kernels.grouped.checks import expect, refuse_formats
from tuner.kernels.grouped.signature import derived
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


def _check(*tensors: Any) -> None:
    x, gate_up, down, index, weights, gate_up_bias, down_bias, gate_up_scale, down_scale = tensors
    refuse_formats(
        {"gate_up": gate_up, "down": down, "gate_up_scale": gate_up_scale, "down_scale": down_scale}
    )
    sizes: dict[str, Any] = {}

    def fit(name: str, tensor: Any, labels: tuple[str, ...], *dtypes: torch.dtype) -> None:
        expect(name, tensor, labels, dtypes, sizes, x)

    fit("x", x, ("tokens", "H"), torch.bfloat16, torch.float16)
    fit("gate_up", gate_up, ("E", "2N", "H"), x.dtype, torch.float8_e4m3fn)
    sizes.update(derived({**sizes, "K": sizes["H"]}))
    fit("down", down, ("E", "H", "N"), gate_up.dtype)
    if gate_up.dtype == torch.float8_e4m3fn:
        sizes["H/128"] = sizes["K/128"]
        fit("gate_up_scale", gate_up_scale, ("E", "2N/128", "H/128"), torch.float32)
        fit("down_scale", down_scale, ("E", "H/128", "N/128"), torch.float32)
    elif not (gate_up_scale is down_scale is None):
        raise InputError(
            f"gate_up is {gate_up.dtype}, but scales are for torch.float8_e4m3fn: leave them out"
        )
    fit("top_k_index", index, ("tokens", "top_k"), torch.int64, torch.int32)
    fit("top_k_weights", weights, ("tokens", "top_k"), torch.float32, x.dtype)
    if gate_up_bias is not None:
        fit("gate_up_bias", gate_up_bias, ("E", "2N"), torch.float32, x.dtype)
    if down_bias is not None:
        fit("down_bias", down_bias, ("E", "H"), torch.float32, x.dtype)
