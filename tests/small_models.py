"""One-layer mixture-of-experts models. With more layers, rounding would change the later routers' choices."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tuner.integrations.transformers import register

_COMMON = {
    "vocab_size": 64,
    "hidden_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_experts_per_tok": 2,
    "initializer_range": 0.1,
}
MODELS = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 64},
    "mixtral": {"num_local_experts": 8, "intermediate_size": 64},
    "gpt_oss": {"num_local_experts": 8, "intermediate_size": 64},
}


def small_model(model_type, implementation="tuner", where="cpu", dtype=torch.bfloat16):
    register()
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **_COMMON, **MODELS[model_type])
    model = AutoModelForCausalLM.from_config(config, experts_implementation=implementation, dtype=dtype)
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(parameter, std=0.3)
    return model.to(where)
