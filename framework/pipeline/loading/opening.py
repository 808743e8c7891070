"""Which kind of checkpoint a name means."""

import os

from framework.contract.errors import LoadError
from framework.contract.options import LocalOptions
from framework.pipeline.loading.checkpoint import Checkpoint
from framework.pipeline.loading.files import is_missing_file
from framework.pipeline.loading.gguf.location import locate_gguf, locate_in_repository


def open_checkpoint(model: str | os.PathLike[str], options: LocalOptions) -> Checkpoint:
    """Unlike `Checkpoint`, this takes GGUF files too, which have their tensors in `gguf`."""
    if (location := locate_gguf(model, options.revision)) is None:
        try:
            return Checkpoint(model, options)
        except LoadError as error:
            if not is_missing_file(error) or not (location := locate_in_repository(str(model), options.revision)):
                raise
    from framework.pipeline.loading.gguf.checkpoint import GgufCheckpoint  # slow to import

    return GgufCheckpoint(model, location, options)
