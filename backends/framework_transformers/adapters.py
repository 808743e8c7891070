"""Named adapters. Each is a PEFT model of its own that shares the base's tensors, so none can affect another."""

import copy
import functools
import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import torch

from framework import InvalidRequestError, UnsupportedError
from framework.backend import Generation, adapter_vocabulary, explain_failures, unknown_name, unwrapped, with_adapter

Runnable = TypeVar("Runnable")

_AS_THE_MODEL = "load the adapter's folder as the model: load_engine(folder)"
# Others, such as PiSSA, start by moving a part of the base's weights into the adapter.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_LEAVE_THE_BASE_ALONE = (
    *("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "BOFT", "VERA", "LN_TUNING", "TRAINABLE_TOKENS"),
    *("PROMPT_TUNING", "PREFIX_TUNING", "P_TUNING"),
)


class Adapters(Generic[Runnable]):
    """`prepare` makes a model ready for the stepper. A request that holds its result keeps the adapter alive."""

    def __init__(self, model: Any, prepare: Callable[[Any], Runnable], digests: dict[str, str]) -> None:
        """It keeps `digests` up to date, by name."""
        self.base = prepare(model)
        self._model, self._prepare = model, prepare
        self._digests = digests
        self._named: dict[str, Runnable] = {}

    def named(self, name: str | None) -> Runnable:
        if name is None:
            return self.base
        if (found := self._named.get(name)) is None:
            raise InvalidRequestError(unknown_name("adapter", name, [*self._named]) + "; load_adapter adds one")
        return found

    def pin(self, generation: Generation) -> Runnable | None:
        """None, and the request has failed, if its adapter was unloaded since it was checked."""
        try:
            return self.named(generation.request.source.adapter)
        except InvalidRequestError as error:
            generation.fail(error)
            return None

    def load(self, settings: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> tuple[str, Runnable]:
        """Between passes, when the model has none of their hooks."""
        model = unwrapped(self._model)
        with explain_failures("the adapter"):
            _require_separable(model, settings, tensors)
            adapted = with_adapter(_sharing_tensors(model), settings, tensors)
            return _digest(settings, tensors), self._prepare(adapted)

    def name(self, name: str, loaded: tuple[str, Runnable]) -> None:
        self._digests[name], self._named[name] = loaded

    def unname(self, name: str) -> None:
        del self._digests[name], self._named[name]


def _require_separable(model: Any, settings: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> None:
    if getattr(model, "peft_config", None):
        raise UnsupportedError("the model has a PEFT adapter of its own; run its base, and load both adapters by name")
    if any(each.is_meta for each in model.parameters()):
        raise UnsupportedError(f"an adapter cannot share weights that device_map has offloaded; {_AS_THE_MODEL}")
    kind, start = settings.get("peft_type"), settings.get("init_lora_weights", True)
    if kind not in _LEAVE_THE_BASE_ALONE or settings.get("kasa_config") or settings.get("layer_replication"):
        raise UnsupportedError(f"this {kind} adapter may change the base, which requests share; {_AS_THE_MODEL}")
    if start not in _PLAIN_STARTS:
        raise UnsupportedError(f"init_lora_weights={start!r} changes the base, which requests share; {_AS_THE_MODEL}")
    if (rows := adapter_vocabulary(model, settings, tensors)) != (own := model.get_input_embeddings().num_embeddings):
        raise UnsupportedError(f"the adapter has {rows} tokens and the model {own}; {_AS_THE_MODEL}")


def _sharing_tensors(model: Any) -> Any:
    """New modules around the same memory, so `update_weights` reaches them too. peft freezes only their parameters."""
    shared: dict[int, Any] = {id(each): copy.copy(each) for each in model.parameters()}
    twin = copy.deepcopy(model, shared | {id(each): each for each in model.buffers()})
    for module in twin.modules():
        # On a CPU, bitsandbytes repacks a weight for a state dict, which peft asks for. That copies and rounds it.
        if hasattr(getattr(module, "weight", None), "quant_state"):
            module.weight.quant_state = copy.copy(module.weight.quant_state)
            module._save_to_state_dict = functools.partial(torch.nn.Module._save_to_state_dict, module)
    return twin


def _digest(settings: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> str:
    deciding = dict(settings)
    for name, value in settings.items():
        if isinstance(value, list) and all(isinstance(each, str) for each in value):  # peft saves sets in any order
            deciding[name] = sorted(value)
    for name in ("base_model_name_or_path", "revision", "inference_mode", "auto_mapping", "peft_version"):
        deciding.pop(name, None)
    digest = hashlib.blake2b(json.dumps(deciding, sort_keys=True).encode(), digest_size=16)
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key} {tuple(tensor.shape)}".encode())
        digest.update(tensor.float().contiguous().numpy().data)
    return digest.hexdigest()
