"""Gemma 4's per-layer embeddings, which give each layer a small input of its own, and its scale for each layer."""

import sys
from dataclasses import dataclass

from framework_native.kernels.operations import Activation, Rows
from framework_native.models.blocks.block import Block, ForwardPass, LoadedBlock, load_projection
from framework_native.models.linear import Linear
from framework_native.models.loader import Loader

_INPUTS = "per-layer inputs"


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbeddings(Block):
    """Comes first, and leaves the stream as it is. A layer's input mixes a table's row with the projected stream."""

    layers: int
    size: int  # of one layer's input
    stand_in: int  # the token whose row serves for a vector that is given in place of a token
    layer: int = 0
    prefix: str = ""
    norm: str | None = None

    def linears(self, hidden_size: int) -> list[Linear]:
        return [Linear.whole("per_layer_model_projection", self.layers * self.size, hidden_size)]

    def most_ranks(self) -> tuple[int, str]:
        return self.size, "units in a per-layer input"

    def load(self, loader: Loader) -> LoadedBlock:
        model, shard, layers, stand_in = loader.model, loader.shard, self.layers, self.stand_in
        width, tokens = layers * self.size, shard.part(model.vocab_size)
        table = loader.matrix([Linear.whole("embed_tokens_per_layer", model.vocab_size, width).with_outputs(tokens)])
        matrix = loader.matrix([each.with_outputs(shard.part(width)) for each in self.linears(model.hidden_size)])
        # The projection is divided by sqrt(hidden_size), which only the norm's epsilon notices, and the sum by sqrt(2).
        norm = loader.norm("per_layer_projection_norm", self.size, 0.5**0.5, model.norm_epsilon * model.hidden_size)
        scale = loader.constant((self.size / 2) ** 0.5)

        def mix(forward: ForwardPass, hidden: Rows) -> Rows:
            operations = forward.operations
            rows = operations.embed(table, None, tokens.start if shard.ranks > 1 else None, stand_in=stand_in)
            projected = operations.linear(hidden, matrix)
            if shard.ranks > 1:
                rows, projected = operations.all_reduce(rows), operations.all_gather(projected, shard.widths(width))
            forward.kept[_INPUTS] = operations.scale(rows, scale, operations.norm_columns(projected, norm, 0, layers))
            return hidden

        return LoadedBlock(mix, lambda operations, inner, hidden: hidden)


@dataclass(frozen=True, kw_only=True)
class PerLayerInput(Block):
    """projection(activation(gate(x)) * this layer's input)"""

    size: int
    activation: Activation
    norm: str | None = None
    out_norm: str | None = "post_per_layer_input_norm"

    def linears(self, hidden_size: int) -> list[Linear]:
        return [
            Linear.whole(self.module("per_layer_input_gate"), self.size, hidden_size),
            Linear.whole(self.module("per_layer_projection"), hidden_size, self.size),
        ]

    def most_ranks(self) -> tuple[int, str]:
        return self.size, "units in a per-layer input"

    def load(self, loader: Loader) -> LoadedBlock:
        (gate, out), own = self.linears(loader.model.hidden_size), loader.shard.part(self.size)
        matrix, first = loader.matrix([gate.with_outputs(own)]), self.layer * self.size + own.start
        activation = self.activation

        def gated(forward: ForwardPass, hidden: Rows) -> Rows:
            gates = forward.operations.linear(hidden, matrix, activation=activation)
            return forward.operations.multiply(gates, forward.kept[_INPUTS], first)

        return LoadedBlock(gated, self.load_output(loader, load_projection(loader, out, loader.shard.parts(self.size))))


@dataclass(frozen=True, kw_only=True)
class LayerScale(Block):
    """Multiplies the whole stream by one saved value."""

    norm: str | None = None

    def most_ranks(self) -> tuple[int, str]:
        return sys.maxsize, "ranks"  # each does all of it

    def load(self, loader: Loader) -> LoadedBlock:
        scale = loader.vector(self.module("layer_scalar"), (1,), lambda saved: saved)
        return LoadedBlock(
            lambda forward, hidden: hidden, lambda operations, _, hidden: operations.scale(hidden, scale)
        )
