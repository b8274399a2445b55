"""Recognises the activation of an experts module by what it computes, not by the model's name."""

from functools import cache, partial
from itertools import product
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from transformers import activations

from tuner.kernels.grouped.reference import activate

# These are our activations that have no constants, by the class of a module's `act_fn`.
_BY_CLASS = {
    activations.SiLUActivation: "swiglu",
    nn.SiLU: "swiglu",
    activations.GELUTanh: "gelu_tanh_glu",
    activations.NewGELUActivation: "gelu_tanh_glu",
    activations.GELUActivation: "gelu_glu",
}
_PLAIN_GATES = {
    "swiglu": nn.functional.silu,
    "gelu_tanh_glu": partial(nn.functional.gelu, approximate="tanh"),
    "gelu_glu": nn.functional.gelu,
}
# Modules keep a clamped gate's constants in these attributes. The trial values all differ, so a gate's result
# shows which of them it has read.
_LIMITS = {"limit": 2.5, "swiglu_limit": 3.5}
_ALPHAS = {"alpha": 1.3, "swiglu_alpha": 1.9}

Form = tuple[str, str, str, float]
"""An activation and, if it is the clamped one, the attributes with its limit and alpha, and its offset."""
_UNKNOWN: Form = ("", "", "", 0.0)
_FORMS: list[Form] = [
    *((activation, "", "", 0.0) for activation in _PLAIN_GATES),
    *product(["swiglu_clamped"], _LIMITS, ["", *_ALPHAS], [0.0, 1.0]),
]


def gate_options(module: Any) -> dict[str, Any] | str:
    """The keywords of `moe_experts` for the module's activation, or the reason that there are none."""
    act_fn = getattr(module, "act_fn", None)
    if not module.has_gate:
        if type(act_fn) is activations.ReLUSquaredActivation:
            return {"activation": "relu2", "layout": "halves"}
        return "its experts have no gate, and their activation is not ReLU²"
    if "_apply_gate" in module.__dict__:
        return "its gate function is replaced on the instance"
    plain = "swiglu" if act_fn is nn.functional.silu else _BY_CLASS.get(type(act_fn), "")
    layout = "halves" if module.is_concatenated else "interleaved"
    gate = type(module)._apply_gate
    read = [(name, module.__dict__.get(name, 0)) for name in _names_read(gate)]
    switches = tuple([(name, value) for name, value in read if value is None or isinstance(value, bool)])
    activation, limit, alpha, offset = _form(gate, plain, layout, switches)
    if not activation:
        return f"its gate is not SwiGLU, clamped SwiGLU or a GELU GLU in the layout {layout!r}"
    options: dict[str, Any] = {"activation": activation, "layout": layout}
    if limit:
        clamp = getattr(module, limit, None)
        if not (isinstance(clamp, int | float) and clamp > 0):
            return f"its {limit} is not a number above zero"
        options.update(clamp=clamp, glu_alpha=getattr(module, alpha) if alpha else 1.0, linear_offset=offset)
    return options


@torch.compiler.assume_constant_result
def _names_read(gate: Any) -> tuple[str, ...]:
    return getattr(getattr(gate, "__code__", None), "co_names", ())


@torch.compiler.assume_constant_result
def _form(gate: Any, plain: str, layout: str, switches: tuple[Any, ...]) -> Form:
    return _recognise(gate, plain, layout, switches)


@cache
def _recognise(gate: Any, plain: str, layout: str, switches: tuple[Any, ...]) -> Form:
    """Which of our activations a gate function computes, found by trying it. `plain` names its `act_fn`.

    It runs on a stand-in for the module, so a gate that depends on anything else is not recognised.
    `switches` are the attributes that are None, True or False in the module, and so in the stand-in.
    """
    sizes = torch.logspace(-2, 5, 57, dtype=torch.float64, device="cpu")
    values = torch.cat([sizes, -sizes])
    pairs = torch.cartesian_prod(values, values)  # (gate and up, 2)
    pairs = pairs.view(-1, 4, 2)
    preact = (pairs.transpose(1, 2) if layout == "halves" else pairs).flatten(1)
    attributes = _LIMITS | _ALPHAS | dict(switches)
    try:
        result = gate(SimpleNamespace(act_fn=_PLAIN_GATES.get(plain), **attributes), preact.clone())
    except Exception:
        return _UNKNOWN
    for form in _FORMS:
        activation, limit_name, alpha_name, offset = form
        limit, alpha = _LIMITS.get(limit_name, 0.0), _ALPHAS.get(alpha_name, 1.0)
        ours = activate(preact, activation, layout, (alpha, offset, -limit, limit))
        if result.shape == ours.shape and torch.allclose(result.double(), ours, rtol=1e-5, atol=1e-7):
            return form
    return _UNKNOWN
