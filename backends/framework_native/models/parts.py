"""Turns a checkpoint's tensors into the decoder's parts. They are views of the files, so only a shard is ever read."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from framework import InvalidRequestError
from framework_native.kernels.operations import Attention, Mixture, Rope
from framework_native.kernels.weights import Kernels, Matrix, Norm
from framework_native.models.architecture import Architecture, Experts
from framework_native.models.shard import Shard
from framework_native.models.slots import Piece, Slot, Slots
from framework_native.models.weights import Weights


class Mlp(NamedTuple):
    first: Matrix
    second: Matrix


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    attention: Attention
    rope: Rope | None
    attention_out: Matrix
    attention_out_norm: Norm | None
    mlp_norm: Norm
    mlp: Mlp | Mixture
    mlp_out_norm: Norm | None


def _scaled(heads: range, head_dim: int) -> range:
    return range(heads.start * head_dim, heads.stop * head_dim)


def _write(
    write: Callable[[Matrix, int, torch.Tensor], None],
    matrix: Matrix,
    first: int,
    cut: Callable[[torch.Tensor], torch.Tensor],
    tensor: torch.Tensor,
) -> None:
    write(matrix, first, cut(tensor))


@dataclass(frozen=True)
class PartLoader:
    architecture: Architecture
    weights: Weights
    kernels: Kernels
    shard: Shard
    slots: Slots  # notes where each tensor goes

    def embedding_and_head(self) -> tuple[Matrix, Matrix]:
        names, size = self.architecture.names, self.architecture.vocab_size
        modules = both = [names.embedding, names.head]
        if self.architecture.tied_head:  # its checkpoint may hold either, or both; transformers unties two that differ
            modules = [module for module in both if f"{module}.weight" in self.weights.unread] or both[:1]
            entries = [self.weights.unread.get(f"{module}.weight") for module in both]
            if entries[0] and entries[1] and entries[0].has_values_of(entries[1]):
                del self.weights.unread[f"{modules.pop()}.weight"]
        matrices = [self._matrix([self._table(module, size).with_outputs(self.shard.part(size))]) for module in modules]
        for module in both:
            self.slots.by_name.setdefault(f"{module}.weight", self.slots.by_name[f"{modules[0]}.weight"])
        return matrices[0], matrices[-1]

    def positions(self) -> Matrix | None:
        """Only the first rank adds them."""
        if (module := self.architecture.names.positions) is None:
            return None
        table = self._table(module, self.architecture.context)
        if self.shard.rank:
            self._take(f"{module}.weight", *table.shape)
            return None
        return self._matrix([table])

    def layer(self, index: int) -> Layer:
        shape, names = self.architecture, self.architecture.names
        prefix, hidden, head_dim = names.layer.format(index), shape.hidden_size, shape.head_dim
        query_heads, window, experts = self.shard.query_heads(shape), shape.windows[index], shape.experts
        queries, keys = _scaled(query_heads, head_dim), _scaled(self.shard.kv_heads(shape), head_dim)
        attention_out = self._linear(
            prefix + names.attention_out, hidden, shape.query_heads * head_dim, "attention_out"
        )
        qkv = zip(self._qkv(prefix), (queries, keys, keys), strict=True)
        return Layer(
            attention_norm=self.norm(prefix + names.attention_norm, hidden),
            qkv=self._matrix([piece.with_outputs(own) for piece, own in qkv]),
            attention=Attention(
                layer=index,
                query_heads=len(query_heads),
                scale=shape.attention_scales[index],
                window=window,
                softcap=shape.attention_softcap,
                query_norm=names.query_norm and self.norm(prefix + names.query_norm, head_dim),
                key_norm=names.key_norm and self.norm(prefix + names.key_norm, head_dim),
            ),
            rope=shape.window_rope if window and shape.window_rope else shape.rope,
            attention_out=self._second_of_pair(attention_out, queries),
            attention_out_norm=names.attention_out_norm and self.norm(prefix + names.attention_out_norm, hidden),
            mlp_norm=self.norm(prefix + names.mlp_norm, hidden),
            mlp=self._mixture(prefix, experts) if experts and index in experts.layers else self._mlp(prefix),
            mlp_out_norm=names.mlp_out_norm and self.norm(prefix + names.mlp_out_norm, hidden),
        )

    def norm(self, module: str, width: int) -> Norm:
        centered, kernels, slots = self.architecture.layer_norm, self.kernels, self.slots.by_name
        weight = self._take(f"{module}.weight", width)
        bias = self._take(f"{module}.bias", width) if centered else None
        offset = self.architecture.norm_offset  # a slot that held `self` would make a cycle, and outlive `close`

        def whole(saved: torch.Tensor) -> torch.Tensor:
            return saved.float() + offset if offset else saved

        norm = kernels.norm(whole(weight), bias, self.architecture.norm_epsilon, centered)
        slots[f"{module}.weight"].writes.append(lambda new: kernels.write_norm(norm, whole(new), False))
        if centered:
            slots[f"{module}.bias"].writes.append(lambda new: kernels.write_norm(norm, new, True))
        return norm

    def _take(self, name: str, *shape: int) -> torch.Tensor:
        self.slots.by_name[name] = Slot(shape)
        return self.weights.take(name, *shape)

    def _table(self, module: str, rows: int) -> Piece:
        width = self.architecture.hidden_size
        return Piece(module, (rows, width), range(rows), range(width))

    def _linear(self, module: str, outputs: int, inputs: int, kind: str) -> Piece:
        transposed, biased = self.architecture.names.transposed, kind in self.architecture.biases
        return Piece(module, (outputs, inputs), range(outputs), range(inputs), transposed, biased)

    def _qkv(self, prefix: str) -> list[Piece]:
        shape, modules = self.architecture, self.architecture.names.qkv
        queries, keys = shape.query_heads * shape.head_dim, shape.kv_heads * shape.head_dim
        if len(modules) == 3:
            sizes = zip(modules, (queries, keys, keys), strict=True)
            return [self._linear(prefix + module, size, shape.hidden_size, "qkv") for module, size in sizes]
        fused = self._linear(prefix + modules[0], queries + 2 * keys, shape.hidden_size, "qkv")
        values = queries + keys
        parts = range(queries), range(queries, values), range(values, values + keys)
        return [fused.with_outputs(part) for part in parts]

    def _mlp(self, prefix: str) -> Mlp:
        names, size, hidden = self.architecture.names, self.architecture.mlp_size, self.architecture.hidden_size
        if names.fused_gate:
            both = self._linear(prefix + names.mlp_in[0], 2 * size, hidden, "mlp")
            pieces = [both.with_outputs(range(size)), both.with_outputs(range(size, 2 * size))]
        else:
            pieces = [self._linear(prefix + module, size, hidden, "mlp") for module in names.mlp_in]
        inner = self.shard.part(size)
        return Mlp(
            self._matrix([piece.with_outputs(inner) for piece in pieces], gated=len(pieces) == 2),
            self._second_of_pair(self._linear(prefix + names.mlp_out, hidden, size, "mlp"), inner),
        )

    def _mixture(self, prefix: str, experts: Experts) -> Mixture:
        """Each rank holds some of the experts, whole."""
        if (ranks := self.shard.ranks) > experts.count:
            raise InvalidRequestError(f"tensor_parallel_size is {ranks}, but the model has {experts.count} experts")
        names, hidden, held = self.architecture.names, self.architecture.hidden_size, self.shard.part(experts.count)
        mlps = []
        for expert in range(experts.count):
            module = f"{prefix}{names.experts}.{expert}."
            first = [self._linear(module + name, experts.size, hidden, "expert") for name in ("gate_proj", "up_proj")]
            second = self._linear(module + "down_proj", hidden, experts.size, "expert")
            if expert in held:
                mlps.append(Mlp(self._matrix(first, gated=True), self._matrix([second])))
            else:
                for piece in (*first, second):
                    self._take(f"{piece.module}.weight", *piece.shape)
        return Mixture(
            router=self._matrix([self._table(prefix + names.router, experts.count)]),
            chosen=experts.chosen,
            normalised=experts.normalised,
            first=held.start,
            mlp_in=self.kernels.stack([mlp.first for mlp in mlps]),
            mlp_out=self.kernels.stack([mlp.second for mlp in mlps]),
        )

    def _second_of_pair(self, piece: Piece, own_inputs: range) -> Matrix:
        """A product that writes to the residual stream, from inputs that the ranks computed a part of each."""
        if not self.shard.splits_sums:
            return self._matrix([piece.with_outputs(self.shard.part(len(piece.outputs)))])
        if piece.biased and self.shard.rank:  # the first rank adds it
            self._take(f"{piece.module}.bias", len(piece.outputs))
            piece = replace(piece, biased=False)
        return self._matrix([replace(piece, inputs=own_inputs)])

    def _matrix(self, pieces: Sequence[Piece], gated: bool = False) -> Matrix:
        take, kernels, slots = functools.cache(self._take), self.kernels, self.slots.by_name  # pieces share modules
        weights, biases = [], []
        for piece in pieces:
            saved_shape = piece.shape[::-1] if piece.transposed else piece.shape
            weights.append(piece.own_weights(take(f"{piece.module}.weight", *saved_shape)))
            if piece.biased:
                biases.append(piece.own_outputs(take(f"{piece.module}.bias", piece.shape[0])))
        matrix = kernels.matrix(weights, torch.cat(biases) if biases else None, gated)

        self.slots.matrices.append((matrix, pieces))
        first = 0
        for piece in pieces:
            slot = slots[f"{piece.module}.weight"]
            slot.matrix = matrix
            slot.writes.append(functools.partial(_write, kernels.write_weights, matrix, first, piece.own_weights))
            if piece.biased:
                write_bias = functools.partial(_write, kernels.write_bias, matrix, first, piece.own_outputs)
                slots[f"{piece.module}.bias"].writes.append(write_bias)
            first += len(piece.outputs)
        return matrix
