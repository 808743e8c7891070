"""The one decoder, for every family and every set of kernels."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from framework_native.kernels.interface import Attention, Kernels, Matrix, Norm, Operations, Rows
from framework_native.models.architecture import Architecture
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


class Decoder:
    def __init__(self, architecture: Architecture, weights: WeightFiles, kernels: Kernels) -> None:
        loader, names = _Loader(architecture, weights, kernels), architecture.names
        self._rope = architecture.rope
        self._activation = architecture.activation
        # The largest first, while there is most room for a tensor and its packed copy together.
        self._embedding, self._head = loader.embedding_and_head()
        self._positions = names.positions and kernels.matrix([loader.table(names.positions, architecture.context)])
        self._layers = [loader.layer(index) for index in range(architecture.layers)]
        self._final_norm = loader.norm(names.final_norm, architecture.hidden_size)
        weights.refuse_unread(names.buffers)

    def forward(self, operations: Operations) -> Rows:
        hidden = operations.embed(self._embedding, self._positions)
        angles = None if self._rope is None else operations.angles(self._rope)
        for layer in self._layers:
            qkv = operations.linear(hidden, layer.qkv, norm=layer.attention_norm)
            mixed = operations.attention(qkv, angles, layer.attention)
            if layer is self._layers[-1]:  # the cache is written, so only rows that want logits need go on
                mixed, hidden = operations.select(mixed), operations.select(hidden)
            hidden = operations.linear(mixed, layer.attention_out, residual=hidden)
            inner = operations.linear(hidden, layer.mlp_in, norm=layer.mlp_norm, activation=self._activation)
            hidden = operations.linear(inner, layer.mlp_out, residual=hidden)
        return hidden

    def logits(self, operations: Operations, hidden: Rows) -> Rows:
        return operations.linear(hidden, self._head, norm=self._final_norm)


@dataclass(frozen=True)
class _Loader:
    architecture: Architecture
    weights: WeightFiles
    kernels: Kernels

    def table(self, module: str, rows: int) -> torch.Tensor:
        return self.weights.take(f"{module}.weight", rows, self.architecture.hidden_size)

    def embedding_and_head(self) -> tuple[Matrix, Matrix]:
        names, tied = self.architecture.names, self.architecture.tied_head
        modules = [names.embedding, names.head]
        if tied:  # a tied checkpoint may hold either, or both; transformers unties two that differ
            modules = [module for module in modules if f"{module}.weight" in self.weights] or modules
        tables = [self.table(module, self.architecture.vocab_size) for module in modules]
        if tied and len(tables) == 2 and torch.equal(*tables):
            tables.pop()
        matrices = [self.kernels.matrix([tables.pop(0)]) for _ in range(len(tables))]
        return matrices[0], matrices[-1]

    def layer(self, index: int) -> Layer:
        shape, names = self.architecture, self.architecture.names
        prefix, hidden, head_dim = names.layer.format(index), shape.hidden_size, shape.head_dim
        queries, keys = shape.query_heads * head_dim, shape.kv_heads * head_dim
        qkv_sizes = [queries, keys, keys] if len(names.qkv) == 3 else [queries + 2 * keys]

        def linear(modules: Sequence[str], outputs: Sequence[int], inputs: int, kind: str) -> Matrix:
            parts, biases = [], []
            for module, size in zip(modules, outputs, strict=True):
                name = f"{prefix}{module}.weight"
                take = self.weights.take
                parts.append(take(name, inputs, size).T if names.transposed else take(name, size, inputs))
                if kind in shape.biases:
                    biases.append(take(f"{prefix}{module}.bias", size))
            gated = kind == "mlp" and len(parts) == 2
            return self.kernels.matrix(parts, torch.cat(biases) if biases else None, gated)

        return Layer(
            attention_norm=self.norm(prefix + names.attention_norm, hidden),
            qkv=linear(names.qkv, qkv_sizes, hidden, "qkv"),
            attention=Attention(
                layer=index,
                query_heads=shape.query_heads,
                scale=shape.attention_scales[index],
                window=shape.windows[index],
                query_norm=names.query_norm and self.norm(prefix + names.query_norm, head_dim),
                key_norm=names.key_norm and self.norm(prefix + names.key_norm, head_dim),
            ),
            attention_out=linear([names.attention_out], [hidden], queries, "attention_out"),
            mlp_norm=self.norm(prefix + names.mlp_norm, hidden),
            mlp_in=linear(names.mlp_in, [shape.mlp_size] * len(names.mlp_in), hidden, "mlp"),
            mlp_out=linear([names.mlp_out], [hidden], shape.mlp_size, "mlp"),
        )

    def norm(self, module: str, width: int) -> Norm:
        centered = self.architecture.layer_norm
        weight = self.weights.take(f"{module}.weight", width)
        bias = self.weights.take(f"{module}.bias", width) if centered else None
        return self.kernels.norm(weight, bias, self.architecture.norm_epsilon, centered)
