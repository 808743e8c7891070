"""A GGUF file's tokenizer and defaults, beside transformers' tokenizers with the same vocabulary."""

import json
import random

import pytest
import tiny
import transformers
from checks import one
from converted import extract, rewrite
from gguf import TokenType
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from framework import load_engine
from framework.backend import LocalOptions, open_checkpoint
from framework.pipeline.loading.gguf.tokenizer import GgufVocabulary

_BITS = ["a", "B", "the", "'s", "'LL", "1", "234", "\u0663", " ", "  ", "\n", "\r\n", "\t", "\u00a0", "!", "/", "..."]
_BITS += ["\u00e9", "e\u0301", "\u0915\u093f", "\u6771", "\U0001f642", "<|endoftext|>", "</s>"]
TEXTS = ["".join(random.Random(seed).choices(_BITS, k=12)) for seed in range(300)]


def trained(pre_tokenizer, special, alphabet=()):
    """Its merges cross every boundary, so that a wrong split shows."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(
        vocab_size=900, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([text.replace("</s>", "").replace("<|endoftext|>", "") for text in TEXTS], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


def vocabulary(tokens, control=(), **settings):
    types = [TokenType.CONTROL if token in control else TokenType.NORMAL for token in tokens]
    values = {"tokens": list(tokens), "token_type": types} | settings
    return GgufVocabulary({f"tokenizer.ggml.{name}": value for name, value in values.items()})


def assert_same(tokenizer, original):
    encoded = tokenizer(TEXTS).input_ids
    assert encoded == original(TEXTS).input_ids
    assert tokenizer.batch_decode(encoded) == original.batch_decode(encoded)


@pytest.mark.parametrize(("pre", "kind"), [("gpt-2", "GPT2"), ("qwen2", "Qwen2"), ("qwen35", "Qwen3_5")])
def test_byte_level_tokenizers_split_as_their_originals(pre, kind):
    whole = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    vocab, merges = trained(whole, ["<|endoftext|>"], whole.alphabet())
    own = vocabulary(vocab, ["<|endoftext|>"], model="gpt2", pre=pre, merges=[*map(" ".join, merges)])
    assert_same(own.tokenizer(), getattr(transformers, f"{kind}Tokenizer")(vocab=vocab, merges=merges))


@pytest.mark.parametrize("add_space_prefix", [True, False])
def test_sentencepiece_tokenizers_merge_by_score(add_space_prefix):
    from transformers.tokenization_utils_base import generate_merges

    control = ["<unk>", "<s>", "</s>"]
    pieces, _ = trained(pre_tokenizers.Metaspace(split=False), [])
    pieces = [piece for piece in pieces if "\u6771" not in piece]
    tokens = [*control, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    scores = [-float(place) for place in random.Random(0).sample(range(len(tokens)), len(tokens))]
    vocab = {token: at for at, token in enumerate(tokens)}
    merges = generate_merges(vocab, dict(zip(tokens, scores, strict=True)))
    original = transformers.LlamaTokenizer(vocab, merges, legacy=True, add_prefix_space=add_space_prefix)
    original.add_bos_token = True
    own = vocabulary(tokens, control, model="llama", scores=scores, add_space_prefix=add_space_prefix)
    assert_same(own.tokenizer(), original)


def test_ends_are_known_by_id_and_by_text():
    tokens = ["a", "<|end|>", "<|im_end|>", "<turn>", "<last>", "</s>"]
    assert vocabulary(tokens, eos_token_id=4, eot_token_id=3).eos_ids() == [1, 2, 3, 4]
    assert vocabulary(["<|end|>", "<|return|>", "<|call|>"], eos_token_id=1).eos_ids() == [1, 2]


def test_padding_has_no_tokens_and_added_words_are_not_special():
    types = [TokenType.NORMAL, TokenType.UNUSED, TokenType.USER_DEFINED]
    tokenizer = vocabulary(["a", "[PAD1]", "<think>"], model="gpt2", pre="qwen2", token_type=types).tokenizer()
    assert tokenizer.get_vocab() == {"a": 0, "<think>": 2}
    assert tokenizer.decode(tokenizer.encode("a<think>"), skip_special_tokens=True) == "a<think>"


def test_the_files_own_template_and_defaults_apply(tmp_path, backend):
    settings = {"general.sampling.temp": 0.7, "general.sampling.top_k": 1, "tokenizer.ggml.add_bos_token": True}
    settings |= {"tokenizer.chat_templates": ["tool_use"], "tokenizer.chat_template.tool_use": "tools"}
    file = rewrite(extract("llama", tmp_path), tmp_path / "changed.gguf", settings)
    checkpoint, original = open_checkpoint(file, LocalOptions()), tiny.byte_tokenizer(adds_bos=True)

    assert checkpoint.generation_config() == {"temperature": 0.7, "top_k": 1, "eos_token_id": [tiny.EOS]}
    assert checkpoint.tokenizer().apply_chat_template([{}], tools=[{}], tokenize=False) == "<s>tools"
    assert_same(checkpoint.tokenizer(), original)
    chat = original.apply_chat_template([{"role": "user", "content": "good night"}], add_generation_prompt=True)
    with load_engine(file, backend) as engine:
        response = one(engine, "good night", max_tokens=8)
        assert response.prompt_token_ids == [original.bos_token_id, *chat["input_ids"]]
        assert response.text == one(engine, "good night", max_tokens=8, temperature=0).text


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "{{- bos_token }}", "<s>", "  {% if 1 %}{% endif %}"])
@pytest.mark.parametrize("adds_bos", [True, False])
def test_a_chat_starts_with_one_bos_if_the_file_adds_it(start, adds_bos):
    values = {"tokens": ["<unk>", "<s>", "</s>"], "model": "llama", "add_bos_token": adds_bos}
    metadata = {f"tokenizer.ggml.{name}": each for name, each in values.items()}
    tokenizer = GgufVocabulary(metadata | {"tokenizer.chat_template": start + "hello"}).tokenizer()
    has_bos = adds_bos or "bos" in start or "<s>" in start
    assert tokenizer.apply_chat_template([{}], tokenize=False) == "<s>" * has_bos + "hello"


def test_another_tokenizer_stands_in_for_an_unknown_one(tmp_path, folder):
    file = rewrite(extract("llama", tmp_path), tmp_path / "changed.gguf", {"tokenizer.ggml.pre": "newer"})
    assert open_checkpoint(file, LocalOptions(tokenizer=folder)).tokenizer().get_vocab()["good"] > 0
