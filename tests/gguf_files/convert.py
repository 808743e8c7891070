"""Rewrites converted.zip: tiny models as llama.cpp's converter writes them, and what the originals give.

PYTHONPATH=tests/support python tests/gguf_files/convert.py LLAMA_CPP_SOURCE
"""

import copy
import importlib
import json
import re
import sys
import tempfile
import zipfile
from pathlib import Path

import attention_families
import hybrids
import tiny
import torch
import transformers
from converted import checksums

_SIZES = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8}
_ROPE = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 16}
_LLAMA3 = _ROPE | {"rope_type": "llama3", "low_freq_factor": 0.2, "high_freq_factor": 2.0}
_YARN = _ROPE | {"rope_type": "yarn", "original_max_position_embeddings": 128, "beta_fast": 4.0}
_LONG = _ROPE | {"rope_type": "longrope", "factor": 8.0, "original_max_position_embeddings": 64}
_LONG |= {"short_factor": [1.5, 2.0], "long_factor": [3.0, 5.0], "partial_rotary_factor": 0.5}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "intermediate_size": 64}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 64}
_GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 20}
_DELTA = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
_DELTA |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
_GRANITE_4 = {"layer_types": ["attention"] * 2, "position_embedding_type": "rope", "shared_intermediate_size": 64}
_GRANITE_4 |= {"num_local_experts": 0, "num_experts_per_tok": 0, "mamba_n_heads": 4, "mlp_bias": False}
_NEMOTRON = hybrids.SETTINGS["nemotron_h"] | {
    "num_hidden_layers": 4,
    "mamba_head_dim": 16,
    "mamba_num_heads": 4,
    "use_bias": False,
}
_OTHERS = attention_families.SETTINGS
_FUSED = {"fuse_qkv": True, "fuse_gate_up_exps": True}

# By a name that starts with the model type. Each has only such settings as the converter keeps.
SETTINGS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "head_dim": 16},
    "llama with Llama 3's RoPE": {"rope_parameters": _LLAMA3, "tie_word_embeddings": True},
    "llama fused": {
        "attention_bias": True,
        "rope_parameters": {"rope_type": "linear", "rope_theta": 50.0, "factor": 2.0},
    },
    "mistral": {"sliding_window": None},
    "mixtral": {"num_local_experts": 3},
    "ministral3": {
        "rope_parameters": _OTHERS["ministral3"]["rope_parameters"] | {"mscale": 1.0, "mscale_all_dim": 0.8}
    },
    "smollm3": {"num_hidden_layers": 4},
    "granite": _OTHERS["granite"],
    "qwen2": {"rope_parameters": _YARN | {"attention_factor": 1.5}},
    "qwen2_moe": _SHARED,
    "qwen3": {"head_dim": 16},
    "qwen3_moe": _EXPERTS | {"norm_topk_prob": True},
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text fused": _DELTA | _SHARED,
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA
    | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 50.0},
    "gemma4_text with shared KV": _OTHERS["gemma4_text with shared KV"] | {"hidden_size_per_layer_input": 32},
    "gemma4_text with experts": _OTHERS["gemma4_text with experts"] | {"num_experts": 3, "moe_intermediate_size": 32},
    "phi3": {"sliding_window": 20, "rope_parameters": _LONG, "original_max_position_embeddings": 64},
    "gpt2": {"n_embd": 32, "n_ctx": tiny.CONTEXT, "n_positions": 64},
    "gpt_oss": _OTHERS["gpt_oss"] | {"num_local_experts": 3, "intermediate_size": 64},
    "olmo2": {},
    "glm4_moe": _OTHERS["glm4_moe"] | {"n_routed_experts": 8, "num_nextn_predict_layers": 0},
    "gpt_neox": {"rotary_pct": 0.5},
    "qwen3_next": _DELTA | _SHARED,
    "qwen2_5_vl": {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [2, 1, 1]}},
    "qwen3_vl": {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [2, 1, 1]}},
    "granitemoehybrid without recurrence": _OTHERS["granite"] | _GRANITE_4,
    "nemotron_h": _NEMOTRON | {"hybrid_override_pattern": "M-*M"},
    "nemotron_h with experts": _NEMOTRON | {"hybrid_override_pattern": "ME*M"},
    "olmo3": _OTHERS["olmo3"],
    "olmoe": {"num_experts": 3, "num_experts_per_tok": 2},
    "lfm2": tiny.DISTINCTIVE["lfm2"] | {"block_multiple_of": 32, "conv_bias": False},
}


def image_text_model(family, settings):
    text = tiny.random_model("qwen2", **_SIZES).config.to_diff_dict() | settings | {"model_type": f"{family}_text"}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    torch.manual_seed(0)
    return tiny.nudged(transformers.AutoModelForImageTextToText.from_config(config).eval())


def as_published(folder, name):
    """The converter reads some settings only as they were spelt when the family came out."""
    config = json.loads((folder / "config.json").read_text())
    if name == "gpt_neox":
        config["rotary_pct"] = SETTINGS[name]["rotary_pct"]
    if name.startswith("granitemoehybrid"):
        config["layer_types"] = SETTINGS[name]["layer_types"]
    if name == "nemotron_h":
        config = {key: value for key, value in config.items() if not re.search("moe|expert|group$|block_type", key)}
        config |= {key: SETTINGS[name][key] for key in ("hybrid_override_pattern", "num_hidden_layers")}
    (folder / "config.json").write_text(json.dumps(config))
    return config


def original(name):
    family = name.split()[0]
    settings = copy.deepcopy(({} if family == "gpt2" else _SIZES) | SETTINGS[name])
    model = image_text_model(family, settings) if family.endswith("_vl") else tiny.random_model(family, **settings)
    generator = torch.Generator().manual_seed(0)
    for key, tensor in hybrids.with_long_memory(model).state_dict().items():
        if key.endswith("layer_scalar"):
            tensor.add_(torch.randn(tensor.shape, generator=generator) * 0.2)
        tensor.mul_(8).round_().div_(8)  # exact in float16, and small once compressed
    return model


def convert(model, name, scratch):
    conversion = importlib.import_module("conversion")
    base = importlib.import_module("conversion.base")
    base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"  # it knows real tokenizers by their hashes
    transformers.AutoTokenizer.from_pretrained = lambda *_, **__: tiny.byte_tokenizer()  # whatever the family
    folder, target = tiny.save(scratch / name, model), scratch / f"{name}.gguf"
    kind = conversion.get_model_class(type(model).__name__)
    kind.set_vocab, kind.no_mtp = base.TextModel._set_vocab_gpt2, True
    settings = _FUSED if name.endswith("fused") else {}
    config = as_published(folder, name)
    kind(
        folder, base.gguf.LlamaFileType.MOSTLY_F16, target, model_name=name, eager=True, hparams=config, **settings
    ).write()
    return target


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    expected, sums, prompt = {}, {}, torch.tensor([tiny.random_ids(48)])
    with (
        tempfile.TemporaryDirectory() as scratch,
        zipfile.ZipFile(Path(__file__).with_name("converted.zip"), "w", zipfile.ZIP_LZMA) as archive,
        torch.no_grad(),
    ):
        for name in SETTINGS:
            model = original(name)
            model.set_attn_implementation("eager")
            logprobs = model(prompt).logits[0, :-1].log_softmax(-1).gather(1, prompt[0, 1:, None])
            expected[name] = [round(each, 5) for each in logprobs.flatten().tolist()]
            sums[name] = checksums(model.state_dict())
            archive.write(convert(model, name, Path(scratch)), f"{name}.gguf")
        recorded = {"prompt": prompt[0].tolist(), "logprobs": expected, "checksums": sums}
        archive.writestr("expected.json", json.dumps(recorded))
