"""Builds a model on the meta device, to see its experts layers as the hook will."""

import logging
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts

from tuner.integrations.models.quantisation import Quantisation
from tuner.integrations.models.sizes import TOP_K, Experts
from tuner.integrations.transformers import hook, llama4
from tuner.kernels.moe.shapes import Layer
from tuner.spec.errors import InputError
from tuner.spec.problem import Field

_log = logging.getLogger(__name__)
_MAX_LAYERS = 4096


def knows(model_type: str) -> bool:
    return model_type in CONFIG_MAPPING


def survey(data: dict[str, Any], quantisation: Quantisation | None) -> list[Experts]:
    """The distinct layers of a config of a known type, in bf16. It runs no code that the config names."""
    _check_depth(data)
    llama4.install()
    try:
        config = CONFIG_MAPPING[data["model_type"]].from_dict(PreTrainedConfig._decode_special_floats(data))
    except Exception as error:
        _log.warning("transformers cannot read the config: %a", _one_line(error))
        return []
    layers = (
        _describe(model, name, module, quantisation is None or quantisation.covers(name))
        for model in _build(config)
        for name, module in hook.experts_modules(model)
    )
    return list(dict.fromkeys(layers))


def _check_depth(data: dict[str, Any]) -> None:
    for name, value in data.items():
        if isinstance(value, dict):
            _check_depth(value)
        elif name.endswith(("layers", "depth")) and isinstance(value, int) and value > _MAX_LAYERS:
            raise InputError(f"its {name} is {value}, but at most {_MAX_LAYERS} are read")


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"


def _build(config: Any) -> Iterator[PreTrainedModel]:
    """The model, or else its parts: one that has no experts may need a package that is missing here."""
    try:
        with torch.device("meta"):
            kind = _model_class(config)
            model = kind._from_config(config, attn_implementation="eager", experts_implementation="eager")
    except Exception as error:
        _log.warning("transformers cannot build %s: %a", type(config).__name__, _one_line(error))
        for name in config.sub_configs:
            if isinstance(part := getattr(config, name, None), PreTrainedConfig):
                yield from _build(part)
    else:
        yield model


def _model_class(config: Any) -> Any:
    """The one that the checkpoint was saved from, or else any that takes this config."""
    code = vars(import_module(type(config).__module__.replace(".configuration_", ".modeling_")))
    stem = type(config).__name__.removesuffix("Config")
    usual = (f"{stem}{head}" for head in ("ForCausalLM", "ForConditionalGeneration", "Model"))
    for name in (*(config.architectures or ()), *usual, *code):
        if getattr(code.get(name), "config_class", None) is type(config) and "PreTrained" not in name:
            return code[name]
    raise LookupError("no model takes this config")


def _describe(model: Any, name: str, module: Any, quantised: bool) -> Experts:
    x = torch.empty(0, dtype=torch.bfloat16, device="meta")
    given = hook.arguments(module.to(x.dtype), x)
    experts, hidden, width = hook.sizes(module)
    top_k = _top_k(model.get_submodule(name.rpartition(".")[0]), module)
    refusal, options = (given, {}) if isinstance(given, str) else (None, given)
    gate = {option: options[option] for option in ("activation", "layout") if option in options}
    layer = Layer(
        experts, top_k, hidden, width, **gate, transposed=module.is_transposed, bias=module.has_bias
    )
    scales_inputs = isinstance(module, Llama4TextExperts)
    return Experts(
        layer, gated=module.has_gate, quantised=quantised, scales_inputs=scales_inputs, refusal=refusal
    )


def _top_k(block: Any, experts: Any) -> int:
    """The router is asked before the config, which may set a different top-k for each kind of layer."""
    sizes = [part.top_k for part in (*block.children(), block) if hasattr(part, "top_k")]
    return int(Field("top_k").read(sizes[0] if sizes else hook.config_size(experts.config, TOP_K)))
