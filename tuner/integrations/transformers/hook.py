"""From an experts module to a call of `moe_experts`. Sweeps plan from the same functions."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS, FP8Experts
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from tuner.integrations.models.sizes import EXPERT_COUNT, TOP_K
from tuner.integrations.transformers.gates import gate_options
from tuner.kernels.fp8.format import BLOCK
from tuner.kernels.moe.layer import moe_experts
from tuner.runtime.notices import warn_once

NAME = "tuner"
HAS_ALL_TO_ALL = "ep_dispatch_experts" in ALL_PARALLEL_STYLES
"""In transformers 5.17, expert parallelism always gives every rank the whole routing."""
HALF_TYPES = (torch.bfloat16, torch.float16)
_PLAIN_TENSORS = (Tensor, nn.Parameter)

Arguments = dict[str, Any]
"""The arguments of `moe_experts` that come from the module: its weights, uncopied, and its activation."""


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    given = arguments(module, hidden_states)
    if not isinstance(given, str):
        dtype = hidden_states.dtype if "down_scale" in given else product_type(given["down"], hidden_states)
        return run(module, given, dtype, hidden_states, top_k_index, top_k_weights)
    warn_unserved(type(module).__name__, given)
    own = ALL_FP8_EXPERTS_FUNCTIONS if isinstance(module, FP8Experts) else ALL_EXPERTS_FUNCTIONS
    default = own["auto" if "auto" in own else "grouped_mm"]
    return default(module, hidden_states, top_k_index, top_k_weights)


@torch.compiler.assume_constant_result
def warn(message: str) -> None:
    warn_once(message, message)


def warn_unserved(name: str, cause: str) -> None:
    warn(f'experts_implementation="{NAME}" cannot serve {name}, as {cause}: it runs transformers\' own code')


def experts_modules(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """The modules that take `experts_implementation`, with their names."""
    return ((name, module) for name, module in model.named_modules() if hasattr(module, "is_concatenated"))


def sizes(module: Any) -> torch.Size:
    """The number of experts, the hidden size and the experts' width."""
    return torch.Size((module.down_proj.mT if module.is_transposed else module.down_proj).shape)


def gate_of(module: Any) -> Arguments | str:
    """The arguments that do not depend on the weights, or the reason that the module cannot be served."""
    if module.__dict__.get("has_post_expert_norm"):
        return "a norm follows each of its experts"
    return gate_options(module)


def arguments(module: Any, x: Tensor) -> Arguments | str:
    """The module's arguments for a call on `x`, or the reason that it cannot be served."""
    given = gate_of(module)
    if isinstance(given, str):
        return given
    first = "gate_up_proj" if module.has_gate else "up_proj"
    gate_up, down = getattr(module, first), module.down_proj
    if type(gate_up) not in _PLAIN_TENSORS or type(down) not in _PLAIN_TENSORS:
        return f"its weights are a {type(gate_up).__name__}, not plain tensors"
    if isinstance(module, FP8Experts):
        if cause := _fp8_refusal(module, gate_up, x):
            return cause
        given["gate_up_scale"] = getattr(module, f"{first}_scale_inv")
        given["down_scale"] = module.down_proj_scale_inv
    elif product_type(gate_up, x) not in HALF_TYPES:
        return f"its weights are {gate_up.dtype}, not bfloat16 or float16"
    if module.has_bias:
        given["gate_up_bias"], given["down_bias"] = getattr(module, f"{first}_bias"), module.down_proj_bias
    if module.is_transposed:
        gate_up, down = gate_up.transpose(1, 2), down.transpose(1, 2)
    given["gate_up"], given["down"] = gate_up, down
    return given


def _fp8_refusal(module: Any, gate_up: Tensor, x: Tensor) -> str | None:
    if gate_up.dtype != torch.float8_e4m3fn:
        return "its weights are not e4m3"
    splits_a_block = module.has_gate and gate_up.shape[1] % (2 * BLOCK)
    if splits_a_block or tuple(module.block_size or ()) != (BLOCK, BLOCK):
        return f"its gates, ups and scales are not in blocks of {BLOCK} by {BLOCK}"
    if module.activation_scheme != "dynamic":
        return "its activations have static scales"
    if x.dtype not in HALF_TYPES:
        return f"its input is {x.dtype}, not bfloat16 or float16"
    if torch.is_grad_enabled() and (x.requires_grad or any(one.requires_grad for one in module.parameters())):
        return "the layer has no backward in FP8, and this call is outside torch.no_grad()"
    return None


def product_type(weights: Tensor, x: Tensor) -> torch.dtype:
    """Under autocast the eager implementation multiplies in the autocast type, whatever the weights' is."""
    device = x.device.type
    autocast = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if autocast else weights.dtype


def run(
    module: Any, given: Arguments, dtype: torch.dtype, x: Tensor, index: Tensor, weights: Tensor
) -> Tensor:
    """Call `moe_experts` with activations of `dtype`, and return the type of `x`."""
    if "down_scale" not in given:
        given["gate_up"], given["down"] = _cast(given["gate_up"], dtype), _cast(given["down"], dtype)
    elif given.get("format") != "mxfp4":
        wanted = dtype if "format" in given else torch.float32
        for name in ("gate_up_scale", "down_scale"):
            given[name] = _cast(given[name], wanted)
    if "down_bias" in given:
        for name in ("gate_up_bias", "down_bias"):
            given[name] = _cast(given[name], dtype)
    weights = weights if weights.dtype == dtype else weights.float()
    ep = _ranks_sharing_the_routing(getattr(module, "config", None), given["down"].shape[0], x, index)
    out = moe_experts(_cast(x, dtype), top_k_index=index, top_k_weights=weights, ep=ep, **given)
    return _cast(out, x.dtype)


def _ranks_sharing_the_routing(config: Any, experts: int, x: Tensor, index: Tensor) -> int:
    """The `ep` of a call: how many ranks get this same routing, and each skip the others' experts.

    An all-to-all brings a rank only its own rows, each with one id. For a model that picks one expert
    anyway, only transformers' default tells the two apart: it uses the all-to-all in training.
    """
    ranks = max(1, config_size(config, EXPERT_COUNT) // experts)
    if ranks == 1 or index.shape[1] > 1 or not HAS_ALL_TO_ALL:
        return ranks
    training = torch.is_grad_enabled() and x.requires_grad
    return 1 if training or config_size(config, TOP_K) > 1 else ranks


def config_size(config: Any, names: tuple[str, ...]) -> int:
    """The first of these sizes that the config has, or 0."""
    for name in names:
        size = getattr(config, name, None)
        if isinstance(size, int):
            return size
    return 0


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Cheaper on the host than a `to` that has nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)
