"""The one decoder, for every family and every set of kernels."""

from collections.abc import Iterator, Sequence

import torch

from framework_native.kernels.interface import Correction, Kernels, Matrix, Operations, Rows
from framework_native.models.adapter import Adapter
from framework_native.models.architecture import Architecture
from framework_native.models.parts import PartLoader
from framework_native.models.shard import Shard
from framework_native.models.slots import Slots
from framework_native.models.weights import Weights


class Decoder:
    """One rank's shard of the model. Every rank holds the whole residual stream."""

    def __init__(
        self,
        architecture: Architecture,
        weights: Weights,
        kernels: Kernels,
        shard: Shard,
        only_dtype: torch.dtype | None,
    ) -> None:
        self._slots = Slots(kernels, only_dtype)
        loader, names = PartLoader(architecture, weights, kernels, shard, self._slots), architecture.names
        self._rope = architecture.rope
        self._activation = architecture.activation
        # The largest first, while there is most room for a tensor and its packed copy together.
        self._embedding, self._head = loader.embedding_and_head()
        self._positions = loader.positions()
        self._layers = [loader.layer(index) for index in range(architecture.layers)]
        self._final_norm = loader.norm(names.final_norm, architecture.hidden_size)
        weights.refuse_unread()

        self._shard = shard
        self._first_token = shard.part(architecture.vocab_size).start
        self._logit_widths = shard.widths(architecture.vocab_size)
        self._hidden_widths = shard.widths(architecture.hidden_size)
        self._inner_widths = shard.widths(architecture.mlp_size)
        self._mixed_widths = [len(each.query_heads(architecture)) * architecture.head_dim for each in shard.everyone()]

    def forward(self, operations: Operations) -> Rows:
        hidden = self._embed(operations)
        angles = None if self._rope is None else operations.angles(self._rope)
        for layer in self._layers:
            qkv = operations.linear(hidden, layer.qkv, norm=layer.attention_norm)
            mixed = operations.attention(qkv, angles, layer.attention)
            if layer is self._layers[-1]:  # the cache is written, so only rows that want logits need go on
                mixed, hidden = operations.select(mixed), operations.select(hidden)
            hidden = self._add_product(operations, hidden, mixed, self._mixed_widths, layer.attention_out)
            inner = operations.linear(hidden, layer.mlp_in, norm=layer.mlp_norm, activation=self._activation)
            hidden = self._add_product(operations, hidden, inner, self._inner_widths, layer.mlp_out)
        return hidden

    def logits(self, operations: Operations, hidden: Rows) -> Rows:
        logits = operations.linear(hidden, self._head, norm=self._final_norm)
        return logits if self._shard.ranks == 1 else operations.join(logits, self._logit_widths)

    def states(self, operations: Operations, hidden: Rows) -> Rows:
        return operations.norm(hidden, self._final_norm)

    def update(self, weights: Weights) -> int:
        return self._slots.update(weights)

    def corrections(self, adapter: Adapter) -> Iterator[Correction]:
        return self._slots.corrections(adapter)

    def _embed(self, operations: Operations) -> Rows:
        if self._shard.ranks == 1:
            return operations.embed(self._embedding, self._positions)
        # Exact: one rank has the token, one has the position, and the rest add zeros.
        return operations.total(operations.embed(self._embedding, self._positions, self._first_token))

    def _add_product(
        self, operations: Operations, hidden: Rows, rows: Rows, widths: Sequence[int], matrix: Matrix
    ) -> Rows:
        """hidden + rows @ matrix, where the ranks hold `widths` columns of `rows` each."""
        if self._shard.ranks == 1:
            return operations.linear(rows, matrix, residual=hidden)
        if self._shard.splits_sums:
            return operations.total(operations.linear(rows, matrix), hidden)
        return operations.join(operations.linear(operations.join(rows, widths), matrix), self._hidden_widths, hidden)
