"""A LoRA adapter that the kernels apply to the rows that name it."""

import contextlib
import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from framework import InvalidRequestError, UnsupportedError
from framework.backend import adapter_weights, explain_failures
from framework_native.models.adapter_changes import Changes, read_changes
from framework_native.models.architecture import Architecture
from framework_native.models.entry import LowRank
from framework_native.models.names import TensorNames

MOST_RANK = 1024
_TOWERS = r"(model\.)?(visual|vision_tower|multi_modal_projector)\."


@dataclass(frozen=True)
class Adapter:
    digest: str  # of all that affects its results
    modules: Mapping[str, LowRank]  # in float32, by the decoder's names

    def on_top_of(self, others: Mapping[str, LowRank]) -> "Adapter":
        """The sum of two deltas is one with the ranks of both."""
        modules = {**others, **self.modules}
        for name in others.keys() & self.modules.keys():
            below, own = others[name], self.modules[name]
            modules[name] = LowRank(torch.cat([below.down, own.down]), torch.cat([below.up, own.up], dim=1))
        return Adapter(self.digest, modules)


def read_adapter(source: Any, architecture: Architecture, config: Any = None) -> Adapter:
    """From what `load_adapter` takes. The tensors are copies, so the source may change afterwards."""
    name = f"the adapter {source if isinstance(source, str | os.PathLike) else 'in memory'}"
    architecture = replace(architecture, names=_as_part_of_image_text_model(architecture.names))
    with refusing(name, "; load its folder as the model, or use the transformers backend"):
        modules = _low_ranks(read_changes(*adapter_weights(source, config), architecture), architecture)
    digest = hashlib.blake2b(digest_size=16)
    for module, pair in sorted(modules.items()):
        digest.update(f"{module} {len(pair.down)}".encode())
        for tensor in pair:
            digest.update(tensor.contiguous().numpy().data)
    return Adapter(digest.hexdigest(), modules)


@contextlib.contextmanager
def refusing(name: str, advice: str = "") -> Iterator[None]:
    with explain_failures(name):
        try:
            yield
        except UnsupportedError as error:
            raise UnsupportedError(f"the native engine cannot use {name}: {error}{advice}") from None
        except InvalidRequestError as error:
            raise InvalidRequestError(f"the native engine cannot use {name}: {error}") from None


def _as_part_of_image_text_model(names: TensorNames) -> TensorNames:
    """A GGUF file holds the decoder alone, whereas its adapters were trained on the whole model."""
    if names.vision:
        return names
    return replace(names, renames=((r"^(model\.)?language_model\.", ""), *names.renames), vision=_TOWERS)


def _low_ranks(changes: Changes, architecture: Architecture) -> dict[str, LowRank]:
    """All requests share the rest of the model."""
    for what, changed in (
        ("modules_to_save", changes.copies),
        ("trainable_token_indices", changes.tokens),
        ("a trained bias or embedding", changes.replaced),
    ):
        if changed:
            raise UnsupportedError(f"a named adapter cannot have {what} ({min(changed)})")
    linears, modules = architecture.adaptable_modules(), {}
    for name, lora in changes.loras.items():
        if (linear := linears.get(name.removesuffix(".weight"))) is None:
            raise UnsupportedError(f"{lora.saved} is not a dense projection in a layer of this model's text decoder")
        if lora.magnitude is not None or lora.bias is not None:
            raise UnsupportedError(f"a named adapter cannot have {'use_dora' if lora.bias is None else 'lora_bias'}")
        if lora.rank > MOST_RANK:
            raise UnsupportedError(f"it takes ranks from 1 to {MOST_RANK}, and {lora.saved} has {lora.rank}")
        modules[linear.module] = lora.fitted(linear.saved_shape)
    return modules
