"""Finds the model's files, so that every engine reads the same weights."""

import json
from functools import cache
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.errors import BenchmarkError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NEEDED_FILES = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja"]


@cache
def checkpoint_folder(model: str) -> Path:
    if Path(model, "config.json").is_file():
        return Path(model).resolve()
    try:
        return Path(snapshot_download(model, allow_patterns=_NEEDED_FILES, ignore_patterns=["*/*"]))
    except (OSError, ValueError) as error:
        raise BenchmarkError(f"{model} is neither a checkpoint folder nor an available hub model: {error}") from error


def vocab_size(folder: Path) -> int:
    return int(json.loads((folder / "config.json").read_text())["vocab_size"])
