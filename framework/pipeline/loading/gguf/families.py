"""Each GGUF architecture that has been compared with its original, through llama.cpp's own converter."""

from collections.abc import Callable, Mapping

import torch

from framework.pipeline.loading.gguf.decoder import (
    less_one,
    read_biases,
    read_decoder,
    read_embedding,
    read_experts,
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


def _log_of_negated(rates: torch.Tensor) -> torch.Tensor:
    return (-rates).double().log().float()


def qwen35(model: Translation, model_type: str = "qwen3_5_text") -> None:
    read_decoder(model, model_type, partial_rope=True, fused=True)
    read_biases(model)
    interval = model.count("full_attention_interval", 4)
    recurs = model.take("attention.recurrent_layers", [(layer + 1) % interval for layer in range(model.layers)])
    heads, key_heads = model.count("ssm.time_step_rank"), model.count("ssm.group_count")
    key_dim, values = model.count("ssm.state_size"), model.shape("ssm_out")[1]
    model.expect("ssm.inner_size", values)
    sections = model.take("rope.dimension_sections")[:3]
    model.config["rope_parameters"] |= {"mrope_section": sections, "mrope_interleaved": True}
    model.config |= {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurs[: model.layers]],
        "linear_conv_kernel_dim": model.count("ssm.conv_kernel"),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": heads,
        "linear_key_head_dim": key_dim,
        "linear_value_head_dim": values // heads,
    }

    keys = 2 * key_heads * key_dim  # with the queries
    if keys + values != model.shape("ssm_conv1d")[0] or values % heads:
        raise ValueError("its recurrent layers' tensors are not those of its metadata")
    head_dim, attending = model.config["head_dim"], [layer for layer, each in enumerate(recurs) if not each]
    queries, kv = (model.config[f"num_{each}_heads"] * head_dim for each in ("attention", "key_value"))
    model.unfuse("attn_qkv", {"attn_q": 2 * queries, "attn_k": kv, "attn_v": kv}, attending)  # with their gates
    model.unfuse("attn_qkv_gate", {"attn_qkv": keys + values, "attn_gate": values})
    model.unfuse("ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads})
    if heads != key_heads:  # the heads that share keys are stored apart, and not one after another
        by_value = regrouped(key_heads, heads // key_heads, values // heads)
        model.change("ssm_alpha|ssm_beta|ssm_a|ssm_dt", rows=regrouped(key_heads, heads // key_heads))
        model.change("attn_qkv|ssm_conv1d", rows=torch.cat([torch.arange(keys), keys + by_value]))
        model.change("attn_gate", rows=by_value)
        model.change("ssm_out", columns=by_value)
    model.reshape("ssm_conv1d", lambda shape: (shape[0], 1, shape[-1]))
    model.change("ssm_a", restore=_log_of_negated)
    model.change(r"(?!ssm_)\w+_norm", restore=less_one)
    own = {"attn_qkv": "in_proj_qkv", "attn_gate": "in_proj_z", "ssm_alpha": "in_proj_a", "ssm_beta": "in_proj_b"}
    own |= {
        "ssm_a": "A_log",
        "ssm_dt.bias": "dt_bias",
        "ssm_conv1d": "conv1d",
        "ssm_norm": "norm",
        "ssm_out": "out_proj",
    }
    model.layer_names |= {kind: f"linear_attn.{name}" for kind, name in own.items()}
    model.layer_names["post_attention_norm"] = "post_attention_layernorm"


def qwen35moe(model: Translation) -> None:
    qwen35(model, "qwen3_5_moe_text")
    del model.config["intermediate_size"]
    model.config["moe_intermediate_size"] = read_experts(model)
    read_shared_expert(model)


_NORMS_AFTER = {"post_attention_norm": "post_attention_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}


def _gemma(model: Translation, model_type: str, period: int, layers_of_27b: int) -> None:
    """The file lacks the attention's scale, which differs in the 27B alone."""
    read_decoder(model, model_type)
    read_windows(model, period)
    config = model.config
    wide = config["hidden_size"] // config["num_attention_heads"]
    config["query_pre_attn_scalar"] = wide if model.layers == layers_of_27b else config["head_dim"]
    config["final_logit_softcapping"] = model.take("final_logit_softcapping", None) or None
    model.change(r"\w+_norm", restore=less_one)
    model.layer_names |= _NORMS_AFTER | {"ffn_norm": "pre_feedforward_layernorm"}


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
    model.layer_names |= _NORMS_AFTER | {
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


def phi3(model: Translation) -> None:
    read_decoder(model, "phi3", partial_rope=True, fused=True)
    config = model.config
    trained = config["rope_parameters"].get("original_max_position_embeddings", config["max_position_embeddings"])
    config["original_max_position_embeddings"] = trained
    config["sliding_window"] = model.take("attention.sliding_window", 0) or None
    model.layer_names |= {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}


def gpt2(model: Translation) -> None:
    model.ignore("context_length", "feed_forward_length")
    model.config |= {
        "model_type": "gpt2",
        "n_embd": read_embedding(model)[1],
        "n_layer": model.layers,
        "n_head": model.count("attention.head_count"),
        "n_inner": model.shape("ffn_down")[1],
        "n_positions": model.shape("position_embd")[0],
        "layer_norm_epsilon": model.take("attention.layer_norm_epsilon"),
    } | model.config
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
    model.layer_names |= _NORMS_AFTER
    read_windows(model, 4)
    if "sliding_window" in model.config:
        model.config["model_type"] = "olmo3"
        read_window_rope(model, model.config["rope_parameters"]["rope_theta"])
    else:
        del model.config["layer_types"]


def olmoe(model: Translation) -> None:
    read_decoder(model, "olmoe")
    read_experts(model)


def lfm2(model: Translation) -> None:
    kv_heads = model.take("attention.head_count_kv")  # none in a convolution's layer
    model.give("attention.head_count_kv", [each for each in kv_heads if each])
    read_decoder(model, "lfm2")
    model.config |= {
        "layer_types": ["full_attention" if each else "conv" for each in kv_heads],
        "norm_eps": model.config.pop("rms_norm_eps"),
        "conv_L_cache": model.count("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
    }
    model.reshape(r"shortconv\.conv", lambda shape: (shape[0], 1, shape[-1]))
    model.outer_names["token_embd_norm"] = "model.embedding_norm"
    model.layer_names |= {
        "attn_norm": "operator_norm",
        "attn_output": "self_attn.out_proj",
        "ffn_norm": "ffn_norm",
        **{f"attn_{each}_norm": f"self_attn.{each}_layernorm" for each in "qk"},
        **{f"shortconv.{each}": f"conv.{each}" for each in ("conv", "in_proj", "out_proj")},
        **{f"ffn_{kind}": f"feed_forward.{name}" for kind, name in (("gate", "w1"), ("down", "w2"), ("up", "w3"))},
    }


_OWN_NAMES = (gemma2, gemma3, gemma4, gpt2, granite, lfm2, llama, mistral3, olmo2, olmoe, phi3, smollm3)
_QWENS = (qwen2, qwen2moe, qwen3, qwen3moe, qwen35, qwen35moe)
FAMILIES: Mapping[str, Callable[[Translation], None]] = {"gpt-oss": gpt_oss} | {
    each.__name__: each for each in (*_OWN_NAMES, *_QWENS)
}
