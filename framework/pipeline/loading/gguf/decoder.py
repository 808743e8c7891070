"""What the families share: sizes, heads, RoPE, windows and experts."""

from typing import Any

import torch
from gguf import ExpertGatingFuncType

from framework.pipeline.loading.gguf.translation import Translation, regrouped

NORMS_AFTER = {"post_attention_norm": "post_attention_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}


def read_decoder(
    model: Translation, model_type: str, partial_rope: bool = False, fused: bool = False, turns: bool = True
) -> None:
    """Llama's settings. `fused` keeps attn_qkv whole. A model that `turns` has RoPE."""
    hidden_size, heads = read_embedding(model)[1], model.count("attention.head_count")
    kv_heads = model.count("attention.head_count_kv", heads)
    head_dim = model.count("attention.key_length", hidden_size // heads)
    model.expect("attention.value_length", head_dim)
    if model.shape("attn_output") != (hidden_size, heads * head_dim) or heads % kv_heads:
        raise ValueError(
            f"its attention's tensors are not those of {heads} heads of {head_dim}, with {kv_heads} for keys"
        )
    if not fused:
        model.unfuse(
            "attn_qkv", {"attn_q": heads * head_dim} | dict.fromkeys(("attn_k", "attn_v"), kv_heads * head_dim)
        )
    context = model.count("context_length")
    rope = read_rope(model, context)
    if partial_rope:
        rope["partial_rotary_factor"] = model.count("rope.dimension_count", head_dim) / head_dim
    elif not turns:
        model.ignore("rope.dimension_count")
    model.expect("rope.dimension_count", head_dim)
    model.ignore("feed_forward_length", "tensor_data_layout")
    model.config |= {
        "model_type": model_type,
        "hidden_size": hidden_size,
        "intermediate_size": model.shape("ffn_down" if model.of_kind("ffn_down") else "ffn_down_exps")[-1],
        "num_hidden_layers": model.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": context,
        "rms_norm_eps": model.take("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope,
    }


def read_embedding(model: Translation) -> tuple[int, ...]:
    """Returns its shape."""
    shape = model.shape("token_embd")
    model.expect("embedding_length", shape[1])
    model.expect("attention.causal", True)
    model.ignore("vocab_size")
    model.config |= {"vocab_size": shape[0], "tie_word_embeddings": not model.of_kind("output")}
    return shape


def read_rope(model: Translation, context: int) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": model.take("rope.freq_base", 10000.0)}
    kind, trained = (
        model.take("rope.scaling.type", "linear"),
        model.take("rope.scaling.original_context_length", context),
    )
    factor = model.take("rope.scaling.factor", model.take("rope.scale_linear", 1.0)) or 1.0
    if model.architecture == "granite":  # for which it says whether there is RoPE at all
        model.expect("rope.scaling.finetuned", True)
    model.ignore("rope.scaling.finetuned")
    # Llama 3's scaling is saved as a divisor for each frequency, which is what longrope has two sets of.
    every = model.take_numbers("rope_freqs")
    short, long = (model.take_numbers(f"rope_factors_{each}") or every for each in ("short", "long"))
    if kind not in ("none", "linear", "yarn", "longrope") or (short and factor != 1):
        model.refuse("rope.scaling.type", kind)
    if short:
        return rope | {
            "rope_type": "longrope",
            "short_factor": short,
            "long_factor": long,
            "factor": 1.0 if every else context / trained,
            "original_max_position_embeddings": context if every else trained,
            "attention_factor": model.take("rope.scaling.attn_factor", 1.0),
        }
    model.expect("rope.scaling.attn_factor", 1.0)
    if kind == "yarn":
        rope |= {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": trained}
        for name in ("beta_fast", "beta_slow", "truncate"):
            if (value := model.take(f"rope.scaling.yarn_{name}", None)) is not None:
                rope[name] = value
        model.expect("rope.scaling.yarn_ext_factor", 1.0)
        # Below 1 it was a config's attn_factor, which neither transformers nor llama.cpp applies.
        if (scale := model.take("rope.scaling.yarn_attn_factor", 0.0)) >= 1:
            rope["attention_factor"] = scale
    elif kind == "linear" and factor != 1:
        rope |= {"rope_type": "linear", "factor": factor}
    return rope


def read_kv_heads_by_layer(model: Translation) -> list[int]:
    """A layer that does not attend has none. `read_decoder` gets the others'."""
    by_layer: list[int] = model.take("attention.head_count_kv")[: model.layers]
    model.give("attention.head_count_kv", [each for each in by_layer if each])
    return by_layer


def unpair_heads(model: Translation) -> None:
    """llama.cpp turns neighbouring values of these families' heads, where transformers turns a head's two halves."""
    size = model.config["head_dim"]
    for kind, heads in (("attn_q", "num_attention_heads"), ("attn_k", "num_key_value_heads")):
        starts = torch.arange(model.config[heads]) * size
        model.change(kind, rows=(starts[:, None] + regrouped(2, size // 2)).flatten())


def read_biases(model: Translation) -> None:
    model.config |= {"attention_bias": model.has_bias("attn_q")}


def read_windows(model: Translation, period: int) -> None:
    """Unless the file says otherwise, the last layer in each `period` has no window."""
    window, pattern = model.take("attention.sliding_window", 0), model.take("attention.sliding_window_pattern", period)
    if not isinstance(pattern, list):
        pattern = [(layer + 1) % pattern for layer in range(model.layers)]
    kinds = ["sliding_attention" if window and has_window else "full_attention" for has_window in pattern]
    model.config |= {"layer_types": kinds} | ({"sliding_window": window} if window else {})


def read_window_rope(model: Translation, theta: float) -> None:
    """Layers with a window have their own, which is never scaled."""
    own = {"rope_type": "default", "rope_theta": model.take("rope.freq_base_swa", theta)}
    model.config["rope_parameters"] = {"full_attention": model.config["rope_parameters"], "sliding_attention": own}


def read_experts(model: Translation, count_name: str = "num_experts") -> int:
    """Returns the size of each one's MLP."""
    count, _, size = model.shape("ffn_down_exps")
    model.expect("expert_count", count)
    model.ignore("expert_feed_forward_length")
    model.config |= {count_name: count, "num_experts_per_tok": model.count("expert_used_count")}
    return size


def read_grouped_routing(model: Translation, module: str) -> None:
    """DeepSeek-V3's router, and its shared experts."""
    size = read_experts(model, "n_routed_experts")
    model.expect("expert_gating_func", ExpertGatingFuncType.SIGMOID)
    model.config |= {
        "moe_intermediate_size": size,
        "n_shared_experts": model.take("expert_shared_count", 0),
        "n_group": model.take("expert_group_count", 1),
        "topk_group": model.take("expert_group_used_count", 1),
        "norm_topk_prob": model.take("expert_weights_norm", False),
        "routed_scaling_factor": model.take("expert_weights_scale", 1.0),
    }
    model.layer_names["exp_probs_b.bias"] = f"{module}.gate.e_score_correction_bias"
    model.layer_names |= {
        f"ffn_{each}_shexp": f"{module}.shared_experts.{each}_proj" for each in ("gate", "up", "down")
    }


def read_shared_expert(model: Translation) -> None:
    model.ignore("expert_shared_feed_forward_length")
    model.config["shared_expert_intermediate_size"] = model.shape("ffn_down_shexp")[1]
    model.reshape("ffn_gate_inp_shexp", lambda shape: (1, shape[-1]))


def less_one(norm: torch.Tensor) -> torch.Tensor:
    """For a norm that adds 1 to its weights. The converter has added it already."""
    return norm - 1
