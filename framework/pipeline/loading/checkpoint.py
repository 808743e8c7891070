"""What a model's files say. transformers is imported only once they are known to exist."""

import functools
import os
import re
from typing import Any

from framework.contract.errors import InvalidRequestError, LoadError, UnsupportedError
from framework.contract.options import LocalOptions
from framework.pipeline.loading.adapter_files import ADAPTER_CONFIG, AdapterFiles
from framework.pipeline.loading.failures import explain_failures
from framework.pipeline.loading.files import ModelFiles
from framework.pipeline.loading.gguf.tensor import GgufWeights
from framework.pipeline.loading.rope_config import with_one_rope
from framework.pipeline.loading.stored_weights import StoredWeights, find_pickled, find_safetensors
from framework.pipeline.loading.tokenizers import given_tokenizer, load_tokenizer

_OTHER_HEADS = re.compile(r"Classification|QuestionAnswering|MultipleChoice|Reward|Retrieval|Ranking|Embedding")
# Older releases of transformers wrote these into config.json whether or not anyone had chosen them.
_FORMER_DEFAULTS = {"do_sample": False, "top_k": 50, "max_length": 20}


class Checkpoint(ModelFiles):
    gguf: GgufWeights | None = None  # if `open_checkpoint` found a GGUF file

    def __init__(self, model: str | os.PathLike[str], options: LocalOptions) -> None:
        super().__init__(model, options.revision, "config.json")
        self._options = options
        self.raw_config = self.read_json(self.require("config.json"))

    @property
    def source(self) -> dict[str, Any]:
        """The arguments that point transformers' `from_pretrained` at these files."""
        return {
            "pretrained_model_name_or_path": str(self.folder or self.name),
            "revision": self.revision or "main",
            "trust_remote_code": self._options.trust_remote_code,
        }

    @functools.cached_property
    def safetensors(self) -> StoredWeights | None:
        return find_safetensors(self, self.raw_config.get("transformers_weights"))

    @functools.cached_property
    def stored_weights(self) -> StoredWeights | None:
        """Safetensors, or else PyTorch's own format."""
        return self.safetensors or find_pickled(self)

    @functools.cached_property
    def adapter(self) -> AdapterFiles | None:
        """A PEFT adapter that is part of the model."""
        return AdapterFiles(self.name, self.revision) if self.find_rare(ADAPTER_CONFIG) else None

    @property
    def identity(self) -> dict[str, Any]:
        """The fields of `info` that say which model runs."""
        return {"model": self.name, "revision": self.revision}

    def require_language_model(self) -> None:
        """With tied embeddings a classifier has every tensor of a language model, and would write nonsense."""
        if other := next(filter(_OTHER_HEADS.search, self.raw_config.get("architectures") or ()), None):
            raise UnsupportedError(f"it writes text, and {self.name} was trained to score it, as a {other}")
        if (modules := self.find_rare("modules.json")) and b"sentence_transformers" in modules.read_bytes():
            raise UnsupportedError(f"it writes text, and {self.name} is a sentence-transformers model")

    def require_plain(self) -> None:
        """For a backend whose own library reads the files, and would run another model than they describe."""
        if self.adapter:
            raise UnsupportedError(f"it would ignore the adapter in {self.name}; merge it, or move it out and load it")
        if self.safetensors and (stray := self.safetensors.stray):
            raise UnsupportedError(f"two shards of {self.name} hold {stray}; save the model again")
        if self._joined_config() != self.raw_config:
            raise UnsupportedError(f"it would misread {self.name}; move its rope_scaling into rope_parameters")

    def config(self) -> Any:
        from transformers import CONFIG_MAPPING, AutoConfig

        joined, model_type = self._joined_config(), self.raw_config.get("model_type")
        is_own_code = self._options.trust_remote_code and "AutoConfig" in self.raw_config.get("auto_map", {})
        with explain_failures(f"config.json of {self.name}"):
            if joined == self.raw_config:
                return AutoConfig.from_pretrained(**self.source)
            is_known = model_type in CONFIG_MAPPING and not is_own_code
            kind = CONFIG_MAPPING[model_type] if is_known else type(AutoConfig.from_pretrained(**self.source))
            return kind.from_dict(joined | {"name_or_path": self.name})

    def generation_config(self) -> dict[str, Any]:
        """As written, and without the defaults that transformers' own object would add."""
        inner = (self.raw_config.get(name) for name in ("text_config", "decoder", "generator"))
        parts = (next((each for each in inner if isinstance(each, dict)), {}), self.raw_config)
        in_config = {name: value for part in parts for name, value in part.items() if value is not None}
        if path := self.find("generation_config.json"):
            written = self.read_json(path)
        else:
            from transformers import GenerationConfig

            names = GenerationConfig().to_dict().keys() & in_config.keys()
            written = {name: in_config[name] for name in names if in_config[name] != _FORMER_DEFAULTS.get(name)}
        if written.get("eos_token_id") is None:
            written["eos_token_id"] = in_config.get("eos_token_id")
        return written

    def tokenizer(self) -> Any:
        if self._options.tokenizer is not None:
            return given_tokenizer(self._options)
        try:
            return load_tokenizer(self.name, self.source, self, self._options)
        except LoadError:
            if not any(map(self.find, ("tokenizer.json", "tokenizer.model", "vocab.json"))):
                self.require("tokenizer.json")
            raise

    def _joined_config(self) -> dict[str, Any]:
        with explain_failures(f"config.json of {self.name}"):
            return with_one_rope(self.raw_config)


def context_length(options: LocalOptions, trained: int) -> int:
    if options.max_model_len is not None and options.max_model_len > trained:
        raise InvalidRequestError(f"max_model_len is {options.max_model_len}, but the model's context is {trained}")
    return options.max_model_len or trained
