"""Turns a checkpoint's tensors into the decoder's parts. They are views of the files, so only a shard is ever read."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from framework_native.kernels.interface import Attention, Kernels, Matrix, Norm
from framework_native.models.architecture import Architecture
from framework_native.models.shard import Shard
from framework_native.models.slots import Piece, Slot, Slots, same_values
from framework_native.models.weights import Weights


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    attention: Attention
    attention_out: Matrix
    mlp_norm: Norm
    mlp_in: Matrix
    mlp_out: Matrix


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
            if entries[0] and entries[1] and same_values(entries[0].read(), entries[1].read()):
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
        query_heads, inner = self.shard.query_heads(shape), self.shard.part(shape.mlp_size)
        queries, keys = _scaled(query_heads, head_dim), _scaled(self.shard.kv_heads(shape), head_dim)
        mlp_in = [self._linear(prefix + module, shape.mlp_size, hidden, "mlp") for module in names.mlp_in]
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
                window=shape.windows[index],
                softcap=shape.attention_softcap,
                query_norm=names.query_norm and self.norm(prefix + names.query_norm, head_dim),
                key_norm=names.key_norm and self.norm(prefix + names.key_norm, head_dim),
            ),
            attention_out=self._second_of_pair(attention_out, queries),
            mlp_norm=self.norm(prefix + names.mlp_norm, hidden),
            mlp_in=self._matrix([piece.with_outputs(inner) for piece in mlp_in], gated=len(mlp_in) == 2),
            mlp_out=self._second_of_pair(self._linear(prefix + names.mlp_out, hidden, shape.mlp_size, "mlp"), inner),
        )

    def norm(self, module: str, width: int) -> Norm:
        centered, kernels, slots = self.architecture.layer_norm, self.kernels, self.slots.by_name
        weight = self._take(f"{module}.weight", width)
        bias = self._take(f"{module}.bias", width) if centered else None
        norm = kernels.norm(weight, bias, self.architecture.norm_epsilon, centered)
        slots[f"{module}.weight"].writes.append(lambda new: kernels.write_norm(norm, new, False))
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
