"""A PEFT adapter's files, in a folder or on the hub."""

import functools
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from framework.contract.errors import InvalidRequestError, LoadError
from framework.pipeline.loading.failures import explain_failures
from framework.pipeline.loading.files import ModelFiles
from framework.pipeline.loading.machine import require_memory
from framework.pipeline.loading.stored_weights import mapped_tensors, require_one_adapter

if TYPE_CHECKING:
    import torch

ADAPTER_CONFIG = "adapter_config.json"
PEFT_PREFIX = "base_model.model."

_HEADS = {"SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification"}
_LABEL_ROWS = re.compile(rf"{PEFT_PREFIX}(score|classifier|classifier\.out_proj)\.weight")


class AdapterFiles(ModelFiles):
    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        super().__init__(name, revision, ADAPTER_CONFIG)
        self.settings = self.read_json(self.require(ADAPTER_CONFIG))

    @functools.cached_property
    def weights_file(self) -> Path:
        if (file := self.find("adapter_model.safetensors") or self.find("adapter_model.bin")) is None:
            raise LoadError(
                f"cannot load {self.name}: it has {ADAPTER_CONFIG} without adapter_model.safetensors; "
                "delete the first if the adapter was merged"
            )
        require_one_adapter(self)
        return file

    def tensors(self) -> "dict[str, torch.Tensor]":
        """Copies, so the files may change afterwards."""
        name = f"the adapter {self.name}"
        with explain_failures(name):
            require_memory(4 * self.weights_file.stat().st_size, name, "choose one of lower rank")
            return {key: tensor.clone() for key, tensor in mapped_tensors(self.weights_file).items()}

    def base(self) -> tuple[str, str | None]:
        """The model that it was trained on, and the revision."""
        name = self.settings.get("base_model_name_or_path")
        if not (name and isinstance(name, str)):
            raise LoadError(
                f"cannot load {self.name}: it is an adapter; set base_model_name_or_path in {ADAPTER_CONFIG}"
            )
        revision = self.settings.get("revision")  # where Unsloth once wrote its own name
        return name, None if revision == "unsloth" or Path(name).expanduser().is_dir() else revision

    def architectures(self, of_base: list[str]) -> list[str]:
        """An adapter may make a classifier of its base."""
        if (head := _HEADS.get(self.settings.get("task_type") or "")) is None:
            return of_base
        return [re.sub(r"(For[A-Z]\w+|(LMHead)?Model)?$", head, name, count=1) for name in of_base or [""]]

    def labels(self) -> int | None:
        """How many the classifier's head that it brings has."""
        if self.settings.get("task_type") not in _HEADS:
            return None
        with explain_failures(f"the adapter {self.name}"):
            tensors = mapped_tensors(self.weights_file)
        return next((len(tensor) for key, tensor in tensors.items() if _LABEL_ROWS.fullmatch(key)), None)


def open_adapter(source: str | os.PathLike[str]) -> AdapterFiles:
    """For `load_adapter`, where a bare word is a mistake and no business of the hub's."""
    is_id = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)
    if not (is_id or (os.fspath(source) and Path(source).expanduser().is_dir())):
        raise InvalidRequestError(f"the adapter {source} is neither a folder nor a hub id such as owner/name")
    return AdapterFiles(source)
