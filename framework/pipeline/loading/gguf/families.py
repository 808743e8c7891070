"""Each GGUF architecture that has been compared with its original, through llama.cpp's own converter."""

from collections.abc import Callable, Mapping

from framework.pipeline.loading.gguf import gemma, hybrids
from framework.pipeline.loading.gguf.decoder import (
    NORMS_AFTER,
    read_biases,
    read_decoder,
    read_embedding,
    read_experts,
    read_grouped_routing,
    read_rope,
    read_shared_expert,
    read_window_rope,
    read_windows,
    unpair_heads,
)
from framework.pipeline.loading.gguf.translation import Translation, regrouped


def _like_llama(model: Translation, model_type: str) -> None:
    read_decoder(model, model_type)
    unpair_heads(model)
    read_biases(model)
    model.config["mlp_bias"] = model.has_bias("ffn_down")


def llama(model: Translation) -> None:
    """Also Mistral, whose window the converter drops, and Mixtral."""
    if not model.of_kind("ffn_down_exps"):
        return _like_llama(model, "llama")
    _like_llama(model, "mixtral")
    read_experts(model, "num_local_experts")
    model.layer_names["ffn_gate_inp"] = "block_sparse_moe.gate"
    for kind, name in (("gate", "w1"), ("down", "w2"), ("up", "w3")):
        model.layer_names[f"ffn_{kind}_exps"] = f"block_sparse_moe.experts.{{}}.{name}"
    return None


def mistral3(model: Translation) -> None:
    """Mistral Small 3.1 has this name too, and none of Ministral 3's settings."""
    if (beta := model.take("attention.temperature_scale", None)) is None:
        return _like_llama(model, "llama")
    _like_llama(model, "ministral3")
    rope = model.config["rope_parameters"]
    rope |= {"llama_4_scaling_beta": beta, "mscale": 1.0}
    rope["mscale_all_dim"] = model.take("rope.scaling.yarn_log_multiplier", 0.0)
    return None


def smollm3(model: Translation) -> None:
    _like_llama(model, "smollm3")
    rotates = model.take("attention.rope_pattern", [(layer + 1) % 4 for layer in range(model.layers)])
    model.config["no_rope_layers"] = [int(bool(each)) for each in rotates]


def granite(model: Translation) -> None:
    """Granite 4's models without recurrent layers have this name too, and keep the settings of such layers."""
    model.ignore("expert_shared_feed_forward_length", "ssm.conv_kernel", "ssm.state_size", "ssm.group_count")
    model.ignore("ssm.inner_size", "ssm.time_step_rank")
    _like_llama(model, "granite")
    model.config |= {
        "attention_multiplier": model.take("attention.scale", model.config["head_dim"] ** -0.5),
        "embedding_multiplier": model.take("embedding_scale", 1.0),
        "residual_multiplier": model.take("residual_scale", 1.0),
        "logits_scaling": model.take("logit_scale"),
    }


def qwen2(model: Translation) -> None:
    read_decoder(model, "qwen2")


def qwen2moe(model: Translation) -> None:
    read_decoder(model, "qwen2_moe")
    model.config |= {"moe_intermediate_size": read_experts(model), "norm_topk_prob": False}
    read_shared_expert(model)


def qwen3(model: Translation) -> None:
    read_decoder(model, "qwen3")
    read_biases(model)


def qwen3moe(model: Translation) -> None:
    read_decoder(model, "qwen3_moe")
    read_biases(model)
    model.config |= {"moe_intermediate_size": read_experts(model), "norm_topk_prob": True}


def phi3(model: Translation) -> None:
    read_decoder(model, "phi3", partial_rope=True, fused=True)
    config = model.config
    trained = config["rope_parameters"].get("original_max_position_embeddings", config["max_position_embeddings"])
    config["original_max_position_embeddings"] = trained
    config["sliding_window"] = model.take("attention.sliding_window", 0) or None
    model.layer_names |= {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}


def gpt2(model: Translation) -> None:
    model.ignore("context_length", "feed_forward_length")
    hidden_size = read_embedding(model)[1]
    model.config |= {
        "model_type": "gpt2",
        "n_embd": hidden_size,
        "n_layer": model.layers,
        "n_head": model.count("attention.head_count"),
        "n_inner": model.shape("ffn_down")[1],
        "n_positions": model.shape("position_embd")[0],
        "layer_norm_epsilon": model.take("attention.layer_norm_epsilon"),
    }
    model.change(r"(attn_qkv|attn_output|ffn_up|ffn_down)(?=\.weight)", transposed=True)
    model.layer_prefix = "transformer.h"
    model.outer_names |= {"token_embd": "transformer.wte", "position_embd": "transformer.wpe"}
    model.outer_names["output_norm"] = "transformer.ln_f"
    model.layer_names = {"attn_norm": "ln_1", "attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj"}
    model.layer_names |= {"ffn_norm": "ln_2", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"}


def gpt_oss(model: Translation) -> None:
    read_decoder(model, "gpt_oss")
    read_windows(model, 2)
    read_experts(model, "num_local_experts")
    if (rope := model.config["rope_parameters"])["rope_type"] == "yarn":
        rope.setdefault("truncate", False)  # older files do not say
    model.change(r"ffn_\w+_exps(?=\.weight)", transposed=True)
    model.layer_names |= {"post_attention_norm": "post_attention_layernorm", "ffn_gate_inp": "mlp.router"}
    model.layer_names["attn_sinks.weight"] = "self_attn.sinks"


def olmo2(model: Translation) -> None:
    """With a window it is OLMo 3."""
    read_decoder(model, "olmo2")
    read_biases(model)
    model.layer_names |= NORMS_AFTER
    read_windows(model, 4)
    if "sliding_window" in model.config:
        model.config["model_type"] = "olmo3"
        read_window_rope(model, model.config["rope_parameters"]["rope_theta"])
    else:
        del model.config["layer_types"]


def olmoe(model: Translation) -> None:
    read_decoder(model, "olmoe")
    read_experts(model)


def glm4moe(model: Translation) -> None:
    read_decoder(model, "glm4_moe", partial_rope=True)
    read_biases(model)
    read_grouped_routing(model, "mlp")
    model.config |= {
        "first_k_dense_replace": model.take("leading_dense_block_count", 0),
        "use_qk_norm": bool(model.of_kind("attn_q_norm")),
    }
    model.layer_names["post_attention_norm"] = "post_attention_layernorm"


def gptneox(model: Translation) -> None:
    hidden_size, heads = read_embedding(model)[1], model.count("attention.head_count")
    context, head_dim = model.count("context_length"), hidden_size // heads
    turning = {"partial_rotary_factor": model.count("rope.dimension_count") / head_dim}
    model.ignore("feed_forward_length")
    model.config |= {
        "model_type": "gpt_neox",
        "hidden_size": hidden_size,
        "intermediate_size": model.shape("ffn_down")[1],
        "num_hidden_layers": model.layers,
        "num_attention_heads": heads,
        "max_position_embeddings": context,
        "rope_parameters": read_rope(model, context) | turning,
        "layer_norm_eps": model.take("attention.layer_norm_epsilon"),
        "use_parallel_residual": model.take("use_parallel_residual"),
    }
    model.change("attn_qkv", rows=regrouped(heads, 3, head_dim))
    model.layer_prefix = "gpt_neox.layers"
    model.outer_names = {"token_embd": "gpt_neox.embed_in", "output": "embed_out"}
    model.outer_names["output_norm"] = "gpt_neox.final_layer_norm"
    model.layer_names |= {"attn_qkv": "attention.query_key_value", "attn_output": "attention.dense"}
    model.layer_names |= {"ffn_up": "mlp.dense_h_to_4h", "ffn_down": "mlp.dense_4h_to_h"}


def _as_text(family: Callable[[Translation], None]) -> Callable[[Translation], None]:
    """An image-text model's decoder. Its three axes of RoPE are one where there is only text."""

    def translate(model: Translation) -> None:
        model.ignore("rope.dimension_sections", "n_deepstack_layers")
        family(model)

    return translate


_BY_OWN_NAME = (
    *(glm4moe, gpt2, gptneox, granite, llama, mistral3, olmo2, olmoe, phi3, qwen2, qwen2moe, qwen3, qwen3moe, smollm3),
    *(gemma.gemma2, gemma.gemma3, gemma.gemma4),
    *(hybrids.lfm2, hybrids.nemotron_h, hybrids.qwen3next, hybrids.qwen35, hybrids.qwen35moe),
)
FAMILIES: Mapping[str, Callable[[Translation], None]] = {
    **{each.__name__: each for each in _BY_OWN_NAME},
    "gpt-oss": gpt_oss,
    "nemotron_h_moe": hybrids.nemotron_h,
    "qwen2vl": _as_text(qwen2),
    "qwen3vl": _as_text(qwen3),
}
