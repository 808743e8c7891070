"""What users give as a model or as new weights: a hub id, a folder, a model in memory, or its tensors."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from framework import InvalidRequestError, UnsupportedError
from framework.backend import Checkpoint, LocalOptions, explain_failures, named_tensors, unwrapped
from framework_native.models.adapter import read_adapter
from framework_native.models.architecture import Architecture
from framework_native.models.families import describe, describe_config
from framework_native.models.weights import WeightFiles, Weights, WeightsInMemory

_PEFT_ADVICE = "merge its adapter with merge_and_unload(), or save the adapter and pass that to load_adapter"


@dataclass(frozen=True)
class Source:
    name: str
    architecture: Architecture
    weights: Weights
    checkpoint: Checkpoint | None = None
    module: Any = None  # the model in memory, without its wrappers


def model_name(model: Any) -> str:
    if isinstance(model, str | os.PathLike):
        return str(os.fspath(model))
    model = unwrapped(model)
    return getattr(model, "name_or_path", "") or type(model).__name__


def open_model(model: Any, options: LocalOptions) -> Source:
    if isinstance(model, str | os.PathLike):
        checkpoint = Checkpoint(model, options)
        checkpoint.require_language_model()
        architecture = describe(checkpoint, options)
        adapter = read_adapter(checkpoint.adapter, architecture) if checkpoint.adapter else None
        return Source(checkpoint.name, architecture, WeightFiles(checkpoint, architecture, adapter), checkpoint)

    module, name = unwrapped(model), model_name(model)
    if not (isinstance(module, torch.nn.Module) and hasattr(module, "config")):
        raise InvalidRequestError(f"model must be a hub id, a folder or a transformers model, not {model!r:.60}")
    if options.revision is not None:
        raise InvalidRequestError("revision applies to hub models, and this one is in memory")
    tensors = _named_tensors(module.state_dict())
    if not type(module).__module__.startswith("transformers."):
        raise UnsupportedError(f"it cannot run a model's own code, and {type(module).__name__} is not transformers'")
    architecture = describe_config(module.config, options)
    return Source(name, architecture, WeightsInMemory(name, tensors, architecture), module=module)


def new_weights(given: Any, architecture: Architecture, options: LocalOptions) -> Weights:
    """For `Runner.update_weights`. Tensors in memory are not copied, and must not change until that returns."""
    if not isinstance(given, str | os.PathLike | torch.nn.Module):
        return WeightsInMemory("the new weights", _named_tensors(given), architecture)
    with explain_failures(model_name(given)):
        source = open_model(given, options.model_copy(update={"revision": None}))
    if what := architecture.difference(source.architecture):
        raise InvalidRequestError(f"{source.name} is another model than the engine's: they differ in {what}")
    return source.weights


def _named_tensors(given: Any) -> list[tuple[str, torch.Tensor]]:
    pairs = named_tensors(given)
    for key, _ in pairs:
        if key.startswith("base_model.") or ".base_layer." in key or ".lora_" in key:
            raise UnsupportedError(f"it copies a plain model's weights, and {key} is a PEFT model's; {_PEFT_ADVICE}")
    if not pairs:
        raise InvalidRequestError("there are no weights in what was given; was it an iterator that had been used up?")
    return pairs
