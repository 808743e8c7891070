"""A model's tensors under the decoder's names, from files or from memory. None is copied before it is taken."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch

from framework import InvalidRequestError, LoadError, UnsupportedError
from framework.backend import Checkpoint
from framework_native.models.architecture import Architecture
from framework_native.models.entry import Entry, LowRank
from framework_native.models.formats.choice import read_format, with_quantised
from framework_native.models.names import TOWER, Stacked
from framework_native.models.pickled import pickled_entries
from framework_native.models.safetensors_file import safetensors_entries


class Weights:
    not_rounded: tuple[str, ...] = ()  # what the checkpoint asks to have rounded besides its weights

    def __init__(
        self, model: str, entries: Iterable[Entry], architecture: Architecture, quantization: str | None = None
    ) -> None:
        self._model = model
        self.quantization = quantization  # the checkpoint's format, for `info`
        self._vision: list[Entry] = []
        self.unread: dict[str, Entry] = {}
        names, stacked = architecture.names, architecture.stacked_tensors()
        linears = {f"{name}.weight": each for name, each in architecture.adaptable_modules().items()}
        for entry in entries:
            if (name := names.own_name(entry.key)) is None:
                self._vision.append(entry)
            elif not names.skips(name):
                if entry.stored_bits and (linear := linears.get(name)):
                    if linear.transposed and not entry.transposed:
                        entry = replace(entry, shape=entry.shape[::-1], transposed=True)
                    self._check_shape(name, entry, linear.saved_shape)
                for own, part in _unstacked(entry, stacked[name]) if name in stacked else [(name, entry)]:
                    if (other := self.unread.setdefault(own, part)) is not part:
                        raise InvalidRequestError(f"the weights hold {own} twice: in {other.key} and in {entry.key}")
        self.low_ranks: Mapping[str, LowRank] = {}  # of an adapter that is part of the model; every request has them
        self._count(architecture)

    def by_name(self, architecture: Architecture) -> dict[str, Entry]:
        return self.unread | {architecture.names.any_name(entry.key): entry for entry in self._vision}

    def replace_all(
        self, entries: Mapping[str, Entry], low_ranks: Mapping[str, LowRank], architecture: Architecture
    ) -> None:
        """`entries` are named as `by_name` names them."""
        self.unread = {name: entry for name, entry in entries.items() if not name.startswith(TOWER)}
        self._vision = [entry for name, entry in entries.items() if name.startswith(TOWER)]
        self.low_ranks = low_ranks
        self._count(architecture)

    def _count(self, architecture: Architecture) -> None:
        tied = [self.unread[name] for name in architecture.tied_tensors() if name in self.unread]
        repeated = tied[1] if len(tied) == 2 and tied[0].shares_memory(tied[1]) else None
        self._matrices = [
            (math.prod(entry.shape), entry.dtype, entry.stored_bits if entry.quantised else None)
            for entry in self.unread.values()
            if len(entry.shape) == 2 and isinstance(entry.dtype, torch.dtype) and entry is not repeated
        ]
        self.matrix_dtypes = {dtype for _, dtype, _ in self._matrices}  # that hold them exactly
        self.unquantised_dtypes = {dtype for _, dtype, bits in self._matrices if bits is None}
        self.quantised = any(bits for _, _, bits in self._matrices)

    def size(self, bytes_per_weight: Callable[[torch.dtype], float], packed: bool = True) -> int:
        """In memory. If `packed`, quantised matrices take what they do in the checkpoint, but codes at least 4 bits."""
        return sum(
            int(count * (max(bits, 4 + bits % 1) / 8 if bits and packed else bytes_per_weight(dtype)))
            for count, dtype, bits in self._matrices
        )

    def vision_tensors(self) -> dict[str, torch.Tensor]:
        """Those of a vision tower and its connector, by their keys as given. The decoder leaves them unread."""
        return {entry.key: entry.read() for entry in self._vision}

    def take(self, name: str, *shape: int) -> Entry:
        entry = self.unread.pop(name, None)
        if entry is None:
            raise LoadError(f"cannot load {self._model}: its weights lack {name}")
        entry.readable_dtype()
        self._check_shape(name, entry, shape)
        return entry

    def _check_shape(self, name: str, entry: Entry, shape: tuple[int, ...]) -> None:
        if entry.shape != shape:
            raise LoadError(f"cannot load {self._model}: {name} is {entry.shape}, but config.json makes it {shape}")

    def refuse_unread(self) -> None:
        for name, entry in self.unread.items():
            if self.quantization and name.endswith(".bias") and not entry.read().any():
                continue  # AutoGPTQ gives every module a bias
            raise UnsupportedError(f"it has no use for the checkpoint's tensor {name}")


class WeightFiles(Weights):
    def __init__(self, checkpoint: Checkpoint, architecture: Architecture) -> None:
        if (stored := checkpoint.stored_weights) is None:
            raise LoadError(f"cannot load {checkpoint.name}: model.safetensors is missing")
        files = dict.fromkeys(stored.files.values())
        entries = [entry for file in files for entry in _saved_entries(file) if stored.files[entry.key] == file]
        if stored_as := read_format(checkpoint.raw_config):
            names = architecture.names  # tools often leave the layers that do not run in another format
            used = [entry for entry in entries if not names.skips(names.own_name(entry.key) or "")]
            entries = with_quantised(used, stored_as)
        name = stored_as.name if stored_as and any(entry.stored_bits for entry in entries) else None
        super().__init__(checkpoint.name, entries, architecture, name)
        self.not_rounded = stored_as.not_rounded if stored_as else ()


def _unstacked(entry: Entry, stacked: Stacked) -> list[tuple[str, Entry]]:
    if entry.shape != stacked.shape:
        raise InvalidRequestError(f"{entry.key} is {entry.shape}, but the model's is {stacked.shape}")
    if entry.stored_bits and entry.transposed != (len(next(iter(stacked.parts.values()))) == 3):
        raise UnsupportedError(f"{entry.key} is quantised along its outputs, and it reads groups of inputs")
    shapes = torch.empty(stacked.shape, device="meta")
    return [(name, replace(entry, shape=tuple(shapes[part].shape), part=part)) for name, part in stacked.parts.items()]


def _saved_entries(file: Path) -> Iterator[Entry]:
    return (safetensors_entries if file.suffix == ".safetensors" else pickled_entries)(file)
