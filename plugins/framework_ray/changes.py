"""Changes to the replicas' weights and adapters, kept so that a restarted replica can take them too."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from framework import InvalidRequestError
from framework.backend import one_line
from framework_ray.actor import Folder
from framework_ray.replica import require_ray


@dataclass(frozen=True)
class Change:
    method: str
    arguments: tuple[Any, ...] = ()
    sets: frozenset[str] = frozenset()  # what it decides, until later changes have decided all of that again


class History:
    def __init__(self) -> None:
        self.changes: list[Change] = []
        self.updates = 0

    def add(self, change: Change) -> None:
        self.updates += change.method == "update_weights"
        kept, decided = [change], set(change.sets)
        for earlier in reversed(self.changes):
            if not earlier.sets <= decided:
                kept.append(earlier)
                decided |= earlier.sets
        self.changes = kept[::-1]


def weights_change(weights: Any) -> Change:
    """The tensors are copied now, since a trainer goes on to change them, and to overwrite its folder."""
    try:
        tensors = {name: tensor.detach().to("cpu", copy=True) for name, tensor in _named_tensors(weights)}
    except (TypeError, ValueError, AttributeError, OSError) as error:
        expected = "a state dict, named tensors, a model or a folder of safetensors"
        raise InvalidRequestError(f"the weights must be {expected} ({one_line(error)})") from None
    require_ray()
    return Change("update_weights", (ray.put(tensors),), frozenset(f"weight {name}" for name in tensors))


def _named_tensors(weights: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(weights, str | os.PathLike):
        from safetensors.torch import load_file

        if not (files := sorted(Path(weights).expanduser().glob("model*.safetensors"))):
            raise ValueError(f"{weights} holds no model.safetensors")
        return (pair for file in files for pair in load_file(file).items())
    weights = weights.state_dict() if hasattr(weights, "state_dict") else weights
    return weights.items() if isinstance(weights, Mapping) else iter(weights)


def adapter_change(name: str, source: Any | None) -> Change:
    """With no source, it unloads."""
    sets = frozenset([f"adapter {name}"])
    if source is None:
        return Change("unload_adapter", (name,), sets)
    if isinstance(source, str | os.PathLike) and (folder := Path(source).expanduser()).is_dir():
        try:
            files = Folder({path.name: path.read_bytes() for path in folder.glob("adapter_*") if path.is_file()})
        except OSError as error:
            raise InvalidRequestError(f"cannot read {error.filename}: {error.strerror}") from None
        if "adapter_config.json" not in files:
            raise InvalidRequestError(f"{source} is not a PEFT adapter: adapter_config.json is missing")
        require_ray()
        source = ray.put(files)
    return Change("load_adapter", (name, source), sets)
