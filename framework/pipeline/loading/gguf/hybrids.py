"""The GGUF architectures in which only some layers attend."""

import math
import re
from dataclasses import replace

import torch

from framework.pipeline.loading.gguf.decoder import (
    less_one,
    read_biases,
    read_decoder,
    read_experts,
    read_grouped_routing,
    read_kv_heads_by_layer,
    read_shared_expert,
    unpair_heads,
)
from framework.pipeline.loading.gguf.translation import Translation, regrouped


def _log_of_negated(rates: torch.Tensor) -> torch.Tensor:
    return (-rates).double().log().float()


def qwen35(model: Translation, model_type: str = "qwen3_5_text", regroups: bool = True) -> None:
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
    if regroups and heads != key_heads:  # the heads that share keys are stored apart, and not one after another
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


def qwen35moe(model: Translation, regroups: bool = True) -> None:
    qwen35(model, "qwen3_5_moe_text", regroups)
    del model.config["intermediate_size"]
    model.config["moe_intermediate_size"] = read_experts(model)
    read_shared_expert(model)


def qwen3next(model: Translation) -> None:
    """As a Qwen3.5, which computes the same, and whose projections the converter has all but made."""
    model.give("rope.dimension_sections", [11, 11, 10])
    qwen35moe(model, regroups=False)
    by_key_head = torch.arange(model.shape("ssm_ba")[0]).view(model.config["linear_num_key_heads"], 2, -1)
    for name, tensor in model.of_kind("ssm_ba").items():
        del model.tensors[name]
        for kind, rows in zip(("ssm_beta", "ssm_alpha"), by_key_head.unbind(1), strict=True):
            model.tensors[name.replace("ssm_ba", kind)] = replace(tensor, rows=rows.flatten())


def nemotron_h(model: Translation) -> None:
    """Each layer is one block, and attention has no positions."""
    read_kv_heads_by_layer(model)
    model.give("attention.layer_norm_rms_epsilon", model.take("attention.layer_norm_epsilon"))
    read_decoder(model, "nemotron_h", turns=False)
    unpair_heads(model)  # without RoPE, only an adapter or new weights would show their order
    by_tensor = {"ssm_in": "mamba", "attn_output": "attention", "ffn_down": "mlp", "ffn_down_exps": "moe"}
    kinds = [
        kind
        for layer in range(model.layers)
        for tensor, kind in by_tensor.items()
        if f"blk.{layer}.{tensor}.weight" in model.tensors
    ]
    heads, values = model.count("ssm.time_step_rank"), model.shape("ssm_out")[1]
    model.expect("ssm.inner_size", values)
    del model.config["num_hidden_layers"]
    model.config |= {
        "layers_block_type": kinds,
        "layer_norm_epsilon": model.config.pop("rms_norm_eps"),
        "mamba_num_heads": heads,
        "mamba_head_dim": values // heads,
        "n_groups": model.count("ssm.group_count"),
        "ssm_state_size": model.count("ssm.state_size"),
        "conv_kernel": model.count("ssm.conv_kernel"),
        "use_conv_bias": model.has_bias("ssm_conv1d"),
    }
    if "moe" in kinds:
        read_grouped_routing(model, "mixer")
        model.ignore("expert_shared_feed_forward_length")
        model.config["moe_shared_expert_intermediate_size"] = model.shape("ffn_down_shexp")[1]
        model.config["moe_latent_size"] = model.take("moe_latent_size", None)
    model.reshape("ssm_conv1d", lambda shape: (shape[0], 1, shape[-1]))
    model.reshape("ssm_a|ssm_d|ssm_norm", lambda shape: (math.prod(shape),))
    model.change("ssm_a", restore=_log_of_negated)
    model.outer_names |= {"token_embd": "model.embeddings", "output_norm": "model.norm_f"}
    own = {"ssm_in": "in_proj", "ssm_out": "out_proj", "ssm_conv1d": "conv1d", "ssm_norm": "norm", "ssm_a": "A_log"}
    own |= {"ssm_d": "D", "ssm_dt.bias": "dt_bias", "ffn_latent_down": "fc1_latent_proj"}
    own |= {"ffn_latent_up": "fc2_latent_proj"}
    model.layer_names = {
        kind: re.sub(r"^(mlp|self_attn)\.", "mixer.", name) for kind, name in model.layer_names.items()
    }
    model.layer_names |= {kind: f"mixer.{name}" for kind, name in own.items()} | {"attn_norm": "norm"}


def lfm2(model: Translation) -> None:
    kv_heads = read_kv_heads_by_layer(model)
    read_decoder(model, "lfm2")
    model.config |= {
        "layer_types": ["full_attention" if each else "conv" for each in kv_heads],
        "norm_eps": model.config.pop("rms_norm_eps"),
        "conv_L_cache": model.count("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
    }
    model.reshape(r"shortconv\.conv", lambda shape: (shape[0], 1, shape[-1]))
    model.outer_names |= dict.fromkeys(("token_embd_norm", "output_norm"), "model.embedding_norm")
    model.layer_names |= {
        "attn_norm": "operator_norm",
        "attn_output": "self_attn.out_proj",
        "ffn_norm": "ffn_norm",
        **{f"attn_{each}_norm": f"self_attn.{each}_layernorm" for each in "qk"},
        **{f"shortconv.{each}": f"conv.{each}" for each in ("conv", "in_proj", "out_proj")},
        **{f"ffn_{kind}": f"feed_forward.{name}" for kind, name in (("gate", "w1"), ("down", "w2"), ("up", "w3"))},
    }
