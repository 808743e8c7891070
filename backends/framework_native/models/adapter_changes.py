"""Reads what a PEFT LoRA adapter changes. Every setting and every tensor is used, or the adapter is refused."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor

from framework import InvalidRequestError, UnsupportedError
from framework_native.models.architecture import Architecture
from framework_native.models.entry import LowRank
from framework_native.models.names import Stacked
from framework_native.models.settings import Settings

_LORA = re.compile(
    r"(.+)\.(lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector)(?:(?<=vector)\.weight)?"
)
_TOKENS = ".token_adapter.trainable_tokens_delta"
_WRAPPED = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
# They matter only in training, or say what the tensors themselves show.
_HARMLESS = (
    *("auto_mapping", "base_model_name_or_path", "revision", "task_type", "inference_mode", "fan_in_fan_out"),
    *("layers_pattern", "megatron_core", "qalora_group_size", "eva_config", "runtime_config", "ensure_weight_tying"),
    "bias",
    *("lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),  # ms-swift's
)
# The other ways of starting an adapter also change the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True, kw_only=True)
class Lora:
    """What is added to one matrix."""

    saved: str  # its module, as the adapter names it
    rank: int
    down: Tensor
    up: Tensor  # times the scale
    transposed: bool = False  # the matrix is saved as [inputs, outputs], as an embedding is
    magnitude: Tensor | None = None  # DoRA's length for each output's weights
    bias: Tensor | None = None  # times the scale

    def fitted(self, saved_shape: tuple[int, ...]) -> LowRank:
        outputs, inputs = saved_shape[::-1] if self.transposed else saved_shape
        for part, tensor, shape in (
            ("lora_A", self.down, (self.rank, inputs)),
            ("lora_B", self.up, (outputs, self.rank)),
            ("lora_magnitude_vector", self.magnitude, (outputs,)),
            ("lora_B.bias", self.bias, (outputs,)),
        ):
            if tensor is not None and tuple(tensor.shape) != shape:
                raise InvalidRequestError(
                    f"{self.saved}.{part} is {tuple(tensor.shape)}, but this model and rank {self.rank} make it "
                    f"{shape}; is it for another model?"
                )
        return LowRank(self.down, self.up)


class TrainedTokens(NamedTuple):
    ids: list[int]
    rows: Tensor


@dataclass
class Changes:
    loras: dict[str, Lora] = field(default_factory=dict)  # by the name of the weight, as are `tokens`
    tokens: dict[str, TrainedTokens] = field(default_factory=dict)
    # Whole tensors, by the model's keys. One in `replaced` also stands for a table that is tied to it.
    replaced: dict[str, Tensor] = field(default_factory=dict)
    copies: dict[str, Tensor] = field(default_factory=dict)  # of modules_to_save


def read_changes(settings: Mapping[str, Any], tensors: Mapping[str, Tensor], architecture: Architecture) -> Changes:
    recipe, changes, names = _Recipe(settings), Changes(), architecture.names
    halves: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for saved_key, tensor in tensors.items():
        key = saved_key.removeprefix("base_model.model.")
        if not tensor.is_floating_point():
            raise UnsupportedError(f"it has no use for {saved_key}, which is {tensor.dtype}")
        if match := _LORA.fullmatch(key):
            halves[match[1]][match[2]] = tensor.float()
        elif (module := key.removesuffix(_TOKENS)) != key:
            changes.tokens[names.any_name(f"{module}.weight")] = recipe.trained_tokens(module, tensor)
        elif ".lora_" in key:
            raise UnsupportedError(f"it has no use for {saved_key}")
        elif ".modules_to_save." in key or (recipe.copies(key) and not _WRAPPED.search(key)):
            changes.copies[key.replace(".modules_to_save.", ".")] = tensor
        elif ".trainable_tokens_" not in key:  # which repeat the above where embeddings were resized
            changes.replaced[_WRAPPED.sub("", key)] = tensor

    linears, stacks = architecture.adaptable_modules(), architecture.stacked_tensors()
    for saved, parts in halves.items():
        module = saved.replace(".base_layer", "")
        # peft wraps a module once for each parameter that it targets, in this order.
        keys = (f"{module}.{name}" for name in ("gate_up_proj", "up_proj", "down_proj", "weight"))
        if stacked := [key for key in keys if names.any_name(key) in stacks and recipe.targets(key)]:
            if (depth := saved.count(".base_layer")) >= len(stacked):
                raise UnsupportedError(f"it cannot tell which of the experts' tensors {saved} is for")
            key = stacked[-1 - depth]
            changes.loras.update(_by_expert(recipe.lora(saved, key, parts), stacks[names.any_name(key)]))
            continue
        name = names.any_name(key := f"{module}.weight")
        lora = recipe.lora(saved, key if recipe.targets(key) else module, parts)
        linear = linears.get(name.removesuffix(".weight"))
        lora = replace(lora, transposed=True) if linear and linear.transposed else lora
        # Training on text leaves those of a vision or audio tower at zero.
        is_unused = names.own_name(key) is None or names.skips(name)
        if not is_unused or lora.up.any() or lora.magnitude is not None:
            changes.loras[name] = lora

    copied = {names.any_name(key) for key in changes.copies}
    for name in linears:
        if f"{name}.weight" not in changes.loras.keys() | copied and f".{name}".endswith(recipe.endings):
            raise InvalidRequestError(f"it targets {name} and has no weights for it; is it for another model?")
    if changes == Changes():
        raise InvalidRequestError("it holds no weights for this model")
    return changes


def _by_expert(lora: Lora, stack: Stacked) -> Iterator[tuple[str, Lora]]:
    """peft holds A as [expert, rank, inputs] and B as [outputs, rank, expert]."""
    count, *shape = stack.shape
    transposed = any(len(part) == 3 for part in stack.parts.values())
    down, up = replace(lora, rank=lora.rank * count, transposed=transposed).fitted(tuple(shape))
    downs, ups = down.unflatten(0, (count, lora.rank)), up.unflatten(1, (lora.rank, count))
    for name, (expert, *_, outputs) in stack.parts.items():
        yield name, replace(lora, down=downs[expert].clone(), up=ups[outputs, :, expert].clone(), transposed=transposed)


class _Recipe:
    """adapter_config.json."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        settings = Settings(config)
        if (kind := settings.take("peft_type")) != "LORA":
            settings.refuse("peft_type", kind)
        if (start := settings.take("init_lora_weights", True)) not in _PLAIN_STARTS:
            settings.refuse("init_lora_weights", start)
        self._rank, self._alpha = settings.take("r"), settings.take("lora_alpha")
        self._ranks, self._alphas = settings.take("rank_pattern", {}), settings.take("alpha_pattern", {})
        self._stabilised = settings.take("use_rslora", False)
        self._extras = {"lora_magnitude_vector"} if settings.take("use_dora", False) else set()
        self._extras |= {"lora_B.bias"} if settings.take("lora_bias", False) else set()
        self._copied = settings.take("modules_to_save", [])
        self._parameters = tuple(f".{each}" for each in settings.take("target_parameters", []))
        self._tokens = settings.take("trainable_token_indices", {})
        targets = settings.take("target_modules", [])
        narrowed = [settings.take(name, []) != [] for name in ("layers_to_transform", "exclude_modules")]
        # The endings of modules that the adapter is sure to cover.
        self.endings = () if isinstance(targets, str) or any(narrowed) else tuple(f".{each}" for each in targets)
        settings.ignore(*_HARMLESS)
        settings.refuse_unread()

    def copies(self, key: str) -> bool:
        return any(f"{module}." in key for module in self._copied)

    def targets(self, parameter: str) -> bool:
        return f".{parameter}".endswith(self._parameters)

    def trained_tokens(self, module: str, rows: Tensor) -> TrainedTokens:
        ids = self._tokens
        if isinstance(ids, dict):
            ids = next((each for end, each in ids.items() if module.endswith(end)), [])
        if len(ids) != len(rows) or min(ids, default=-1) < 0:
            raise InvalidRequestError(
                f"it has {len(rows)} trained tokens for {module}, and trainable_token_indices differs"
            )
        return TrainedTokens(ids, rows)

    def lora(self, saved: str, target: str, parts: Mapping[str, Tensor]) -> Lora:
        """`target` is the module or parameter that the patterns are matched with."""
        is_table = "lora_embedding_A" in parts
        down, up = ("lora_embedding_A", "lora_embedding_B") if is_table else ("lora_A.weight", "lora_B.weight")
        if parts.keys() != (wanted := {down, up, *self._extras}):
            has, needs = (" and ".join(sorted(each)) for each in (parts, wanted))
            raise InvalidRequestError(f"it has only {has} for {saved}, and its settings need {needs}")
        if (rank := int(_by_pattern(self._ranks, target, self._rank))) < 1:
            raise UnsupportedError(f"it takes ranks from 1, and {saved} has {rank}")
        alpha = float(_by_pattern(self._alphas, target, self._alpha))
        scale, bias = alpha / (math.sqrt(rank) if self._stabilised else rank), parts.get("lora_B.bias")
        return Lora(
            saved=saved,
            rank=rank,
            down=parts[down],
            up=parts[up] * scale,
            transposed=is_table,
            magnitude=parts.get("lora_magnitude_vector"),
            bias=None if bias is None else bias * scale,
        )


def _by_pattern(values: Mapping[str, float], module: str, default: float) -> float:
    return next((value for end, value in values.items() if re.fullmatch(rf"(.*\.)?({end})", module)), default)
