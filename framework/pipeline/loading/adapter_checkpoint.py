"""An adapter's folder or hub repository as a model. The weights and the config are its base's."""

import os
from pathlib import Path
from typing import Any

from framework.contract.errors import LoadError, UnsupportedError
from framework.contract.options import LocalOptions
from framework.pipeline.loading.adapter_files import ADAPTER_CONFIG, AdapterFiles
from framework.pipeline.loading.checkpoint import Checkpoint
from framework.pipeline.loading.files import HUB_ID, is_missing_file
from framework.pipeline.loading.tokenizers import load_tokenizer

_OF_THE_BASE = ("config.json", "model", "pytorch_model")  # how their names start
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model")


class AdapterCheckpoint(Checkpoint):
    """Any other file that the adapter has, such as its generation config, comes before the base's."""

    def __init__(self, adapter: AdapterFiles, options: LocalOptions) -> None:
        self.adapter = self._adapter = adapter
        base, revision = adapter.base()
        try:
            self._base = Checkpoint(base, options.model_copy(update={"revision": revision}))
        except LoadError as error:
            where = f"{adapter.name} is an adapter, whose base_model_name_or_path in {ADAPTER_CONFIG} names its base"
            raise LoadError(f"{where}; {error}") from None
        super().__init__(base, options.model_copy(update={"revision": self._base.revision}))
        if self._base.adapter:
            raise LoadError(f"cannot load {adapter.name}: its base, {base}, has an adapter too; merge that one first")
        self.raw_config["architectures"] = adapter.architectures(self.raw_config.get("architectures") or [])

    @property
    def identity(self) -> dict[str, Any]:
        base = {"base_model": self.name, "base_revision": self.revision}
        return {"model": self._adapter.name, "revision": self._adapter.revision} | base

    def require_language_model(self) -> None:
        if self._adapter.settings.get("task_type") in ("FEATURE_EXTRACTION", "QUESTION_ANS"):
            task = self._adapter.settings["task_type"]
            raise UnsupportedError(f"it writes text, and the adapter {self._adapter.name} was trained for {task}")
        super().require_language_model()

    def require_plain(self) -> None:
        raise UnsupportedError(f"{self._adapter.name} is an adapter; load its base, {self.name}, and then load_adapter")

    def config(self) -> Any:
        config = super().config()
        config.architectures = self.raw_config["architectures"]
        if labels := self._adapter.labels():
            config.num_labels = labels
        return config

    def tokenizer(self) -> Any:
        files, options = self._adapter, self._options
        if options.tokenizer is not None or not any(map(files.find_rare, _VOCABULARIES)):
            tokenizer = self._base.tokenizer()
            if options.tokenizer is None and (template := files.find_rare("chat_template.jinja")):
                tokenizer.chat_template = template.read_text(encoding="utf-8-sig")
            return tokenizer
        place = {"pretrained_model_name_or_path": str(files.folder or files.name), "revision": files.revision or "main"}
        # transformers chooses some tokenizers' classes by the model's config.
        tokenizer = load_tokenizer(files.name, self.source | place | {"config": self.config()}, files, options)
        if tokenizer.chat_template is None and any(map(self._base.find_rare, _VOCABULARIES)):
            tokenizer.chat_template = self._base.tokenizer().chat_template
        return tokenizer

    def _find(self, filename: str, is_rare: bool) -> Path | None:
        own = None if filename.startswith(_OF_THE_BASE) else self._adapter.find_rare(filename)
        return own or super()._find(filename, is_rare)


def adapter_on_hub(name: str | os.PathLike[str], revision: str | None, failure: LoadError) -> AdapterFiles | None:
    """`failure` is why the name's config.json was not found."""
    if not (isinstance(name, str) and HUB_ID.fullmatch(name)):
        return None
    from huggingface_hub import try_to_load_from_cache

    if is_missing_file(failure) or isinstance(try_to_load_from_cache(name, ADAPTER_CONFIG, revision=revision), str):
        try:
            return AdapterFiles(name, revision)
        except LoadError as error:
            if not is_missing_file(error):
                raise
    return None
