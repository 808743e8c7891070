"""Which file holds each of a checkpoint's tensors. Saving into a used folder can leave an older model beside it."""

import functools
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from framework.contract.errors import LoadError
from framework.pipeline.loading.failures import explain_failures
from framework.pipeline.loading.files import ModelFiles

if TYPE_CHECKING:
    import torch

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PICKLED = ("pytorch_model.bin", "pytorch_model.bin.index.json")
# DDP's, PEFT's and torch.compile's, which a saved state dict keeps.
_WRAPPERS = re.compile(r"^((module|_orig_mod|base_model\.model)\.)+|\b(_orig_mod|_checkpoint_wrapped_module)\.")


@dataclass(frozen=True)
class StoredWeights:
    name: str  # of the single file, or of the index
    files: Mapping[str, Path]  # by the tensor's name
    stray: str | None = None  # a tensor that is also in another shard than the index names

    @property
    def is_wrapped(self) -> bool:
        return any(map(_WRAPPERS.search, self.files))

    def tensors(self) -> Iterator[tuple[str, "torch.Tensor"]]:
        """Under the model's own names."""
        for file in dict.fromkeys(self.files.values()):
            held = mapped_tensors(file).items()
            yield from ((_WRAPPERS.sub("", key), tensor) for key, tensor in held if self.files[key] == file)


def find_safetensors(model: ModelFiles, named: str | None) -> StoredWeights | None:
    """None where the weights are in no such file. `named` is a file that the config asks for."""
    if named:
        return _read(model, named)
    index = model.find_rare(_INDEX)
    single = (model.find_rare if index else model.find)(_SINGLE)
    index = index or (None if single else model.find(_INDEX))
    # Saving one file over shards deletes them, and leaves their index.
    if index and not (single and not any(map(model.find, _shards(model, _INDEX)))):
        chosen = _read(model, _INDEX)
        if single and set(chosen.files.values()) != {single}:
            _require_same(model, chosen, _read(model, _SINGLE))
    elif single:
        chosen = _read(model, _SINGLE)
        for shard in sorted(model.folder.glob("model-*-of-*.safetensors")) if model.folder else ():
            _require_same(model, chosen, _read(model, shard.name))  # a save that ended before it wrote its index
    else:
        return None
    # On the hub, safetensors beside PyTorch's files are their conversion, and comparing would download both.
    for name in _PICKLED if model.folder else ():
        _require_same_as_pickled(model, chosen, name)
    return chosen


def require_one_adapter(model: ModelFiles) -> None:
    if model.folder and model.find("adapter_model.safetensors") and model.find("adapter_model.bin"):
        _require_same_as_pickled(model, _read(model, "adapter_model.safetensors"), "adapter_model.bin")


def _require_same_as_pickled(model: ModelFiles, chosen: StoredWeights, name: str) -> None:
    try:
        other = _read(model, name)
    except LoadError:  # absent, or unreadable, as Git LFS's pointers are
        return
    _require_same(model, chosen, other)


def find_pickled(model: ModelFiles) -> StoredWeights | None:
    return next((_read(model, name) for name in _PICKLED if model.find(name)), None)


def _shards(model: ModelFiles, index: str) -> list[str]:
    return sorted(set(model.read_json(model.require(index))["weight_map"].values()))


def _read(model: ModelFiles, name: str) -> StoredWeights:
    if not name.endswith(".json"):
        file = model.require(name)
        return StoredWeights(name, dict.fromkeys(_keys(model, file), file))
    listed = model.read_json(model.require(name))["weight_map"]
    holders: dict[str, list[str]] = {}
    for shard in _shards(model, name):
        for key in _keys(model, model.require(shard)):
            holders.setdefault(key, []).append(shard)
    repeated = [key for key, shards in holders.items() if len(shards) > 1]
    for key in repeated:
        if listed.get(key) not in holders[key]:
            where = " and ".join(holders[key][:2])
            raise LoadError(f"cannot load {model.name}: {key} is in both {where}, and {name} names neither")
    find = functools.cache(model.require)
    files = {key: find(shards[0] if len(shards) == 1 else listed[key]) for key, shards in holders.items()}
    return StoredWeights(name, files, min(repeated, default=None))


def _keys(model: ModelFiles, file: Path) -> list[str]:
    import safetensors

    open_file: Any = safetensors.safe_open
    with explain_failures(f"{file.name} of {model.name}"):
        return list(open_file(file, "numpy").keys() if file.suffix == ".safetensors" else mapped_tensors(file))


def mapped_tensors(file: Path) -> "dict[str, torch.Tensor]":
    """Views of the file. PyTorch's own format is loaded as weights only, so nothing in it is run."""
    import torch
    from safetensors.torch import load_file

    if file.suffix == ".safetensors":
        return load_file(file)
    try:
        tensors = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError:  # whose advice is to run the file's code
        raise ValueError("it is damaged, or holds objects other than tensors, which are never loaded") from None
    if not (isinstance(tensors, dict) and all(isinstance(each, torch.Tensor) for each in tensors.values())):
        raise ValueError("it is not a state dict of names and tensors")
    return dict(tensors)


def _require_same(model: ModelFiles, one: StoredWeights, other: StoredWeights) -> None:
    """Times of change do not survive a copy or a download, so they cannot say which was saved last."""
    mapped = functools.lru_cache(maxsize=2)(mapped_tensors)
    names = {_WRAPPERS.sub("", key): key for key in other.files}
    for key, tensor in one.tensors():
        name = names.get(key)
        if name and not _same_values(tensor, mapped(other.files[name])[name]):
            raise LoadError(
                f"cannot load {model.name}: {one.name} and {other.name} are two models, which differ in {key}; "
                "delete the older one"
            )


def _same_values(one: "torch.Tensor", other: "torch.Tensor") -> bool:
    """Either may be the other, rounded to fewer bits."""
    return one.equal(other.to(one.dtype)) or other.equal(one.to(other.dtype))
