"""Tensors in PyTorch's own format, which are loaded as weights only: nothing in the file is run."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from framework.backend import mapped_tensors
from framework_native.models.entry import Entry, Reader


class _File:
    """Opened once in each process, and closed when the last of its entries has been read."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __reduce__(self) -> Any:
        return _File, (self._path,)

    @functools.cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        return mapped_tensors(self._path)

    def read(self, key: str) -> torch.Tensor:
        return self.tensors[key].detach()


def pickled_entries(path: Path) -> Iterator[Entry]:
    file, readers = _File(path), dict[object, Reader]()
    for key, tensor in file.tensors.items():
        memory = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()  # the same for tied tensors
        is_readable = tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)
        reader = readers.setdefault(memory, functools.partial(file.read, key))
        yield Entry(reader, key, tensor.dtype if is_readable else str(tensor.dtype), tuple(tensor.shape))
