"""Tiny models with recurrent layers."""

import copy

import tiny
import torch

_LAYERS = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
# A head's 43 values are a whole strip of vectors, one more vector, and a remainder.
_DELTA = _LAYERS | {"head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"linear_key_head_dim": 20, "linear_value_head_dim": 43}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
_EXPERTS |= {"shared_expert_intermediate_size": 36}
SETTINGS = {
    "qwen3_5_text": _DELTA | {"head_dim": 256, "layer_types": ["linear_attention"] * 2 + ["full_attention"]},
    "qwen3_5_moe_text": _DELTA | _EXPERTS | {"intermediate_size": None},
    "qwen3_next": _DELTA | _EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False, "attention_bias": True},
}


def with_long_memory(model):
    """As initialised, a state fades within a token or two, which would hide one that is lost."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.copy_(torch.linspace(-5, 0, len(parameter)))
            elif name.endswith("dt_bias"):
                parameter.copy_(torch.linspace(1, -3, len(parameter)))
    return model


def random_model(family, **settings):
    return with_long_memory(tiny.random_model(family, **copy.deepcopy(SETTINGS[family]) | settings))
