"""Each kind of adapter, saved by peft, and the scores to compare with peft's."""

import copy

import peft
import pytest
import tiny
import torch
import transformers

from framework import InferRequest

IDS = tiny.random_ids(20)
TIED = {"tie_word_embeddings": True}
TABLES = ["embed_tokens", "lm_head"]
NEW = [tiny.VOCAB, tiny.VOCAB + 1]
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
OSS = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "intermediate_size": 48}
# The family, its settings, the tokens added, and the adapter's settings.
KINDS = {
    "plain": ("gpt2", {}, 0, {}),
    "dora": ("llama", {"attention_bias": True}, 0, {"use_dora": True, "target_modules": ["v_proj", *TABLES]}),
    "dora-transposed": ("gpt2", {}, 0, {"use_dora": True}),
    "copies": ("llama", TIED, 0, {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "copies-kept-tied": ("llama", TIED, 2, {"modules_to_save": TABLES, "ensure_weight_tying": True}),
    "copies-resized": ("llama", TIED, 2, {"modules_to_save": ["embed_tokens"]}),
    "shrunk": ("llama", {"vocab_size": tiny.VOCAB + 8}, -8, {}),
    "tied-embedding": ("llama", TIED, 2, {"target_modules": ["embed_tokens", "q_proj"]}),
    "tied-head": ("llama", TIED, 0, {"target_modules": ["lm_head"]}),
    "tokens": ("llama", TIED, 0, {"trainable_token_indices": {"embed_tokens": IDS[:2], "lm_head": IDS[3:1:-1]}}),
    "tokens-added": ("llama", TIED, 2, {"trainable_token_indices": [IDS[1], *NEW]}),
    "all-biases": ("gpt2", {}, 0, {"bias": "all", "target_modules": ["c_attn"]}),
    "own-biases": ("qwen2", {}, 0, {"bias": "lora_only", "target_modules": ["v_proj"]}),
    "lora-bias": ("qwen2", {}, 0, {"lora_bias": True, "target_modules": ["v_proj", "o_proj", "up_proj"]}),
    "experts": ("mixtral", tiny.DISTINCTIVE["mixtral"], 0, EXPERTS | {"rank_pattern": {"experts.down_proj": 2}}),
    "experts-and-router": ("qwen3_moe", tiny.DISTINCTIVE["qwen3_moe"], 0, {}),
    "experts-interleaved": ("gpt_oss", OSS, 0, EXPERTS),
}


def trained(folder, base, config, **saving):
    """Saves an adapter in which all that training may change has changed, and returns peft's model with it."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(1)
        adapted = peft.get_peft_model(base, config).eval()
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * 0.1)
    adapted.save_pretrained(folder, **saving)
    return adapted


def saved_kind(tmp_path, kind, **saving):
    family, model_settings, added, settings = KINDS[kind]
    folder = tiny.save(tmp_path / "base", tiny.random_model(family, **copy.deepcopy(model_settings)))
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    base.resize_token_embeddings(base.config.vocab_size + added, mean_resizing=False)
    if added > 0:
        tokenizer = tiny.byte_tokenizer()
        tokenizer.add_tokens(["<a>", "<b>"])
        tokenizer.save_pretrained(tmp_path / "adapter")
    return trained(tmp_path / "adapter", base, lora(fan_in_fan_out=family == "gpt2", **settings), **saving)


def lora(**settings):
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    return peft.LoraConfig(**defaults | copy.deepcopy(settings))


def scores(engine, *texts):
    """A text is its ids and its adapter."""
    pairs = [(InferRequest(prompt_token_ids=ids[:1], adapter=adapter), ids[1:]) for ids, adapter in texts]
    return [[token.logprob for token in score.tokens] for score in engine.score(pairs)]


def expected(model, ids=IDS):
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([ids])).logits[0, -len(ids) : -1]
    return pytest.approx(logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-3)
