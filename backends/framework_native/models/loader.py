"""Hands a block's tensors to the kernels. They are views of the files, so only a rank's part is ever read."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from framework_native.kernels.quantised import QuantisedWeight
from framework_native.kernels.weights import Kernels, Matrix, Norm, Vector
from framework_native.models.config import ModelConfig
from framework_native.models.entry import Entry
from framework_native.models.linear import Linear
from framework_native.models.shard import Shard
from framework_native.models.slots import Slot, Slots
from framework_native.scheduling.cache_layout import CachePlace


class Tensors(Protocol):
    """A model's tensors, by the blocks' names."""

    unread: dict[str, Entry]

    def take(self, name: str, *shape: int) -> Entry: ...


@dataclass(frozen=True)
class Loader:
    """Nothing that a block or a slot keeps may hold the loader: that would make a cycle, and outlive `close`."""

    model: ModelConfig
    weights: Tensors
    kernels: Kernels
    shard: Shard
    slots: Slots  # notes where each tensor goes
    places: Iterator[CachePlace]  # of the blocks that declare a cache, in order
    attention_caches: dict[int, CachePlace] = field(default_factory=dict)  # by layer, for the layers that share them
    _stand_ins: dict[str, str] = field(default_factory=dict)  # for each tied tensor, the one that is read

    def cache_place(self) -> CachePlace:
        """Where the cache is that the block being loaded declared. It asks once."""
        return next(self.places)

    def tie(self, names: Sequence[str]) -> Sequence[str]:
        """A checkpoint may hold either of two tied tensors, or both. transformers unties two that differ, and so
        does this, and returns their names."""
        saved = [name for name in names if name in self.weights.unread]
        if len(saved) == 2:
            if not self.weights.unread[saved[0]].has_values_of(self.weights.unread[saved[1]]):
                return names
            del self.weights.unread[saved.pop()]
        for name in names:
            self._stand_ins[name] = (saved or names)[0]
        return ()

    def vocabulary(self, module: str) -> Matrix:
        """This rank's rows of a table that has one for each token. Tied tables are stored once."""
        name, size, slots = f"{module}.weight", self.model.vocab_size, self.slots.by_name
        read = self._stand_ins.get(name, name)
        if read not in slots:
            table = Linear.whole(read.removesuffix(".weight"), size, self.model.hidden_size)
            self.matrix([table.with_outputs(self.shard.part(size))])
        slots[name] = slots[read]
        return slots[name].matrices[0]

    def matrix(self, parts: Sequence[Linear], gated: bool = False) -> Matrix:
        """The parts' outputs follow one another. A gated matrix has two parts: the gate, then up."""
        return self._matrix(parts, gated, functools.cache(self._take_matrix))  # parts share modules

    def matrices(self, *parts: Sequence[Linear]) -> list[Matrix]:
        """Several that each hold some of one module."""
        take = functools.cache(self._take_matrix)
        return [self._matrix(each, False, take) for each in parts]

    def _matrix(self, parts: Sequence[Linear], gated: bool, take: Callable[..., Any]) -> Matrix:
        kernels, slots = self.kernels, self.slots.by_name
        weights, biases = [], []
        for part in parts:
            weights.append(part.own_weight(take(f"{part.module}.weight", *part.saved_shape)))
            if part.biased:
                biases.append(part.own_outputs(take(f"{part.module}.bias", part.shape[0])))
        matrix = kernels.matrix(weights, torch.cat(biases) if biases else None, gated)

        self.slots.matrices.append((matrix, parts))
        first = 0
        for part in parts:
            slot = slots[f"{part.module}.weight"]
            slot.matrices.append(matrix)
            slot.writes.append(functools.partial(_write, kernels.write_weights, matrix, first, part.own_weight))
            if part.biased:
                write_bias = functools.partial(_write, kernels.write_bias, matrix, first, part.own_outputs)
                slots[f"{part.module}.bias"].writes.append(write_bias)
            first += len(part.outputs)
        return matrix

    def norm(self, module: str, width: int, factor: float = 1.0, epsilon: float | None = None) -> Norm:
        """`factor` multiplies its result. The epsilon is by default the model's."""
        centered, offset, kernels, slots = (
            self.model.layer_norm,
            self.model.norm_offset,
            self.kernels,
            self.slots.by_name,
        )
        weight = self._take(f"{module}.weight", width)
        bias = self._take(f"{module}.bias", width) if centered else None

        def whole(saved: torch.Tensor) -> torch.Tensor:
            return scaled(saved.float() + offset if offset else saved)

        def scaled(values: torch.Tensor) -> torch.Tensor:
            return values if factor == 1 else values.float() * factor

        epsilon = self.model.norm_epsilon if epsilon is None else epsilon
        norm = kernels.norm(whole(weight), None if bias is None else scaled(bias), epsilon, centered)
        slots[f"{module}.weight"].writes.append(lambda new: kernels.write_norm(norm, whole(new), False))
        if centered:
            slots[f"{module}.bias"].writes.append(lambda new: kernels.write_norm(norm, scaled(new), True))
        return norm

    def weightless_norm(self, width: int) -> Norm:
        return self.kernels.norm(torch.ones(width), None, self.model.norm_epsilon, False)

    def constant(self, value: float) -> Vector:
        return self.kernels.vector(torch.tensor([value], dtype=torch.float32))

    def vector(self, name: str, shape: Sequence[int], own: Callable[[torch.Tensor], torch.Tensor]) -> Vector:
        """Any other small tensor. `own` gives this rank's values, in the order that the operation wants them."""
        kernels = self.kernels
        vector = kernels.vector(own(self._take(name, *shape)).flatten())
        self.slots.by_name[name].writes.append(lambda new: kernels.write_vector(vector, own(new).flatten()))
        return vector

    def skip(self, name: str, *shape: int) -> None:
        """Checks a tensor that only other ranks hold."""
        if not (entry := self._entry(name, shape)).quantised:
            entry.read()  # ranks ask for tensors in memory in one order

    def _take(self, name: str, *shape: int) -> torch.Tensor:
        return self._entry(name, shape).read()

    def _take_matrix(self, name: str, *shape: int) -> torch.Tensor | QuantisedWeight:
        return self._entry(name, shape).read_matrix()

    def _entry(self, name: str, shape: tuple[int, ...]) -> Entry:
        self.slots.by_name[name] = Slot(shape)
        return self.weights.take(name, *shape)


def _write(
    write: Callable[[Matrix, int, Any], None],
    matrix: Matrix,
    first: int,
    own: Callable[[torch.Tensor], Any],
    tensor: torch.Tensor,
) -> None:
    write(matrix, first, own(tensor))
