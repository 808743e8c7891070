"""Changes to the replicas' weights and adapters, kept so that a restarted replica can take them too."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ray

from framework import InvalidRequestError
from framework.backend import adapter_weights, named_tensors
from framework_ray.actor import Folder
from framework_ray.replica import require_ray

_WHOLE_MODEL = frozenset(["weights"])


@dataclass(frozen=True)
class Change:
    method: str
    arguments: tuple[Any, ...] = ()
    sets: frozenset[str] = frozenset()  # what it decides, until later changes have decided all of that again
    options: Mapping[str, Any] = field(default_factory=dict)  # keyword arguments that are not at their default
    drains: bool = True  # whether the requests that came before it finish first


class History:
    def __init__(self) -> None:
        self.changes: list[Change] = []
        self.updates = 0

    def add(self, change: Change) -> None:
        self.updates += change.method == "update_weights"
        if change.method == "sleep" and any(each.method == "sleep" and each.options for each in self.changes):
            return  # it stays in the deeper one
        kept, decided = [change], set(change.sets)
        for earlier in reversed(self.changes):
            is_overwritten = earlier.method == "update_weights" and decided >= _WHOLE_MODEL
            if not (is_overwritten or earlier.sets <= decided):
                kept.append(earlier)
                decided |= earlier.sets
        if change.method == "update_weights":  # the weights that a deep sleep gave up are back
            kept = [replace(each, options={}) if each.method == "sleep" else each for each in kept]
        self.changes = kept[::-1]

    def latest(self, *methods: str) -> str | None:
        return next((change.method for change in reversed(self.changes) if change.method in methods), None)


def weights_change(weights: Any) -> Change:
    """They are copied now, since a trainer goes on to change its tensors, and to overwrite its folder."""
    if isinstance(weights, str | os.PathLike):
        return Change("update_weights", (_sent_along(weights, "config.json", "model*.safetensors*"),), _WHOLE_MODEL)
    tensors = dict(named_tensors(weights, copy_to_cpu=True))
    require_ray()
    return Change("update_weights", (ray.put(tensors),), frozenset(f"weight {name}" for name in tensors))


def adapter_change(name: str, source: Any, config: Any = None) -> Change:
    if not isinstance(source, str | os.PathLike):
        from safetensors.torch import save

        settings, tensors = adapter_weights(source, config)
        files = {"adapter_config.json": json.dumps(settings).encode(), "adapter_model.safetensors": save(tensors)}
        require_ray()
        sent = ray.put(Folder(files))
    elif config is None:
        sent = _sent_along(source, "adapter_*")
    else:
        raise InvalidRequestError("config goes with a state dict; a saved adapter has its adapter_config.json")
    return Change("load_adapter", (name, sent), frozenset([f"adapter {name}"]))


def _sent_along(source: str | os.PathLike[str], *patterns: str) -> Any:
    """A folder's files. Anything else is a hub id, which each replica fetches."""
    if not (folder := Path(source).expanduser()).is_dir():
        return source
    try:
        files = Folder({path.name: path.read_bytes() for pattern in patterns for path in folder.glob(pattern)})
    except OSError as error:
        raise InvalidRequestError(f"cannot read {error.filename}: {error.strerror}") from None
    if not any(name.endswith(".safetensors") for name in files):
        raise InvalidRequestError(f"{source} holds no weights in the safetensors format")
    require_ray()
    return ray.put(files)
