"""A model's files, in a folder or on the hub. transformers is imported only once they are known to exist."""

import copy
import json
import os
import re
from pathlib import Path
from typing import Any

from framework.contract.errors import InvalidRequestError, LoadError, one_line
from framework.contract.options import LocalOptions
from framework.pipeline.loading.failures import causes, explain_failures, is_disk_full

_SHARD_INDEX = "model.safetensors.index.json"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def _status(error: BaseException) -> int | None:
    statuses = (getattr(getattr(cause, "response", None), "status_code", None) for cause in causes(error))
    return next((status for status in statuses if status is not None), None)


def _root_cause(error: BaseException) -> str:
    return one_line(list(causes(error))[-1])


class Checkpoint:
    def __init__(self, model: str | os.PathLike[str], options: LocalOptions) -> None:
        self.name = os.fspath(model)
        self.revision = options.revision  # becomes the commit, so that every file comes from the same one
        self._options = options
        folder = Path(self.name).expanduser()
        self._folder = folder if self.name and folder.is_dir() else None
        if self._folder is None:
            self.revision = self._find_on_hub(may_be_id=isinstance(model, str))
        elif options.revision is not None:
            raise InvalidRequestError(f"revision applies to hub models, and {self.name} is a folder")
        self.raw_config = self.read_json(self.require("config.json"))

    @property
    def source(self) -> dict[str, Any]:
        """The arguments that point transformers' `from_pretrained` at these files."""
        return {
            "pretrained_model_name_or_path": str(self._folder or self.name),
            "revision": self.revision or "main",
            "trust_remote_code": self._options.trust_remote_code,
        }

    def find(self, filename: str) -> Path | None:
        if self._folder is not None:
            path = self._folder / filename
            return path if path.is_file() else None
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        if (cached := self._cached(filename)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        with explain_failures(f"{filename} of {self.name}"):
            try:
                return Path(hf_hub_download(self.name, filename, revision=self.revision))
            except EntryNotFoundError as error:
                if _status(error) == 404 or _offline():
                    return None
                # A failed download must not pass for a file that the model lacks, or its defaults would be lost.
                raise LoadError(
                    f"cannot download {filename} of {self.name} ({_root_cause(error)}); "
                    "HF_HUB_OFFLINE=1 uses only what is already here"
                ) from error

    def require(self, filename: str) -> Path:
        path = self.find(filename)
        if path is None:
            raise LoadError(f"cannot load {self.name}: {filename} is missing")
        return path

    def read_json(self, path: Path) -> dict[str, Any]:
        with explain_failures(f"{path.name} of {self.name}"):
            return dict(json.loads(path.read_bytes()))

    def safetensors_files(self) -> list[Path]:
        """Empty where the model has no weights in that format."""
        from safetensors import safe_open

        files = []
        # Asking after the single file would need the network, even with every shard already here.
        if not isinstance(self._cached(_SHARD_INDEX), str) and (single := self.find("model.safetensors")):
            files = [single]
        elif index := self.find(_SHARD_INDEX):
            files = [self.require(name) for name in sorted(set(self.read_json(index)["weight_map"].values()))]
        for file in files:  # opened only so that a damaged one is named
            with explain_failures(f"{file.name} of {self.name}"):
                safe_open(file, "numpy")
        return files

    def config(self) -> Any:
        from transformers import AutoConfig

        with explain_failures(f"config.json of {self.name}"):
            return AutoConfig.from_pretrained(**self.source)

    def generation_config(self) -> dict[str, Any]:
        """As written. transformers' own object would add defaults of its own."""
        if path := self.find("generation_config.json"):
            return self.read_json(path)
        config = {**self.raw_config.get("text_config", {}), **self.raw_config}
        return {"eos_token_id": config.get("eos_token_id")}

    def tokenizer(self) -> Any:
        if self._options.tokenizer is not None:
            return given_tokenizer(self._options)
        try:
            return _load_tokenizer(self.name, self.source)
        except LoadError:
            if not any(map(self.find, ("tokenizer.json", "tokenizer.model", "vocab.json"))):
                self.require("tokenizer.json")
            raise

    def _cached(self, filename: str) -> object:
        """The hub cache's path for the file, its marker for a file known not to exist, or None."""
        from huggingface_hub import try_to_load_from_cache

        return None if self._folder else try_to_load_from_cache(self.name, filename, revision=self.revision)

    def _find_on_hub(self, may_be_id: bool) -> str:
        if not may_be_id or not _HUB_ID.fullmatch(self.name):
            raise LoadError(f"cannot load {self.name!r}: it is neither a folder nor a hub id such as owner/name")
        from huggingface_hub import hf_hub_download

        with explain_failures(self.name):
            try:
                return Path(hf_hub_download(self.name, "config.json", revision=self.revision)).parent.name
            except Exception as error:
                if is_disk_full(error) or isinstance(error, PermissionError):
                    raise
                at = f" at revision {self.revision}" if self.revision else ""
                if _status(error) in (401, 403, 404):
                    reason = f"the hub has no such model{at}, or it needs a login (hf auth login)"
                else:
                    reason = f"the hub cannot be reached ({_root_cause(error)})"
                raise LoadError(f"cannot load {self.name!r}: it is not a folder, and {reason}") from error


def _offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


def given_tokenizer(options: LocalOptions) -> Any:
    tokenizer = options.tokenizer
    if isinstance(tokenizer, str | os.PathLike):
        name = os.fspath(tokenizer)
        return _load_tokenizer(
            name, {"pretrained_model_name_or_path": name, "trust_remote_code": options.trust_remote_code}
        )
    if hasattr(tokenizer, "image_processor"):
        processor, tokenizer = tokenizer, copy.deepcopy(tokenizer.tokenizer)
        tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
        return tokenizer
    if not hasattr(tokenizer, "apply_chat_template"):
        raise InvalidRequestError(f"tokenizer must be a transformers tokenizer or its name, not {tokenizer!r:.60}")
    # A tokenizer remembers the truncation of its last call, so sharing the caller's could cut prompts short.
    return copy.deepcopy(tokenizer)


def _load_tokenizer(name: str, source: dict[str, Any]) -> Any:
    from transformers import AutoTokenizer

    with explain_failures(f"the tokenizer of {name}"):
        tokenizer = AutoTokenizer.from_pretrained(**source)
    # With no vocabulary file, transformers builds an empty tokenizer and says nothing.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise LoadError(f"cannot load {name}: its tokenizer files (tokenizer.json) are missing")
    return tokenizer


def context_length(options: LocalOptions, trained: int) -> int:
    if options.max_model_len is not None and options.max_model_len > trained:
        raise InvalidRequestError(f"max_model_len is {options.max_model_len}, but the model's context is {trained}")
    return options.max_model_len or trained
