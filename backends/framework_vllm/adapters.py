"""LoRA adapters for vLLM in this process."""

import hashlib
import itertools
import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from framework import InvalidRequestError, LoadError
from framework.backend import explain_failures, one_line, unknown_name

_FILES = ("adapter_config.json", "adapter_model.safetensors")


class Adapter:
    """A private copy, since vLLM reads an adapter's folder again whenever it has had to drop the adapter."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.folder = TemporaryDirectory(prefix="framework-adapter-")
        digest = hashlib.sha256()
        with explain_failures(f"the adapter {os.fspath(source)}"):
            for name in _FILES:
                with Path(shutil.copyfile(_find(source, name), Path(self.folder.name, name))).open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        self.digest = digest.hexdigest()
        self.request: Any = None


def _find(source: str | os.PathLike[str], name: str) -> Path:
    from huggingface_hub import hf_hub_download

    folder = Path(source).expanduser()
    return folder / name if folder.is_dir() else Path(hf_hub_download(os.fspath(source), name))


class Adapters:
    def __init__(self) -> None:
        self.loaded: dict[str, Adapter] = {}
        self._ids = itertools.count(1)

    def request_for(self, name: str | None) -> Any:
        if name is not None and name not in self.loaded:
            raise InvalidRequestError(unknown_name("adapter", name, self.loaded))
        return None if name is None else self.loaded[name].request

    async def add(self, llm: Any, name: str, adapter: Adapter) -> None:
        from vllm.lora.request import LoRARequest

        number = next(self._ids)
        # vLLM keys its prefix cache by this name.
        adapter.request = LoRARequest(f"{adapter.digest}-{number}", number, adapter.folder.name)
        try:
            await llm.add_lora(adapter.request)
        except Exception as error:
            adapter.folder.cleanup()
            raise LoadError(f"vLLM cannot load the adapter: {one_line(error)}") from None
        old, self.loaded = self.loaded.get(name), self.loaded | {name: adapter}
        if old is not None:
            await _drop(llm, old)

    async def remove(self, llm: Any, name: str) -> None:
        self.request_for(name)
        old, self.loaded = self.loaded[name], {key: value for key, value in self.loaded.items() if key != name}
        await _drop(llm, old)

    def forget_all(self) -> None:
        for adapter in self.loaded.values():
            adapter.folder.cleanup()


async def _drop(llm: Any, adapter: Adapter) -> None:
    await llm.remove_lora(adapter.request.lora_int_id)
    adapter.folder.cleanup()
