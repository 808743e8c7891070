"""An adapter as a part of the model.

LoRA on a dense projection stays apart, so the base keeps its size. The rest changes tensors as they are read."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from framework import InvalidRequestError, UnsupportedError
from framework.backend import adapter_weights
from framework_native.kernels.quantised import Factors, QuantisedWeight
from framework_native.models.adapter import MOST_RANK, refusing
from framework_native.models.adapter_changes import Changes, Lora, TrainedTokens, read_changes
from framework_native.models.architecture import Architecture
from framework_native.models.blocks.attention import SelfAttention
from framework_native.models.blocks.block import Block
from framework_native.models.blocks.ends import LmHead
from framework_native.models.blocks.mlp import Mlp
from framework_native.models.entry import Entry, LowRank
from framework_native.models.names import TOWER
from framework_native.models.weights import Weights

_Doubles: TypeAlias = npt.NDArray[np.float64]

_MERGED_ROWS = 256
_BIAS_SWITCHES = {SelfAttention: ("qkv_bias", "out_bias"), Mlp: ("bias",)}


def apply_adapter(files: Any, weights: Weights, architecture: Architecture, merge: bool) -> Architecture:
    """Changes `weights`. The architecture may gain tokens and biases. With `merge`, nothing stays apart."""
    with refusing(f"the adapter {files.name}"):
        changes = read_changes(*adapter_weights(files), architecture)
        entries, tied = weights.by_name(architecture), architecture.tied_tensors()
        has_tower = any(name.startswith(TOWER) for name in entries)
        for name, twin in zip(tied, tied[::-1], strict=True):
            if twin in entries:
                entries.setdefault(name, entries[twin])
        _replace_tensors(entries, changes, architecture)
        architecture = _with_vocabulary(entries, changes, architecture)
        loras = {
            name: lora
            for name, lora in changes.loras.items()
            if (has_tower and architecture.takes_images) or not name.startswith(TOWER)
        }
        architecture = _with_biases(entries, loras, architecture)
        low_ranks = _apply_loras(entries, loras, architecture, merge)
        if tied and entries.get(tied[0]) is entries.get(tied[1]):
            entries.pop(tied[1], None)
        weights.replace_all(entries, low_ranks, architecture)
    return architecture


def _replace_tensors(entries: dict[str, Entry], changes: Changes, architecture: Architecture) -> None:
    def by_name(tensors: Mapping[str, Tensor]) -> dict[str, Entry]:
        given = (Entry(each, key, each.dtype, tuple(each.shape)) for key, each in tensors.items())
        return Weights("the adapter", given, architecture).by_name(architecture)

    replaced, tied = by_name(changes.replaced), architecture.tied_tensors()
    for name, twin in zip(tied, tied[::-1], strict=True):
        if twin in replaced:
            replaced.setdefault(name, replaced[twin])
    for name, entry in (replaced | by_name(changes.copies)).items():
        if not name.startswith(TOWER):
            entries[name] = entry
        elif name in entries:
            entries[name] = replace(entry, key=entries[name].key)
        elif architecture.takes_images:
            raise UnsupportedError(f"the model has no tensor for its {entry.key}")


def _with_vocabulary(entries: dict[str, Entry], changes: Changes, architecture: Architecture) -> Architecture:
    head, tokens = architecture.head, dict(changes.tokens)
    modules = [architecture.embedding.module, *([head.module] if isinstance(head, LmHead) else [])]
    tables = [name for module in modules if (name := f"{module}.weight") in entries]
    if other := tokens.keys() - set(tables):
        raise UnsupportedError(f"it has trained tokens for {min(other)}, which is neither the embedding nor the head")
    if (tied := architecture.tied_tensors()) and tied[0] in tokens and tied[1] not in tokens:
        if tied[1] in changes.loras or tied[1] in map(architecture.names.any_name, changes.copies):
            raise UnsupportedError("it trains both the head and some tokens of the embedding that is tied to it")
        tokens[tied[1]] = tokens[tied[0]]

    given = {architecture.names.any_name(key): len(each) for key, each in (changes.replaced | changes.copies).items()}
    needed = max([architecture.vocab_size, *(max(each.ids) + 1 for each in tokens.values())])
    size = next((given[name] for name in tables if name in given), needed)
    resized = functools.cache(lambda entry, own: _resized(entry, size, tokens.get(own)))  # tied tables stay one
    for name in tables:
        if name in tokens or size != architecture.vocab_size:
            owner = next((own for own in tokens if tokens[own] is tokens.get(name)), None)
            entries[name] = resized(entries[name], owner)
    return replace(architecture, vocab_size=size)


def _resized(entry: Entry, size: int, trained: TrainedTokens | None) -> Entry:
    (rows, width), ids = entry.shape, trained.ids if trained else []
    if set(range(rows, size)) - set(ids):
        raise InvalidRequestError(
            f"it adds tokens and lacks their rows of {entry.key}; save it with save_embedding_layers=True"
        )
    if trained is None:
        return entry if rows == size else replace(_from(_first_rows, entry, size), shape=(size, width))
    if trained.rows.shape[1:] != (width,) or max(ids) >= size:
        raise InvalidRequestError(f"its trained tokens do not fit {entry.key}; is it for another model?")
    dtype = torch.promote_types(entry.readable_dtype(), trained.rows.dtype)
    return Entry(functools.partial(_with_rows, entry, size, trained, dtype), entry.key, dtype, (size, width))


def _from(read: Any, entry: Entry, *arguments: Any) -> Entry:
    """An entry like this one, whose values are `read(entry, *arguments)`."""
    return replace(entry, source=functools.partial(read, entry, *arguments), part=())


def _first_rows(entry: Entry, count: int) -> Tensor | QuantisedWeight:
    table = entry.read_matrix()
    return table[:count] if isinstance(table, Tensor) else table.rows(slice(count))


def _with_rows(entry: Entry, size: int, trained: TrainedTokens, dtype: torch.dtype) -> Tensor:
    table, kept = torch.empty(size, entry.shape[1], dtype=dtype), entry.read()[:size]
    table[: len(kept)] = kept
    table[trained.ids] = trained.rows.to(dtype)
    return table


def _with_biases(entries: dict[str, Entry], loras: Mapping[str, Lora], architecture: Architecture) -> Architecture:
    """With `lora_bias`, a projection that had no bias gets one. So do those that share its switch, of zeros."""

    def biased(block: Block) -> Block:
        for switch in _BIAS_SWITCHES.get(type(block), ()):
            changes: dict[str, Any] = {switch: True}
            other, width = replace(block, **changes), architecture.hidden_size
            gained = [new for old, new in zip(block.linears(width), other.linears(width), strict=True) if old != new]
            if any(each.module in added for each in gained):
                block = other
                for name, outputs in ((f"{each.module}.bias", each.shape[0]) for each in gained):
                    entries[name] = Entry(torch.zeros(outputs), name, torch.float32, (outputs,))
        return block

    added = {name.removesuffix(".weight"): lora.bias for name, lora in loras.items() if lora.bias is not None}
    architecture = replace(architecture, blocks=tuple(map(biased, architecture.blocks)))
    for module, bias in added.items():
        if (entry := entries.get(f"{module}.bias")) is None or entry.shape != bias.shape:
            raise UnsupportedError(f"it has no place for the lora_bias of {module}")
        entries[f"{module}.bias"] = Entry(entry.read().float() + bias, entry.key, torch.float32, entry.shape)
    return architecture


def _apply_loras(
    entries: dict[str, Entry], loras: Mapping[str, Lora], architecture: Architecture, merge: bool
) -> dict[str, LowRank]:
    """Returns those that stay apart."""
    linears, low_ranks = architecture.adaptable_modules(), {}
    experts = {name for stack in architecture.stacked_tensors().values() for name in stack.parts}
    for name, lora in loras.items():
        if (entry := entries.get(name)) is None or len(entry.shape) != 2:
            raise UnsupportedError(f"{lora.saved} is not a matrix of this model")
        module, delta = name.removesuffix(".weight"), lora.fitted(entry.shape)
        entry.readable_dtype()
        fits_apart = module in linears and lora.rank <= MOST_RANK and not merge
        if fits_apart and lora.magnitude is None:
            low_ranks[module] = delta
        elif fits_apart and entry.quantised:  # DoRA multiplies each output, as a quantised matrix's scales do
            factors = torch.from_numpy(np.concatenate([factors for _, factors in _merged_rows(entry, lora)])).float()
            entries[name] = _from(_rescaled, entry, factors)
            low_ranks[module] = LowRank(delta.down, delta.up * factors)
        elif entry.quantised and (name in experts or module in linears):
            raise UnsupportedError(f"merging {lora.saved} would widen quantised weights to floats")
        else:  # in float32, since 16 bits would round much of the change away
            entries[name] = Entry(functools.partial(_merged, entry, lora), entry.key, torch.float32, entry.shape)
    return low_ranks


def _merged_rows(entry: Entry, lora: Lora) -> Iterator[tuple[_Doubles, _Doubles]]:
    """Some outputs at a time: their weights plus the delta, and DoRA's factors for them.

    float64 holds each term exactly, and numpy adds them in one order on any processor and with any number of threads,
    so every machine gets the same bits."""
    weight = entry.read().T if lora.transposed else entry.read()
    down, up = (each.double().contiguous().numpy() for each in (lora.down, lora.up))
    for first in range(0, len(weight), _MERGED_ROWS):
        rows = slice(first, first + _MERGED_ROWS)
        total = np.einsum("or,ri->oi", up[rows], down)
        total += weight[rows].float().numpy()
        if lora.magnitude is None:
            yield total, np.ones((len(total), 1))
        else:
            yield total, (lora.magnitude[rows].numpy() / np.sqrt(np.square(total).sum(axis=1)))[:, None]


def _merged(entry: Entry, lora: Lora) -> Tensor:
    merged = torch.empty(entry.shape)
    parts = (merged.T if lora.transposed else merged).split(_MERGED_ROWS)
    for part, (total, factors) in zip(parts, _merged_rows(entry, lora), strict=True):
        np.multiply(total, factors, out=part.numpy())
    return merged


def _rescaled(entry: Entry, factors: Tensor) -> QuantisedWeight:
    weight = entry.read_matrix()
    assert isinstance(weight, QuantisedWeight)
    minima = weight.minima and Factors(weight.minima.values() * factors)
    return replace(weight, scales=Factors(weight.scales.values() * factors), minima=minima)
