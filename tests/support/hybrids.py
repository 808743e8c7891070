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
_GRANITE = _LAYERS | {"mamba_n_heads": 4, "mamba_d_state": 20, "mamba_chunk_size": 16, "shared_intermediate_size": 36}
_GRANITE |= {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 1.5,
}
_NEMOTRON = {"hybrid_override_pattern": "M-*EM", "num_hidden_layers": 5, "head_dim": 16, "chunk_size": 16}
_NEMOTRON |= {"mamba_num_heads": 6, "mamba_head_dim": 43, "n_groups": 2, "ssm_state_size": 20, "use_bias": True}
_NEMOTRON |= {"n_routed_experts": 6, "n_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5, "time_step_min": 1e-9}
_NEMOTRON |= {"moe_intermediate_size": 20, "moe_shared_expert_intermediate_size": 36, "moe_latent_size": 32}
SETTINGS = {
    "qwen3_5_text": _DELTA | {"head_dim": 256, "layer_types": ["linear_attention"] * 2 + ["full_attention"]},
    "qwen3_5_moe_text": _DELTA | _EXPERTS | {"intermediate_size": None},
    "qwen3_next": _DELTA | _EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False, "attention_bias": True},
    "granitemoehybrid": _GRANITE | {"num_local_experts": 5, "position_embedding_type": "nope"},
    "nemotron_h": _NEMOTRON,
}


def with_long_memory(model):
    """As initialised, a state fades within a token or two, which would hide one that is lost."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.copy_(torch.linspace(-5, 0, len(parameter)))
            elif name.endswith("dt_bias"):
                parameter.copy_(torch.linspace(1, -3, len(parameter)))
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.copy_(torch.linspace(-0.2, 0.2, len(buffer)))
    return model


def random_model(family, **settings):
    return with_long_memory(tiny.random_model(family, **copy.deepcopy(SETTINGS[family]) | settings))
