"""Turns a checkpoint's tensors into the decoder's parts. They are views of the files, so only a shard is ever read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from framework_native.kernels.interface import Attention, Kernels, Matrix, Norm
from framework_native.models.architecture import Architecture
from framework_native.models.shard import Shard
from framework_native.models.weights import WeightFiles


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    attention: Attention
    attention_out: Matrix
    mlp_norm: Norm
    mlp_in: Matrix
    mlp_out: Matrix


class _Linear(NamedTuple):
    weight: torch.Tensor  # [outputs, inputs]
    bias: torch.Tensor | None

    def outputs(self, kept: range) -> "_Linear":
        rows = slice(kept.start, kept.stop)
        return _Linear(self.weight[rows], None if self.bias is None else self.bias[rows])


def _scaled(heads: range, head_dim: int) -> range:
    return range(heads.start * head_dim, heads.stop * head_dim)


@dataclass(frozen=True)
class PartLoader:
    architecture: Architecture
    weights: WeightFiles
    kernels: Kernels
    shard: Shard

    def embedding_and_head(self) -> tuple[Matrix, Matrix]:
        names, tied, size = self.architecture.names, self.architecture.tied_head, self.architecture.vocab_size
        modules = [names.embedding, names.head]
        if tied:  # a tied checkpoint may hold either, or both; transformers unties two that differ
            modules = [module for module in modules if f"{module}.weight" in self.weights] or modules
        own = self.shard.part(size)
        tables = [self._table(module, size)[own.start : own.stop] for module in modules]
        if tied and len(tables) == 2 and torch.equal(*tables):
            tables.pop()
        matrices = [self.kernels.matrix([tables.pop(0)]) for _ in range(len(tables))]
        return matrices[0], matrices[-1]

    def positions(self) -> Matrix | None:
        """Only the first rank adds them."""
        module = self.architecture.names.positions
        table = None if module is None else self._table(module, self.architecture.context)
        return None if table is None or self.shard.rank else self.kernels.matrix([table])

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
            qkv=self._matrix([linear.outputs(own) for linear, own in qkv]),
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
            mlp_in=self._matrix([linear.outputs(inner) for linear in mlp_in], gated=len(mlp_in) == 2),
            mlp_out=self._second_of_pair(self._linear(prefix + names.mlp_out, hidden, shape.mlp_size, "mlp"), inner),
        )

    def norm(self, module: str, width: int) -> Norm:
        centered = self.architecture.layer_norm
        weight = self.weights.take(f"{module}.weight", width)
        bias = self.weights.take(f"{module}.bias", width) if centered else None
        return self.kernels.norm(weight, bias, self.architecture.norm_epsilon, centered)

    def _table(self, module: str, rows: int) -> torch.Tensor:
        return self.weights.take(f"{module}.weight", rows, self.architecture.hidden_size)

    def _linear(self, module: str, outputs: int, inputs: int, kind: str) -> _Linear:
        take, name = self.weights.take, f"{module}.weight"
        weight = take(name, inputs, outputs).T if self.architecture.names.transposed else take(name, outputs, inputs)
        return _Linear(weight, take(f"{module}.bias", outputs) if kind in self.architecture.biases else None)

    def _qkv(self, prefix: str) -> list[_Linear]:
        shape, modules = self.architecture, self.architecture.names.qkv
        queries, keys = shape.query_heads * shape.head_dim, shape.kv_heads * shape.head_dim
        if len(modules) == 3:
            sizes = zip(modules, (queries, keys, keys), strict=True)
            return [self._linear(prefix + module, size, shape.hidden_size, "qkv") for module, size in sizes]
        fused = self._linear(prefix + modules[0], queries + 2 * keys, shape.hidden_size, "qkv")
        values = queries + keys
        return [fused.outputs(part) for part in (range(queries), range(queries, values), range(values, values + keys))]

    def _second_of_pair(self, linear: _Linear, own_inputs: range) -> Matrix:
        """A product that writes to the residual stream, from inputs that the ranks computed a part of each."""
        if not self.shard.splits_sums:
            return self._matrix([linear.outputs(self.shard.part(len(linear.weight)))])
        weight = linear.weight[:, own_inputs.start : own_inputs.stop]
        return self._matrix([_Linear(weight, None if self.shard.rank else linear.bias)])

    def _matrix(self, parts: Sequence[_Linear], gated: bool = False) -> Matrix:
        biases = [part.bias for part in parts if part.bias is not None]
        return self.kernels.matrix([part.weight for part in parts], torch.cat(biases) if biases else None, gated)
