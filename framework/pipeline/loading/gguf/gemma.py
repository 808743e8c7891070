"""Gemma's GGUF architectures."""

from framework.pipeline.loading.gguf.decoder import (
    NORMS_AFTER,
    less_one,
    read_decoder,
    read_experts,
    read_window_rope,
    read_windows,
)
from framework.pipeline.loading.gguf.translation import Translation


def _gemma(model: Translation, model_type: str, period: int, layers_of_27b: int) -> None:
    """The file lacks the attention's scale, which differs in the 27B alone."""
    read_decoder(model, model_type)
    read_windows(model, period)
    config = model.config
    wide = config["hidden_size"] // config["num_attention_heads"]
    config["query_pre_attn_scalar"] = wide if model.layers == layers_of_27b else config["head_dim"]
    config["final_logit_softcapping"] = model.take("final_logit_softcapping", None) or None
    model.change(r"\w+_norm", restore=less_one)
    model.layer_names |= NORMS_AFTER | {"ffn_norm": "pre_feedforward_layernorm"}


def gemma2(model: Translation) -> None:
    model.give("attention.sliding_window", model.take("attention.sliding_window", 4096))
    model.give("final_logit_softcapping", model.take("final_logit_softcapping", 30.0))
    _gemma(model, "gemma2", period=2, layers_of_27b=46)
    model.config["attn_logit_softcapping"] = model.take("attn_logit_softcapping", 50.0)


def gemma3(model: Translation) -> None:
    _gemma(model, "gemma3_text", period=6, layers_of_27b=62)
    read_window_rope(model, 10000.0)


def gemma4(model: Translation) -> None:
    """Layers with a window and without have heads of their own."""
    read_windows(model, 6)
    has_window = [kind == "sliding_attention" for kind in model.config["layer_types"]]
    kv_heads = model.take("attention.head_count_kv")
    by_window = dict(
        zip(has_window, kv_heads if isinstance(kv_heads, list) else [kv_heads] * model.layers, strict=True)
    )
    wide, narrow = model.count("attention.key_length"), model.count("attention.key_length_swa")
    for name in ("attention.value_length", "rope.dimension_count"):
        model.expect(name, wide)
        model.expect(f"{name}_swa", narrow)
    model.give("attention.key_length", narrow if has_window[0] else wide)
    model.give("attention.head_count_kv", by_window[has_window[0]])
    divisors = model.take_numbers("rope_freqs") or [1.0]  # vast for the part of a head that does not turn
    if any(1 != each < 1e20 for each in divisors):
        model.refuse("rope_freqs", divisors)
    read_decoder(model, "gemma4_text", fused=True)
    turning = divisors.count(1.0) / len(divisors)
    model.config["rope_parameters"] |= {"rope_type": "proportional", "partial_rotary_factor": turning}
    read_window_rope(model, 10000.0)
    model.config |= {
        "head_dim": narrow,
        "global_head_dim": wide,
        "num_key_value_heads": by_window[True],
        "num_global_key_value_heads": by_window[False],
        "attention_k_eq_v": f"blk.{has_window.index(False)}.attn_v.weight" not in model.tensors,
        "num_kv_shared_layers": model.take("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": len({each.shape for each in model.of_kind("ffn_down").values()}) > 1,
        "hidden_size_per_layer_input": model.take("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": model.config["vocab_size"],
        "final_logit_softcapping": model.take("final_logit_softcapping", None) or None,
    }
    if model.of_kind("ffn_down_exps"):
        model.config |= {"enable_moe_block": True, "moe_intermediate_size": read_experts(model)}
        model.config["top_k_experts"] = model.config.pop("num_experts_per_tok")
    model.outer_names |= {
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    }
    model.layer_names |= NORMS_AFTER | {
        "ffn_norm": "pre_feedforward_layernorm",
        "layer_output_scale.weight": "layer_scalar",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        **{f"post_ffw_norm_{each}": f"post_feedforward_layernorm_{each}" for each in (1, 2)},
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        **{f"ffn_{each}_exps": f"experts.{{}}.{each}_proj" for each in ("gate", "up", "down")},
    }
