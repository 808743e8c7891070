"""A GGUF file as a checkpoint. No file beside it is read."""

import copy
import functools
import os
from collections import Counter
from pathlib import Path
from typing import Any

import gguf

from framework.contract.errors import InferError, LoadError, UnsupportedError
from framework.contract.options import LocalOptions
from framework.pipeline.loading.checkpoint import Checkpoint
from framework.pipeline.loading.failures import explain_failures
from framework.pipeline.loading.gguf.families import FAMILIES
from framework.pipeline.loading.gguf.header import Header, read_header
from framework.pipeline.loading.gguf.location import GgufLocation
from framework.pipeline.loading.gguf.tensor import GgufWeights
from framework.pipeline.loading.gguf.tokenizer import GgufVocabulary
from framework.pipeline.loading.gguf.translation import Translation
from framework.pipeline.loading.tokenizers import given_tokenizer

_NOT_MODELS = {
    "adapter": "a LoRA adapter for llama.cpp, and not a model; load its PEFT original",
    "mmproj": "the vision side of a model (an mmproj file); load the model's own file",
    "imatrix": "an importance matrix, and not a model",
}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_UNREADABLE = ("I8", "I16", "I32", "I64", "F64", "Q8_1", "Q8_K")  # which the gguf package cannot widen


class GgufCheckpoint(Checkpoint):
    def __init__(self, model: str | os.PathLike[str], location: GgufLocation, options: LocalOptions) -> None:
        self.name, self.revision, self.folder, self._options = os.fspath(model), location.revision, None, options
        with explain_failures(self.name):
            try:
                self._read(read_header(location.paths))
            except InferError:
                raise
            except ValueError as error:
                raise LoadError(f"cannot load {self.name}: {error}") from error

    @property
    def source(self) -> dict[str, Any]:
        raise UnsupportedError(f"it needs a folder of transformers' files, and {self.name} is a GGUF file")

    @functools.cached_property
    def safetensors(self) -> None:
        return None

    def config(self) -> Any:
        from transformers import CONFIG_MAPPING

        with explain_failures(self.name):
            settings = copy.deepcopy(self.raw_config) | {"name_or_path": self.name}
            return CONFIG_MAPPING[settings["model_type"]].from_dict(settings)

    def generation_config(self) -> dict[str, Any]:
        given = {own: self._metadata.get(f"general.sampling.{name}") for name, own in _SAMPLING.items()}
        given["suppress_tokens"] = self._metadata.get("tokenizer.ggml.suppress_tokens")
        settings = {name: value for name, value in given.items() if value is not None}
        return settings | {"eos_token_id": self._vocabulary.eos_ids()}

    def tokenizer(self) -> Any:
        if self._options.tokenizer is not None:
            return given_tokenizer(self._options)
        with explain_failures(f"the tokenizer of {self.name}"):
            return self._vocabulary.tokenizer()

    def _find(self, filename: str, is_rare: bool) -> Path | None:
        return None

    def _read(self, header: Header) -> None:
        self._metadata, self._vocabulary = header.metadata, GgufVocabulary(header.metadata)
        translation = Translation(self._architecture(header), header)
        if translation.take("pooling_type", 0):
            raise UnsupportedError(f"it runs GGUF files that write text, and {self.name} embeds or ranks it")
        FAMILIES[translation.architecture](translation)
        self.gguf = GgufWeights(translation.finish(), _quantization(header))
        if len(self._vocabulary) not in (0, rows := translation.config["vocab_size"]):
            raise ValueError(f"it has {len(self._vocabulary)} tokens, and embeddings for {rows}")
        largest = max(header.tensors.values(), key=lambda tensor: tensor.size)
        dtype = "float32" if self.gguf.quantization else str(largest.dtype).removeprefix("torch.")
        ids = {f"{role}_token_id": self._vocabulary.ids.get(role) for role in ("bos", "eos", "pad")}
        self.raw_config = translation.config | ids | {"dtype": dtype}

    def _architecture(self, header: Header) -> str:
        architecture = header.metadata.get("general.architecture")
        kind = "mmproj" if architecture == "clip" else header.metadata.get("general.type")
        if kind in _NOT_MODELS:
            raise LoadError(f"cannot load {self.name}: it is {_NOT_MODELS[kind]}")
        if not header.tensors:
            raise LoadError(f"cannot load {self.name}: it has no tensors")
        if architecture not in FAMILIES:
            known = ", ".join(sorted(FAMILIES))
            raise UnsupportedError(f"it reads GGUF files of {known}, and this one's architecture is {architecture!r}")
        for name, tensor in header.tensors.items():
            if tensor.type in _UNREADABLE:
                raise UnsupportedError(f"it does not read the GGUF type {tensor.type}, which {name} has")
        return str(architecture)


def _quantization(header: Header) -> str | None:
    """The name of the file's mix of types, such as Q4_K_M, or else of the type that most of it has."""
    sizes = Counter[str]()
    for tensor in header.tensors.values():
        sizes[tensor.type] += tensor.size * tensor.is_quantised
    if not sizes.total():
        return None
    mixes = {each.value: each.name.partition("_")[2] for each in gguf.LlamaFileType if "Q" in each.name}
    return mixes.get(header.metadata.get("general.file_type", -1)) or sizes.most_common(1)[0][0]
