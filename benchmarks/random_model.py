"""Checkpoints with random bf16 weights, which llama.cpp can convert."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.checkpoint import DEFAULT_MODEL, checkpoint_folder
from benchmarks.gpu.shapes import write_checkpoint

LLAMA_1B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "tie_word_embeddings": True,
}


def write_convertible(shape: Mapping[str, Any], folder: Path) -> None:
    write_checkpoint(shape, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 8192, "eos_token_id": 2}))
    # llama.cpp converts only tokenizers that it knows, so this is SmolLM2's, filled up with words that no text yields.
    donor = checkpoint_folder(DEFAULT_MODEL)
    shutil.copyfile(donor / "tokenizer_config.json", folder / "tokenizer_config.json")
    tokenizer = json.loads((donor / "tokenizer.json").read_text(encoding="utf-8"))
    words = tokenizer["model"]["vocab"]
    words |= {f"w{index}x": index for index in range(len(words), shape["vocab_size"])}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
