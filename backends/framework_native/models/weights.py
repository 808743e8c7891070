"""A checkpoint's tensors, read straight from safetensors."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open

from framework import LoadError, UnsupportedError
from framework.backend import Checkpoint

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class _Entry:
    file: Path
    key: str
    dtype: str
    shape: tuple[int, ...]


class WeightFiles:
    def __init__(self, checkpoint: Checkpoint, prefix: str) -> None:
        self._model = checkpoint.name
        self._unread: dict[str, _Entry] = {}
        files = checkpoint.safetensors_files()
        if not files:
            if checkpoint.find("pytorch_model.bin.index.json") or checkpoint.find("pytorch_model.bin"):
                raise UnsupportedError("it reads safetensors, and this model's weights are in PyTorch's own format")
            raise LoadError(f"cannot load {self._model}: model.safetensors is missing")
        for file in files:
            with safe_open(file, "pt") as tensors:
                for key in tensors.keys():  # noqa: SIM118 (it is not a dict)
                    header = tensors.get_slice(key)
                    self._unread[key.removeprefix(prefix)] = _Entry(
                        file, key, header.get_dtype(), tuple(header.get_shape())
                    )
        self._matrices = [entry for entry in self._unread.values() if len(entry.shape) == 2 and entry.dtype in _DTYPES]
        self.matrix_dtypes = {_DTYPES[entry.dtype] for entry in self._matrices}

    def size(self, stored_dtype: Callable[[torch.dtype], torch.dtype]) -> int:
        return sum(math.prod(entry.shape) * stored_dtype(_DTYPES[entry.dtype]).itemsize for entry in self._matrices)

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *shape: int) -> torch.Tensor:
        entry = self._unread.pop(name, None)
        if entry is None:
            raise LoadError(f"cannot load {self._model}: its weights lack {name}")
        if entry.dtype not in _DTYPES:
            raise UnsupportedError(f"it reads float32, float16 and bfloat16 weights, and {name} is {entry.dtype}")
        if entry.shape != shape:
            raise LoadError(f"cannot load {self._model}: {name} is {entry.shape}, but config.json makes it {shape}")
        # Mapped anew for each tensor: pages of one long-lived mapping would count as memory until the load ended.
        with safe_open(entry.file, "pt") as tensors:
            tensor: torch.Tensor = tensors.get_tensor(entry.key)
        return tensor

    def refuse_unread(self, buffers: tuple[str, ...]) -> None:
        for name in self._unread:
            if not name.endswith(buffers):
                raise UnsupportedError(f"it has no use for the checkpoint's tensor {name}")
