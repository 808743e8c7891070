"""Tiny models of the families that vary attention or routing, with settings under which every difference shows."""

import copy

import tiny
import torch

_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
_ALTERNATING = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
_ROUTED = {"num_experts_per_tok": 3, "moe_intermediate_size": 20}
_GROUPED = _ROUTED | {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.7}
_GROUPED |= {"first_k_dense_replace": 1, "n_shared_experts": 2, "attention_bias": True}
_LATENT = _GROUPED | {"kv_lora_rank": 22, "qk_nope_head_dim": 10, "qk_rope_head_dim": 6, "v_head_dim": 14}
_LATENT |= {"num_key_value_heads": 4}
_GEMMA = _ALTERNATING | {"head_dim": 16, "global_head_dim": 32, "vocab_size_per_layer_input": tiny.VOCAB}

# By a name that starts with the model type.
SETTINGS = {
    "gpt_oss": _ALTERNATING | {"head_dim": 16, "num_local_experts": 5, "num_experts_per_tok": 2},
    "gemma4_text with shared KV": _GEMMA
    | {"num_hidden_layers": 4, "layer_types": _ALTERNATING["layer_types"] * 2, "num_kv_shared_layers": 2}
    | {"hidden_size_per_layer_input": 10, "use_double_wide_mlp": True, "final_logit_softcapping": 3.0},
    "gemma4_text with experts": _GEMMA
    | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 20},
    "olmo2": {"attention_bias": True},
    "olmo3": _ALTERNATING | {"rope_scaling": _YARN},
    "olmoe": {"num_experts": 5, "num_experts_per_tok": 2},
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 20},
    "granite": {"embedding_multiplier": 3.0, "logits_scaling": 0.7, "residual_multiplier": 0.4}
    | {"attention_multiplier": 0.5, "mlp_bias": True},
    "ministral3": {"head_dim": 16}
    | {
        "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 16, "factor": 32.0}
    },
    "gpt_neox": {"rotary_pct": 0.5},
    "gpt_neox in sequence": {"rotary_pct": 0.5, "use_parallel_residual": False, "attention_bias": False},
    "qwen2_moe": _ROUTED
    | {"num_experts": 7, "shared_expert_intermediate_size": 24, "use_sliding_window": True, "sliding_window": 20},
    "glm4_moe": _GROUPED | {"head_dim": 16, "use_qk_norm": True},
    "deepseek_v3": _LATENT | {"q_lora_rank": 18, "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.8}},
    "deepseek_v3 with plain queries": _LATENT
    | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "n_group": 1, "topk_group": 1},
}


def family_model(name, **settings):
    model = tiny.random_model(name.split()[0], **copy.deepcopy(SETTINGS[name]) | settings)
    generator = torch.Generator().manual_seed(0)
    for key, tensor in model.state_dict().items():
        if key.endswith(("e_score_correction_bias", "layer_scalar")):  # buffers, which start at 0 and 1
            tensor.add_(torch.randn(tensor.shape, generator=generator) * 0.2)
        elif key.endswith("gate_up_proj_bias"):  # so that gpt-oss's clamps act
            tensor.mul_(40)
        elif key.endswith("down_proj") and name == "gpt_oss":
            tensor.div_(20)
    return model


def dense_projections(model):
    """The modules that an adapter may target."""
    linears = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    return [name for name in linears if not name.endswith(("lm_head", "embed_out", "router.proj"))]
