"""The layer's forward pass, as calls of the operators.

A row is one of a token's `top_k` choices. `moe_sort` orders the rows by expert, with a stable counting sort
that puts skipped ones last. `grouped_gemm_glu` reads each row's token in place, `grouped_gemm` multiplies by
`down`, and `moe_combine` sums each token's rows by their weights, in float32 and in a fixed order.
"""

from functools import partial
from typing import Any

from torch import Tensor

from tuner.kernels.fp8.functions import QUANTIZE
from tuner.kernels.grouped.functions import GLU_FP8, QUANT
from tuner.kernels.grouped.gradients import GLU, LISTED, PACKED, PLAIN
from tuner.kernels.moe.routing import COMBINE, SORT
from tuner.runtime.chain import Plans
from tuner.runtime.lists import ExpertList
from tuner.spec.dtypes import dtype_name
from tuner.spec.implementation import Launch


def forward(plans: Plans, call: Any, first: Launch = GLU.run, second: Launch = PLAIN.run) -> Any:
    """The result, followed in training by what the backward pass needs besides the inputs."""
    offsets, tokens, rows = SORT.run(call.top_k_index.contiguous(), call.gate_up.shape[0], plans=plans)
    act = first(
        call.x, call.gate_up, offsets, tokens, bias=call.gate_up_bias, activation=call.activation,
        layout=call.layout, constants=call.constants, ep=call.ep, return_preact=call.training, plans=plans,
    )  # fmt: skip
    act, preact = act if call.training else (act, None)  # (rows, N), (rows, 2N)
    y = second(act, call.down, offsets, bias=call.down_bias, ep=call.ep, plans=plans)  # (rows, H)
    del act
    out = COMBINE.run(y, rows, offsets, call.top_k_weights.contiguous(), plans=plans)
    return (out, offsets, tokens, rows, preact) if call.training else out


def forward_listed(plans: Plans, call: Any) -> Any:
    return forward(plans, call._replace(gate_up=ExpertList(call.gate_up)), LISTED.glu.run, LISTED.plain.run)


def forward_w4(plans: Plans, call: Any) -> Any:
    first = {"w_scale": call.gate_up_scale, "w_zero": call.gate_up_zero, "alpha": call.gate_up_alpha}
    second = {"w_scale": call.down_scale, "w_zero": call.down_zero, "alpha": call.down_alpha}
    glu = partial(PACKED.glu.run, format=call.format, **first)
    plain = partial(PACKED.plain.run, format=call.format, **second)
    return forward(plans, call, glu, plain)


def forward_fp8(plans: Plans, call: Any) -> Tensor:
    """Each token is quantised once, and the first product quantises its own result."""
    offsets, tokens, rows = SORT.run(call.top_k_index.contiguous(), call.gate_up.shape[0], plans=plans)
    x, scale = QUANTIZE.run(call.x, plans=plans)
    bias = None if call.gate_up_bias is None else call.gate_up_bias.float()
    act, scale = GLU_FP8.run(
        x, call.gate_up, offsets, tokens, scale, call.gate_up_scale, bias, activation=call.activation,
        layout=call.layout, constants=call.constants, ep=call.ep, out_dtype="e4m3", plans=plans,
    )  # fmt: skip
    y = QUANT.run(
        act, call.down, offsets, x_scale=scale, w_scale=call.down_scale, bias=call.down_bias, ep=call.ep,
        out_dtype=dtype_name(call.x.dtype), plans=plans,
    )  # fmt: skip
    return COMBINE.run(y, rows, offsets, call.top_k_weights.contiguous(), plans=plans)
