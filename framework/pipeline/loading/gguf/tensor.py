"""A GGUF file's tensors, before they are read."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch

_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@dataclass(frozen=True, eq=False)
class GgufTensor:
    """Each row is stored as whole blocks, so rows can be picked without decoding them."""

    path: Path
    offset: int
    size: int  # in bytes
    type: str  # as GGUF calls it, such as Q4_K
    stored_shape: tuple[int, ...]  # the slowest dimension first, as in torch
    rows: "torch.Tensor | None" = None  # the stored row that each of the model's is; of a vector, its values
    columns: "torch.Tensor | None" = None  # likewise
    transposed: bool = False  # transformers saves it as [inputs, outputs]
    restore: "Callable[[torch.Tensor], torch.Tensor] | None" = None  # undoes what the converter did to a small tensor

    @property
    def shape(self) -> tuple[int, ...]:
        """As transformers saves it."""
        shape = self.stored_shape if self.rows is None else (len(self.rows), *self.stored_shape[1:])
        return shape[::-1] if self.transposed else shape

    @property
    def is_quantised(self) -> bool:
        return self.type not in _FLOATS

    @property
    def dtype(self) -> "torch.dtype":
        """That of `values`."""
        import torch

        dtype: torch.dtype = getattr(torch, "float32" if self.restore else _FLOATS.get(self.type, "float32"))
        return dtype

    def unstacked(self) -> list["GgufTensor"]:
        """Each expert's part."""
        return [replace(each, stored_shape=self.stored_shape[1:]) for each in self.split(*[1] * self.stored_shape[0])]

    def split(self, *counts: int) -> list["GgufTensor"]:
        """Into so many rows each."""
        if sum(counts) != self.stored_shape[0]:
            raise ValueError(f"a tensor has {self.stored_shape[0]} rows where its metadata makes {sum(counts)}")
        row, rest = self.size // self.stored_shape[0], self.stored_shape[1:]
        return [
            replace(self, offset=self.offset + row * sum(counts[:at]), size=row * count, stored_shape=(count, *rest))
            for at, count in enumerate(counts)
        ]

    def blocks(self) -> "torch.Tensor":
        """The bytes of each of the model's rows."""
        stored = self._bytes()
        return stored if self.rows is None else stored[self.rows]

    def values(self) -> "torch.Tensor":
        """Exact, and as transformers saves them."""
        import gguf
        import torch

        if self.is_quantised:
            values = torch.from_numpy(gguf.dequantize(self._bytes().numpy(), gguf.GGMLQuantizationType[self.type]))
        else:
            values = self._bytes().view(getattr(torch, _FLOATS[self.type]))
        values = values.view(self.stored_shape)
        values = values if self.rows is None else values[self.rows]
        values = values if self.columns is None else values[:, self.columns]
        values = self.restore(values.float()) if self.restore else values
        return values.T if self.transposed else values

    def _bytes(self) -> "torch.Tensor":
        import torch

        data = torch.empty(self.size, dtype=torch.uint8)
        with self.path.open("rb") as file:
            file.seek(self.offset)
            if file.readinto(data.numpy().data) != self.size:
                raise OSError(f"{self.path.name} has been cut short since it was opened")
        return data.view(math.prod(self.stored_shape[:-1]), -1)


class GgufWeights(NamedTuple):
    tensors: Mapping[str, GgufTensor]  # by transformers' names, with each expert's apart
    quantization: str | None  # such as Q4_K_M
