"""A model's experts layers, and their sizes under the names that configs usually give them."""

from typing import Any, NamedTuple

from tuner.kernels.moe.shapes import Layer
from tuner.spec.errors import InputError
from tuner.spec.problem import Field

# Models give each size one of several names, which are listed in order of precedence.
EXPERT_COUNT = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
TOP_K = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")
_HIDDEN = ("moe_latent_size", "hidden_size")
_WIDTH = ("moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size")
_ACTIVATIONS = {
    "silu": "swiglu",
    "swish": "swiglu",
    "gelu_pytorch_tanh": "gelu_tanh_glu",
    "gelu_new": "gelu_tanh_glu",
    "gelu": "gelu_glu",
}
# These facts are in a model's code and not in its config. They serve users who have no transformers.
_GPT_OSS = {"activation": "swiglu_clamped", "transposed": True, "bias": True}
_BY_MODEL_TYPE: dict[str, dict[str, Any]] = {
    "gpt_oss": {**_GPT_OSS, "layout": "interleaved"},
    "openai_privacy_filter": _GPT_OSS,
    "nemotron_h": {"activation": "relu2"},
}


class Experts(NamedTuple):
    """One kind of experts layer of a model, before any split among ranks."""

    layer: Layer
    gated: bool = True
    quantised: bool = True
    """Whether the checkpoint's number format applies to it."""
    scales_inputs: bool = False
    """Whether routing weights scale the experts' inputs. Each choice is then called as a token of its own."""
    refusal: str | None = None
    """Why `moe_experts` does not run it, if so."""


def text_config(root: dict[str, Any]) -> dict[str, Any]:
    part = root.get("text_config")
    return part if isinstance(part, dict) else root


def read_by_names(root: dict[str, Any]) -> Experts:
    """For a model that transformers cannot build."""
    config = text_config(root)
    if not any(config.get(name) for name in EXPERT_COUNT):
        raise InputError(f"it has none of {', '.join(EXPERT_COUNT)}: give a mixture-of-experts model")
    count, top_k, hidden, width = (_size(config, names) for names in (EXPERT_COUNT, TOP_K, _HIDDEN, _WIDTH))
    names = ("hidden_act", "hidden_activation", "mlp_hidden_act")
    given = str(next(filter(None, map(config.get, names)), "silu"))
    activation = "swiglu_clamped" if config.get("swiglu_limit") else _ACTIVATIONS.get(given)
    arrangement = _BY_MODEL_TYPE.get(str(config.get("model_type")), {"activation": activation or "swiglu"})
    layer = Layer(count, top_k, hidden, width, **arrangement)
    experts = Experts(layer, gated=arrangement["activation"] != "relu2")
    if activation or arrangement in _BY_MODEL_TYPE.values():
        return experts
    return experts._replace(refusal=f"its activation is {given!r:.60}, not one of {', '.join(_ACTIVATIONS)}")


def _size(config: dict[str, Any], names: tuple[str, ...]) -> int:
    for name in names:
        if (value := config.get(name)) is not None:
            # Some models list a size once for each layer.
            same = isinstance(value, list) and value and value.count(value[0]) == len(value)
            return int(Field(name).read(value[0] if same else value))
    raise InputError(f"it has no {' or '.join(reversed(names))}: add it")
