"""Serves Llama 4, whose layers ignore `experts_implementation` and run every token through every expert.

transformers has no place to register for these, so their methods are wrapped. A model that has not asked for
`tuner` runs as before.
"""

from functools import wraps
from typing import Any

from torch import Tensor
from transformers.integrations.moe import _default_apply_gate
from transformers.models.llama4.modeling_llama4 import Llama4PreTrainedModel, Llama4TextExperts, Llama4TextMoe

from tuner.integrations.transformers import hook

# `use_experts_implementation` sets these attributes on the experts of other models.
_ARRANGEMENT = dict.fromkeys(("has_gate", "is_transposed", "is_concatenated"), True)
_ARRANGEMENT |= dict.fromkeys(("has_bias", "has_post_expert_norm", "_is_expert_parallel"), False)
_own_block = Llama4TextMoe.forward
_own_experts = Llama4TextExperts.forward
_own_switch = Llama4PreTrainedModel.set_experts_implementation


def install() -> None:
    replaced: dict[type, dict[str, Any]] = {
        Llama4TextExperts: {**_ARRANGEMENT, "_apply_gate": _default_apply_gate, "forward": _experts},
        Llama4TextMoe: {"forward": _block},
        Llama4PreTrainedModel: {"set_experts_implementation": _switch},
    }
    for owner, attributes in replaced.items():
        for name, value in attributes.items():
            setattr(owner, name, value)


@wraps(_own_switch)
def _switch(model: Any, experts_implementation: Any) -> None:
    _own_switch(model, experts_implementation)  # For Llama 4 it only checks the name.
    model.config._experts_implementation = experts_implementation


def _block(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    if block.shared_expert.config._experts_implementation != hook.NAME:
        return _own_block(block, hidden_states)
    if type(block.experts).forward is not _experts:
        hook.warn_unserved(
            type(block.experts).__name__, "a quantiser or adapter put it in the experts' place"
        )
        return _own_block(block, hidden_states)
    x = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(x)
    index = logits.topk(block.top_k, dim=1).indices
    # The score scales an expert's input and not its result, so each choice becomes a token of its own.
    rows = (x[:, None] * scores.gather(1, index)[:, :, None]).flatten(0, 1)
    routed = block.experts(rows, index.view(-1, 1), rows.new_ones(rows.shape[0], 1))
    routed = routed if block.top_k == 1 else routed.view(-1, block.top_k, block.hidden_dim).sum(1)
    return block.shared_expert(x).add_(routed), logits


def _experts(experts: Any, hidden_states: Tensor, *routing: Tensor) -> Tensor:
    """Called through the module, so that its hooks can first bring in offloaded or sharded weights."""
    if routing:
        return hook.experts_forward(experts, hidden_states, *routing)
    return _own_experts(experts, hidden_states)
