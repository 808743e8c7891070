"""Tiny random models and tokenizers, built offline by transformers, which is also the oracle."""

import copy
import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

BOS, EOS, USER = 0, 1, 2
CONTEXT = 512
TEMPLATE = (
    "{% if messages[0].role != 'system' %}[Be kind.]{% endif %}"
    "{% for message in messages %}<|turn|>{{ message.role }}: {{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:{% if shout %}!{% endif %}{% endif %}"
)
_SPECIALS = ["<s>", "</s>", "<|turn|>"]
_WORDS = ["Ġnight", "ĠThursday", "good", "Ġgreen", "Ġblue", "Ġriver"]


def _wrap(backend, **settings):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", **settings
    )


def byte_tokenizer(adds_bos=False, template=TEMPLATE, **settings):
    tokens, merges = [*_SPECIALS, *sorted(pre_tokenizers.ByteLevel.alphabet())], []
    for word in _WORDS:
        for end in range(2, len(word) + 1):
            if word[:end] not in tokens:
                tokens.append(word[:end])
                merges.append((word[: end - 1], word[end - 1]))
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(_SPECIALS)
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return _wrap(backend, chat_template=template, **settings)


def metaspace_tokenizer():
    """SentencePiece's kind: a word alone loses its space, and rare characters fall back to byte tokens."""
    pieces = [*_SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁good", "▁night", "s"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(_SPECIALS)
    return _wrap(backend)


VOCAB = len(byte_tokenizer())


def random_model(family="llama", **settings):
    sizes = {"n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": CONTEXT}
    if family != "gpt2":
        sizes = {
            "hidden_size": 48,
            "intermediate_size": 72,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "max_position_embeddings": CONTEXT,
        }
    common = {"vocab_size": VOCAB, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": EOS}
    config = transformers.AutoConfig.for_model(family, **{**common, **sizes, **settings})
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        # transformers starts biases at 0 and norms at 1, which would hide a kernel that ignores them.
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(torch.randn_like(parameter) * 0.15)
    return model


def save(folder, model=None, tokenizer=None, generation=None, **save_settings):
    (model or random_model()).save_pretrained(folder, **save_settings)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    if generation is not None:
        (Path(folder) / "generation_config.json").write_text(json.dumps(generation))
    return Path(folder)


def edit_config(folder, **settings):
    path = Path(folder) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def random_ids(length, seed=0):
    return torch.randint(3, VOCAB, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def random_vectors(rows, width=48, seed=0):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(seed)).numpy()


def nudged(model, seed=1):
    """A copy with every weight changed."""
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn(parameter.shape, generator=generator) * 0.05)
    return model


def random_image_text_model(family, text_family="llama", text_settings=None, **settings):
    text = random_model(text_family, **text_settings or {}).config.to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision |= {"image_size": 16, "patch_size": 4}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision, **settings)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nudged(transformers.AutoModelForImageTextToText.from_config(config).eval())


def random_adapter(folder, model, seed=0, **settings):
    """Saves a LoRA adapter that changes the results, and returns PEFT's model with it."""
    import peft

    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False} | settings
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        config = peft.LoraConfig(fan_in_fan_out=model.config.model_type == "gpt2", **settings)
        adapted = peft.get_peft_model(copy.deepcopy(model), config).eval()
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


_WINDOWED = {"sliding_window": 20, "head_dim": 16}
_GEMMA = _WINDOWED | {"query_pre_attn_scalar": 9, "layer_types": ["sliding_attention", "full_attention"]}
# Settings under which all that sets each family apart changes its results.
DISTINCTIVE = {
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 50.0},
    "phi3": {"sliding_window": 20, "partial_rotary_factor": 0.5},
    "mixtral": _WINDOWED | {"num_local_experts": 3},
    "qwen3_moe": _WINDOWED
    | {"use_sliding_window": True, "num_experts": 19, "num_experts_per_tok": 3, "moe_intermediate_size": 20},
    "lfm2": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "conv_bias": True}
    | {"conv_L_cache": 4, "block_multiple_of": 16, "block_ffn_dim_multiplier": 1.2},
}


def distinctive_model(family, **settings):
    return random_model(family, **copy.deepcopy(DISTINCTIVE[family]) | settings)
