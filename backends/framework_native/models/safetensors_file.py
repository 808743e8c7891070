"""Tensors in a safetensors file, as views of it."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from framework_native.models.entry import Entry

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_BYTES_PER_KEY = 2048


class _File:
    """Mapped anew now and then, since the pages of one mapping would count as memory until the load ended.

    Opening parses the whole header, which for quantised experts lists tens of thousands of tensors. So the more it
    lists, the more is read between openings."""

    def __init__(self, path: Path, count: int) -> None:
        self._path, self._count, self._bytes_left = path, count, 0
        self._tensors: Any = None

    def __reduce__(self) -> Any:
        return _File, (self._path, self._count)

    def read(self, key: str) -> torch.Tensor:
        # A tensor keeps its mapping, and with it the pages around all that was read before. So a large one has its own.
        if (tensors := self._tensors) is None or tensors.get_tensor(key).nbytes > self._count * _BYTES_PER_KEY:
            tensors, self._bytes_left = safe_open(self._path, "pt"), self._count * _BYTES_PER_KEY
        tensor: torch.Tensor = tensors.get_tensor(key)
        self._bytes_left -= tensor.nbytes
        self._tensors = tensors if self._bytes_left > 0 else None
        return tensor


def safetensors_entries(path: Path) -> Iterator[Entry]:
    with safe_open(path, "pt") as tensors:
        keys = tensors.keys()
        file = _File(path, len(keys))
        for key in keys:
            dtype, shape = (header := tensors.get_slice(key)).get_dtype(), tuple(header.get_shape())
            yield Entry(functools.partial(file.read, key), key, _DTYPES.get(dtype, dtype), shape)
