"""Reads a PEFT LoRA adapter. As with a model, every setting and every tensor is used, or the adapter is refused."""

import hashlib
import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from framework import InvalidRequestError, LoadError, UnsupportedError
from framework.backend import adapter_weights, explain_failures, require_memory
from framework_native.models.architecture import Architecture
from framework_native.models.entry import LowRank
from framework_native.models.settings import Settings

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_MOST_RANK = 1024
# They matter only in training, or say what the tensors themselves show.
_HARMLESS = (
    *("auto_mapping", "base_model_name_or_path", "revision", "task_type", "inference_mode", "fan_in_fan_out"),
    *("layers_pattern", "megatron_core", "qalora_group_size", "eva_config", "runtime_config", "ensure_weight_tying"),
    *("lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),  # ms-swift's
)
# The other ways of starting an adapter also change the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class Adapter:
    digest: str  # of all that affects its results
    modules: Mapping[str, LowRank]  # in float32, by the decoder's names


def read_adapter(source: Any, architecture: Architecture, config: Any = None) -> Adapter:
    """From what `load_adapter` takes. The tensors are copies, so the source may change afterwards."""
    is_saved = isinstance(source, str | os.PathLike)
    if is_saved and config is not None:
        raise InvalidRequestError(f"config goes with a state dict; a saved adapter has its {_CONFIG}")
    name = f"the adapter {source if is_saved else 'in memory'}"
    with explain_failures(name):
        try:
            if is_saved:
                settings_file, weights = _files(source)
                recipe = _Recipe(json.loads(settings_file.read_bytes()))
                require_memory(4 * weights.stat().st_size, name, "choose one of lower rank")
                tensors = load_file(weights)
            else:
                settings, tensors = adapter_weights(source, config)
                recipe = _Recipe(settings)
            modules = _modules(tensors, recipe, architecture)
        except (UnsupportedError, InvalidRequestError) as error:
            raise type(error)(f"the native engine cannot use {name}: {error}") from None
    digest = hashlib.blake2b(digest_size=16)
    for module, pair in sorted(modules.items()):
        digest.update(f"{module} {len(pair.down)}".encode())
        for tensor in pair:
            digest.update(tensor.numpy().data)
    return Adapter(digest.hexdigest(), modules)


class _Recipe:
    """adapter_config.json."""

    def __init__(self, config: dict[str, Any]) -> None:
        settings = Settings(config)
        if (kind := settings.take("peft_type")) != "LORA":
            settings.refuse("peft_type", kind)
        settings.expect("bias", "none")
        if (start := settings.take("init_lora_weights", True)) not in _PLAIN_STARTS:
            settings.refuse("init_lora_weights", start)
        self._rank, self._alpha = settings.take("r"), settings.take("lora_alpha")
        self._ranks, self._alphas = settings.take("rank_pattern", {}), settings.take("alpha_pattern", {})
        self._stabilised = settings.take("use_rslora", False)
        targets = settings.take("target_modules", [])
        narrowed = [settings.take(name, []) != [] for name in ("layers_to_transform", "exclude_modules")]
        # The endings of modules that the adapter is sure to cover.
        self.endings = () if isinstance(targets, str) or any(narrowed) else tuple(f".{each}" for each in targets)
        for name in _HARMLESS:
            settings.take(name, None)
        settings.refuse_unread()

    def rank(self, module: str) -> int:
        return int(_by_pattern(self._ranks, module, self._rank))

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return float(_by_pattern(self._alphas, module, self._alpha)) / (math.sqrt(rank) if self._stabilised else rank)


def _by_pattern(values: Mapping[str, float], module: str, default: float) -> float:
    return next((value for end, value in values.items() if re.fullmatch(rf"(.*\.)?({end})", module)), default)


def _modules(tensors: Mapping[str, torch.Tensor], recipe: _Recipe, architecture: Architecture) -> dict[str, LowRank]:
    shapes = {name: linear.shape for name, linear in architecture.adaptable_modules().items()}
    halves: defaultdict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if (match := _KEY.fullmatch(key)) is None or not tensor.is_floating_point():
            raise UnsupportedError(f"it adapts the layers' dense projections alone, and has no use for {key}")
        halves[match[1]][match[2]] = tensor

    modules = {}
    for saved, pair in halves.items():
        if len(pair) < 2:
            raise InvalidRequestError(f"it has only lora_{next(iter(pair))} for {saved}")
        name, rank = architecture.names.own_name(saved), recipe.rank(saved)
        # Training on text leaves those of a vision or audio tower at zero.
        if (name is None or architecture.names.skips(name)) and not pair["B"].any():
            continue
        if name not in shapes or name is None:
            raise UnsupportedError(f"{saved} is not a dense projection in a layer of this model's text decoder")
        if not 1 <= rank <= _MOST_RANK:
            raise UnsupportedError(f"it takes ranks from 1 to {_MOST_RANK}, and {saved} has {rank}")
        outputs, inputs = shapes[name]
        for half, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            if (found := tuple(pair[half].shape)) != shape:
                raise InvalidRequestError(
                    f"{saved}.lora_{half} is {found}, but this model and rank {rank} make it {shape}; "
                    "is it for another model?"
                )
        modules[name] = LowRank(pair["A"].to(torch.float32, copy=True), pair["B"].float() * recipe.scale(saved))
        if not all(each.isfinite().all() for each in modules[name]):
            raise InvalidRequestError(f"its weights for {saved} hold NaN or infinity")

    for name in shapes:
        if name not in modules and f".{name}".endswith(recipe.endings):
            raise InvalidRequestError(f"it targets {name} and has no weights for it; is it for another model?")
    if not modules:
        raise InvalidRequestError("it holds no weights for this model")
    return modules


def _files(source: str | os.PathLike[str]) -> tuple[Path, Path]:
    folder = Path(source).expanduser()
    if not (os.fspath(source) and folder.is_dir()):
        if not (isinstance(source, str) and _HUB_ID.fullmatch(source)):
            raise InvalidRequestError("it is neither a folder nor a hub id such as owner/name")
        folder = _download(source)
    if not (folder / _WEIGHTS).is_file() and (folder / "adapter_model.bin").is_file():
        raise UnsupportedError("it reads safetensors, and these weights are in PyTorch's own format")
    for name in (_CONFIG, _WEIGHTS):
        if not (folder / name).is_file():
            raise LoadError(f"cannot load the adapter {source}: {name} is missing")
    return folder / _CONFIG, folder / _WEIGHTS


def _download(hub_id: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    try:
        folder = Path(hf_hub_download(hub_id, _CONFIG)).parent
        hf_hub_download(hub_id, _WEIGHTS, revision=folder.name)  # of the same commit
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        raise LoadError(
            f"cannot load the adapter {hub_id}: it is not a folder, and the hub cannot be reached, needs a login "
            f"(hf auth login), or has no {_CONFIG} and {_WEIGHTS} there"
        ) from error
    return folder
