"""Which kind of checkpoint a name means."""

import os
from pathlib import Path

from framework.contract.errors import LoadError
from framework.contract.options import LocalOptions
from framework.pipeline.loading.adapter_checkpoint import AdapterCheckpoint, adapter_on_hub
from framework.pipeline.loading.adapter_files import ADAPTER_CONFIG, AdapterFiles
from framework.pipeline.loading.checkpoint import Checkpoint
from framework.pipeline.loading.files import is_missing_file
from framework.pipeline.loading.gguf.location import locate_gguf, locate_in_repository


def open_checkpoint(model: str | os.PathLike[str], options: LocalOptions) -> Checkpoint:
    """Unlike `Checkpoint`, this takes an adapter without its base, and GGUF files, whose tensors are in `gguf`."""
    folder = Path(model).expanduser()
    if (folder / ADAPTER_CONFIG).is_file() and not (folder / "config.json").is_file():
        return AdapterCheckpoint(AdapterFiles(model, options.revision), options)
    if (location := locate_gguf(model, options.revision)) is None:
        try:
            checkpoint = Checkpoint(model, options)
        except LoadError as error:
            if adapter := adapter_on_hub(model, options.revision, error):
                return AdapterCheckpoint(adapter, options)
            if not is_missing_file(error) or not (location := locate_in_repository(str(model), options.revision)):
                raise
        else:  # some trainers save the base's config.json with an adapter
            adapter = checkpoint.adapter
            return AdapterCheckpoint(adapter, options) if adapter and not checkpoint.stored_weights else checkpoint
    from framework.pipeline.loading.gguf.checkpoint import GgufCheckpoint  # slow to import

    return GgufCheckpoint(model, location, options)
