"""What users give as a model or as new weights: a hub id, a folder, a model in memory, or its tensors."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from framework import InvalidRequestError, UnsupportedError
from framework.backend import (
    Checkpoint,
    Pooler,
    base_model,
    explain_failures,
    lazy_weights,
    open_checkpoint,
    read_pooler,
)
from framework_native.models.adapted import apply_adapter
from framework_native.models.architecture import Architecture
from framework_native.models.blocks.pooling_heads import PoolingHead
from framework_native.models.families import describe, describe_config
from framework_native.models.formats.gguf import gguf_weights
from framework_native.models.in_memory import weights_in_memory
from framework_native.models.pooling import with_pooling_head
from framework_native.models.weights import WeightFiles, Weights
from framework_native.options import NativeOptions


@dataclass(frozen=True)
class Source:
    name: str
    architecture: Architecture
    weights: Weights
    checkpoint: Checkpoint | None = None
    module: Any = None  # the model in memory, without its wrappers
    pooler: Pooler | None = None


def model_name(model: Any) -> str:
    if isinstance(model, str | os.PathLike):
        return str(os.fspath(model))
    model = base_model(model)
    return getattr(model, "name_or_path", "") or type(model).__name__


def open_model(model: Any, options: NativeOptions, merge_adapter: bool = False) -> Source:
    if isinstance(model, str | os.PathLike):
        checkpoint = open_checkpoint(model, options)
        architecture = describe(checkpoint, options)
        if (pooler := read_pooler(checkpoint, options.pooling)) is None:
            checkpoint.require_language_model()
        architecture = with_pooling_head(architecture, pooler)
        if checkpoint.gguf:
            weights = gguf_weights(checkpoint.name, checkpoint.gguf, architecture)
        else:
            weights = WeightFiles(checkpoint, architecture)
        if checkpoint.adapter:
            architecture = apply_adapter(checkpoint.adapter, weights, architecture, merge_adapter)
        return Source(checkpoint.identity["model"], architecture, weights, checkpoint, pooler=pooler)

    module, name = base_model(model), model_name(model)
    if not (isinstance(module, torch.nn.Module) and hasattr(module, "config")):
        raise InvalidRequestError(f"model must be a hub id, a folder or a transformers model, not {model!r:.60}")
    if options.revision is not None:
        raise InvalidRequestError("revision applies to hub models, and this one is in memory")
    # FSDP gives a model a subclass of its own.
    origins = (kind.__module__ for kind in type(module).__mro__)
    if not next(each for each in origins if not each.startswith("torch.distributed.")).startswith("transformers."):
        raise UnsupportedError(f"it cannot run a model's own code, and {type(module).__name__} is not transformers'")
    pooler = read_pooler(module, options.pooling)
    architecture = with_pooling_head(describe_config(module.config, options), pooler)
    return Source(name, architecture, _in_memory(name, model, architecture), module=module, pooler=pooler)


def new_weights(given: Any, architecture: Architecture, options: NativeOptions, merge_adapter: bool = True) -> Weights:
    """For `Runner.update_weights`. Tensors in memory are not copied, and must not change until that returns."""
    if not isinstance(given, str | os.PathLike | torch.nn.Module):
        return _in_memory("the new weights", given, architecture)
    if isinstance(architecture.head, PoolingHead):  # a model in memory does not say that it embeds
        options = options.model_copy(update={"pooling": "mean"})
    with explain_failures(model_name(given)):
        source = open_model(given, options.model_copy(update={"revision": None}), merge_adapter)
    if source.weights.quantised:
        raise UnsupportedError(f"update_weights takes float weights, and {source.name} is quantised; load it anew")
    if what := architecture.difference(source.architecture):
        raise InvalidRequestError(f"{source.name} is another model than the engine's: they differ in {what}")
    return source.weights


def _in_memory(name: str, given: Any, architecture: Architecture) -> Weights:
    weights = lazy_weights(given)
    for key in (each.name for each in weights):
        if key.startswith("base_model.") or ".base_layer." in key or ".lora_" in key:
            raise UnsupportedError(f"{key} is from a PEFT model, whose state dict lacks LoRA's scale; give the model")
    if not weights:
        raise InvalidRequestError("there are no weights in what was given; was it an iterator that had been used up?")
    return weights_in_memory(name, weights, architecture)
