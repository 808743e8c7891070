"""A model's tensors under the decoder's names, from safetensors or from memory. None is copied before it is taken."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from framework import InvalidRequestError, LoadError, UnsupportedError
from framework.backend import Checkpoint
from framework_native.models.adapter import Adapter, LowRank
from framework_native.models.architecture import Architecture

_SAVED_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# No arithmetic here is wider than float32.
_DTYPES = {dtype: dtype for dtype in _SAVED_DTYPES.values()} | {torch.float64: torch.float32}


@dataclass(frozen=True, eq=False)
class Entry:
    source: Path | torch.Tensor
    key: str
    dtype: torch.dtype | str  # a name, where it cannot be read
    shape: tuple[int, ...]
    part: tuple[int, slice] | tuple[()] = ()  # one expert's rows, where the source holds all the experts
    delta: LowRank | None = None  # of an adapter that is stored with the model

    def readable_dtype(self) -> torch.dtype:
        if isinstance(self.dtype, str):
            raise UnsupportedError(f"it reads float32, float16 and bfloat16 weights, and {self.key} is {self.dtype}")
        return self.dtype

    def read(self) -> torch.Tensor:
        if isinstance(self.source, torch.Tensor):
            return self.source[self.part].to(self.dtype if isinstance(self.dtype, torch.dtype) else None)
        # Mapped anew for each tensor: pages of one long-lived mapping would count as memory until the load ended.
        with safe_open(self.source, "pt") as tensors:
            tensor: torch.Tensor = tensors.get_tensor(self.key)
        return tensor[self.part] if self.delta is None else _merged(tensor, self.delta)

    def shares_memory(self, other: "Entry") -> bool:
        if isinstance(self.source, Path) or isinstance(other.source, Path):
            return False
        one, two = ((t.device, t.data_ptr(), t.dtype, t.shape, t.stride()) for t in (self.source, other.source))
        return one == two and self.part == other.part

    def has_values_of(self, other: "Entry") -> bool:
        if self.shares_memory(other):
            return True
        own = self.read()
        return torch.equal(own, other.read().to(own.device))


class Weights:
    def __init__(self, model: str, entries: Iterable[Entry], architecture: Architecture) -> None:
        self._model = model
        self._vision: list[Entry] = []
        self.unread: dict[str, Entry] = {}
        names = architecture.names
        for entry in entries:
            if (name := names.own_name(entry.key)) is None:
                self._vision.append(entry)
            elif not name.endswith(names.buffers):
                for own, part in _by_expert(name, entry, architecture):
                    if (other := self.unread.setdefault(own, part)) is not part:
                        raise InvalidRequestError(f"the weights hold {own} twice: in {other.key} and in {entry.key}")
        head, embedding = (self.unread.get(f"{module}.weight") for module in (names.head, names.embedding))
        is_shared = architecture.tied_head and head and embedding and head.shares_memory(embedding)
        self._matrices = [
            (math.prod(entry.shape), entry.dtype)
            for entry in self.unread.values()
            if len(entry.shape) == 2 and isinstance(entry.dtype, torch.dtype) and not (is_shared and entry is head)
        ]
        self.matrix_dtypes = {dtype for _, dtype in self._matrices}

    def size(self, bytes_per_weight: Callable[[torch.dtype], float]) -> int:
        return sum(int(count * bytes_per_weight(dtype)) for count, dtype in self._matrices)

    def vision_tensors(self) -> dict[str, torch.Tensor]:
        """Those of a vision tower and its connector, by their keys as given. The decoder leaves them unread."""
        return {entry.key: entry.read() for entry in self._vision}

    def take(self, name: str, *shape: int) -> torch.Tensor:
        entry = self.unread.pop(name, None)
        if entry is None:
            raise LoadError(f"cannot load {self._model}: its weights lack {name}")
        entry.readable_dtype()
        if entry.shape != shape:
            raise LoadError(f"cannot load {self._model}: {name} is {entry.shape}, but config.json makes it {shape}")
        return entry.read()

    def refuse_unread(self) -> None:
        for name in self.unread:
            raise UnsupportedError(f"it has no use for the checkpoint's tensor {name}")

    def in_files(self, folder: Path) -> "Weights":
        """The decoder's tensors, for other processes to map. Those in memory are saved to `folder`, one at a time."""
        saved = copy.copy(self)
        saved.unread, saved._vision = dict(self.unread), []
        for number, (name, entry) in enumerate(self.unread.items()):
            if isinstance(entry.source, torch.Tensor):
                file = folder / f"{number}.safetensors"
                save_file({entry.key: entry.read().cpu().contiguous()}, file)
                saved.unread[name] = replace(entry, source=file, part=())
        return saved


class WeightFiles(Weights):
    def __init__(self, checkpoint: Checkpoint, architecture: Architecture, adapter: Adapter | None) -> None:
        if (stored := checkpoint.safetensors) is None:
            if checkpoint.find("pytorch_model.bin.index.json") or checkpoint.find("pytorch_model.bin"):
                raise UnsupportedError("it reads safetensors, and this model's weights are in PyTorch's own format")
            raise LoadError(f"cannot load {checkpoint.name}: model.safetensors is missing")
        files = dict.fromkeys(stored.files.values())
        entries = [entry for file in files for entry in _saved_entries(file) if stored.files[entry.key] == file]
        if adapter:
            entries = [_adapted(entry, adapter, architecture) for entry in entries]
        super().__init__(checkpoint.name, entries, architecture)


class WeightsInMemory(Weights):
    def __init__(self, model: str, tensors: Iterable[tuple[str, torch.Tensor]], architecture: Architecture) -> None:
        given = list(tensors)
        super().__init__(model, [_entry_in_memory(key, tensor) for key, tensor in given], architecture)
        # The engine reads on a stream of its own, where a trainer's last step may not have finished.
        for device in {tensor.device for _, tensor in given if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()


def _by_expert(name: str, entry: Entry, architecture: Architecture) -> list[tuple[str, Entry]]:
    """transformers saves each expert's matrices apart, but in memory holds all of a layer's in two tensors."""
    module, _, kind = name.rpartition(".")
    if (experts := architecture.experts) is None or not module.endswith(architecture.names.experts):
        return [(name, entry)]
    size, hidden = experts.size, architecture.hidden_size
    if kind == "gate_up_proj":
        whole, shape = (2 * size, hidden), (size, hidden)
        parts = {"gate_proj": slice(size), "up_proj": slice(size, None)}
    elif kind == "down_proj":
        whole = shape = hidden, size
        parts = {"down_proj": slice(None)}
    else:
        return [(name, entry)]
    if entry.shape != (experts.count, *whole):
        raise InvalidRequestError(f"{entry.key} is {entry.shape}, but the model's is {(experts.count, *whole)}")
    return [
        (f"{module}.{expert}.{own}.weight", replace(entry, shape=shape, part=(expert, rows)))
        for expert in range(experts.count)
        for own, rows in parts.items()
    ]


def _adapted(entry: Entry, adapter: Adapter, architecture: Architecture) -> Entry:
    """In float32, since 16 bits would round much of the change away."""
    module, _, kind = (architecture.names.own_name(entry.key) or "").rpartition(".")
    if kind != "weight" or (delta := adapter.modules.get(module)) is None:
        return entry
    entry.readable_dtype()
    if architecture.names.transposed:
        delta = LowRank(delta.up.T, delta.down.T)
    return replace(entry, dtype=torch.float32, delta=delta)


def _merged(weight: torch.Tensor, delta: LowRank) -> torch.Tensor:
    """float64 holds each term exactly and they are added in order, so every machine gets the same bits."""
    merged, down = torch.empty(weight.shape), delta.down.double()
    for rows, saved, up in zip(*(each.split(32) for each in (merged, weight, delta.up.double())), strict=True):
        total = saved.to(torch.float64, copy=True)
        for column, row in zip(up.T, down, strict=True):
            total.addr_(column, row)
        rows.copy_(total)
    return merged


def _saved_entries(file: Path) -> Iterator[Entry]:
    with safe_open(file, "pt") as tensors:
        for key in tensors.keys():  # noqa: SIM118 (it is not a dict)
            header = tensors.get_slice(key)
            yield Entry(file, key, _SAVED_DTYPES.get(header.get_dtype(), header.get_dtype()), tuple(header.get_shape()))


def _entry_in_memory(key: str, tensor: torch.Tensor) -> Entry:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        raise UnsupportedError(f"it copies plain tensors, and {key} is sharded, quantised or sparse; give it whole")
    if tensor.is_meta:
        raise UnsupportedError(f"it copies weights, and {key} has none: it is on the meta device")
    return Entry(tensor.detach(), key, _DTYPES.get(tensor.dtype, str(tensor.dtype)), tuple(tensor.shape))
