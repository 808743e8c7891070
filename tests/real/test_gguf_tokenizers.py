"""Real vocabularies as a GGUF file holds them, beside the original tokenizers."""

import json
import random

import pytest
from gguf import TokenType
from tokenizers import Tokenizer

from framework.pipeline.loading.gguf.tokenizer import GgufVocabulary

BITS = [
    "the",
    "River",
    "'s",
    "'LL",
    "7",
    "2024",
    "3.14",
    "\u0663",
    "\u00b2",
    "\u00bd",
    "\u216b",
    " ",
    "   ",
    "\n",
    "\r\n",
]
BITS += ["\t", "\u00a0", "\u2028", "\u200d", "\x00", "...", "caf\u00e9", "e\u0301", "\u6771\u4eac", "\U0001f327\ufe0f"]
BITS += ["<|endoftext|>", "<|im_end|>"]


@pytest.mark.parametrize(
    ("name", "pre"), [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("openai-community/gpt2", "gpt-2")]
)
def test_awkward_text_has_the_originals_tokens(name, pre):
    original = Tokenizer.from_pretrained(name)  # AutoTokenizer drops SmolLM2's splitting of digits
    ids, added = range(original.get_vocab_size()), original.get_added_tokens_decoder()
    metadata = {
        "model": "gpt2",
        "pre": pre,
        "tokens": [*map(original.id_to_token, ids)],
        "token_type": [TokenType.CONTROL if each in added else TokenType.NORMAL for each in ids],
        "merges": [" ".join(pair) for pair in json.loads(original.to_str())["model"]["merges"]],
    }
    own = GgufVocabulary({f"tokenizer.ggml.{key}": value for key, value in metadata.items()}).tokenizer()
    texts = ["".join(random.Random(seed).choices(BITS, k=12)) for seed in range(1000)]
    assert own(texts).input_ids == [each.ids for each in original.encode_batch(texts)]
