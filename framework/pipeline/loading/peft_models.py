"""Reads a PEFT model in memory, as merged weights or as its adapter. Unlike PEFT's own merge, it changes nothing."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from framework.contract.errors import InvalidRequestError, UnsupportedError
from framework.pipeline.loading.lazy_weight import LazyWeight

if TYPE_CHECKING:
    import torch

_ADVICE = "merge it with merge_and_unload(), or run the PEFT model itself on the transformers backend"


class _Lora(NamedTuple):
    down: LazyWeight
    up: LazyWeight
    scale: float
    magnitude: LazyWeight | None  # DoRA's


def is_peft_layer(module: Any) -> bool:
    return hasattr(type(module), "adapter_layer_names")


def merged_weights(model: Any, modules: Mapping[str, Any], weights: Sequence[LazyWeight]) -> list[LazyWeight]:
    """The weights of a plain model that computes what this one does, with its active adapters."""
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise UnsupportedError("a learned prompt is not a change to the weights; use the transformers backend")
    layers = {path: module for path, module in modules.items() if is_peft_layer(module)}
    owned: dict[str, dict[str, LazyWeight]] = {}
    merged = []
    for weight in weights:
        parts = weight.name.split(".")
        paths = (".".join(parts[:end]) for end in range(1, len(parts)))
        if (path := next((each for each in paths if each in layers), None)) is None:
            merged.append(weight)
        else:
            owned.setdefault(path, {})[weight.name.removeprefix(f"{path}.")] = weight
    for path, own in owned.items():
        merged += [each._replace(name=f"{path}.{name}") for name, each in _layer(path, layers[path], own).items()]
    return merged


def adapter_settings(config: Any) -> dict[str, Any]:
    """A PEFT config, or its dict, as adapter_config.json has it."""
    settings = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(settings, Mapping):
        raise InvalidRequestError(f"an adapter's config is a LoraConfig or its dict, not {config!r:.60}")
    plain = json.dumps(dict(settings), default=lambda each: sorted(each) if isinstance(each, set) else str(each))
    return dict(json.loads(plain))


def _layer(path: str, layer: Any, own: Mapping[str, LazyWeight]) -> dict[str, LazyWeight]:
    import torch
    from peft.tuners import lora
    from peft.utils import ModulesToSaveWrapper

    def under(prefix: str) -> dict[str, LazyWeight]:
        return {name.removeprefix(prefix): each for name, each in own.items() if name.startswith(prefix)}

    active = [] if layer.disable_adapters else layer.active_adapters
    if isinstance(layer, ModulesToSaveWrapper):
        trained = [name for name in active if name in layer.modules_to_save]
        return under(f"modules_to_save.{trained[0]}." if trained else "original_module.")
    if not isinstance(layer, lora.Linear | lora.Embedding):
        raise UnsupportedError(f"it merges LoRA on linear layers and embeddings, and {path} is neither; {_ADVICE}")
    base, is_embedding = under("base_layer."), isinstance(layer, lora.Embedding)
    if layer.merged:
        if layer.disable_adapters:
            raise UnsupportedError(f"{path} has an adapter that is merged but disabled; call unmerge_adapter() first")
        return base

    loras = []
    for name in active:
        down, up = (
            own.get(f"lora_embedding_{half}.{name}" if is_embedding else f"lora_{half}.{name}.weight") for half in "AB"
        )
        if down is None or up is None:
            continue
        magnitude = own.get(f"lora_magnitude_vector.{name}.weight")
        is_dora = magnitude is not None and len(active) == 1 and not is_embedding
        if f"lora_B.{name}.bias" in own or (name in layer.lora_variant and not is_dora):
            raise UnsupportedError(f"it merges plain LoRA and DoRA, and {path} has another variant; {_ADVICE}")
        loras.append(_Lora(down, up, layer.scaling[name], magnitude))
    if loras:
        read = functools.partial(_merge, base["weight"], loras, is_embedding or layer.fan_in_fan_out)
        # In float32, since 16 bits would round much of the change away.
        base["weight"] = base["weight"]._replace(dtype=torch.float32, read=read, identity=object())
    return base


def _merge(base: LazyWeight, loras: Sequence[_Lora], transposed: bool) -> "torch.Tensor":
    import torch

    merged = base.read().to(torch.float32, copy=True)
    by_output = merged.T if transposed else merged
    for lora in loras:
        down, up = (half.read().to(merged) for half in (lora.down, lora.up))
        by_output.addmm_(up, down, alpha=lora.scale)
        if lora.magnitude is not None:
            by_output *= (lora.magnitude.read().to(merged) / by_output.norm(dim=1))[:, None]
    return merged
