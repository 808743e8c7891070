"""Rewrites converted.zip: tiny models as llama.cpp's converter writes them, and the originals' logprobs.

PYTHONPATH=tests/support python tests/gguf_files/convert.py LLAMA_CPP_SOURCE
"""

import copy
import importlib
import json
import sys
import tempfile
import zipfile
from pathlib import Path

import attention_families
import hybrids
import tiny
import torch
import transformers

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
    "olmo3": _OTHERS["olmo3"],
    "olmoe": {"num_experts": 3, "num_experts_per_tok": 2},
    "lfm2": tiny.DISTINCTIVE["lfm2"] | {"block_multiple_of": 32, "conv_bias": False},
}


def original(name):
    family = name.split()[0]
    model = tiny.random_model(family, **copy.deepcopy(({} if family == "gpt2" else _SIZES) | SETTINGS[name]))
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
    kind(folder, base.gguf.LlamaFileType.MOSTLY_F16, target, model_name=name, eager=True, **settings).write()
    return target


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    expected, prompt = {}, torch.tensor([tiny.random_ids(48)])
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
            archive.write(convert(model, name, Path(scratch)), f"{name}.gguf")
        archive.writestr("expected.json", json.dumps({"prompt": prompt[0].tolist(), "logprobs": expected}))
