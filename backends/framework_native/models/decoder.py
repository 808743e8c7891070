"""The one decoder, for every family and every set of kernels."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from framework import InvalidRequestError
from framework_native.kernels.operations import Mixture, Operations, Rows
from framework_native.kernels.weights import Kernels, LoraDelta, Matrix, Norm
from framework_native.models.adapter import Adapter
from framework_native.models.architecture import Architecture
from framework_native.models.parts import Layer, PartLoader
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
        self._embedding_scale = architecture.embedding_scale
        self._logit_softcap = architecture.logit_softcap
        self._activation = architecture.activation
        # The largest first, while there is most room for a tensor and its packed copy together.
        self._embedding, self._head = loader.embedding_and_head()
        is_untied = architecture.tied_head and self._head is not self._embedding
        self._untied = [f"{module}.weight" for module in (names.embedding, names.head) if is_untied]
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
        ropes = dict.fromkeys(layer.rope for layer in self._layers)
        angles = {rope: None if rope is None else operations.angles(rope) for rope in ropes}
        for layer in self._layers:
            qkv = operations.linear(hidden, layer.qkv, norm=layer.attention_norm)
            mixed = operations.attention(qkv, angles[layer.rope], layer.attention)
            if layer is self._layers[-1]:  # the cache is written, so only rows that want logits need go on
                mixed, hidden = operations.select(mixed), operations.select(hidden)
            attended = partial(self._add_product, operations, mixed, self._mixed_widths, layer.attention_out)
            hidden = _add_block(operations, hidden, attended, layer.attention_out_norm)
            hidden = _add_block(
                operations, hidden, partial(self._add_mlp, operations, hidden, layer), layer.mlp_out_norm
            )
        return hidden

    def logits(self, operations: Operations, hidden: Rows) -> Rows:
        logits = operations.linear(hidden, self._head, norm=self._final_norm)
        if self._logit_softcap is not None:
            logits = operations.cap(logits, self._logit_softcap)
        return logits if self._shard.ranks == 1 else operations.all_gather(logits, self._logit_widths)

    def states(self, operations: Operations, hidden: Rows) -> Rows:
        return operations.norm(hidden, self._final_norm)

    def update(self, weights: Weights) -> int:
        if sum(name in weights.unread for name in self._untied) == 1:  # a fresh load would tie them again
            raise InvalidRequestError(f"give both {' and '.join(self._untied)}: the checkpoint's differed, though tied")
        return self._slots.update(weights)

    def lora_deltas(self, adapter: Adapter) -> Iterator[LoraDelta]:
        return self._slots.lora_deltas(adapter)

    def _embed(self, operations: Operations) -> Rows:
        if self._shard.ranks == 1:
            return operations.embed(self._embedding, self._positions, None, self._embedding_scale)
        # Exact: one rank has the token, one has the position, and the rest add zeros.
        own = operations.embed(self._embedding, self._positions, self._first_token, self._embedding_scale)
        return operations.all_reduce(own)

    def _add_mlp(self, operations: Operations, rows: Rows, layer: Layer, residual: Rows | None) -> Rows:
        if not isinstance(mlp := layer.mlp, Mixture):
            inner = operations.linear(rows, mlp.first, norm=layer.mlp_norm, activation=self._activation)
            return self._add_product(operations, inner, self._inner_widths, mlp.second, residual)
        results = operations.experts(rows, mlp, layer.mlp_norm, self._activation)
        if self._shard.splits_sums:
            return operations.all_reduce(operations.fold(results, mlp.chosen), residual)
        if self._shard.ranks > 1:  # exact: one rank has each expert's result, and the rest add zeros
            results = operations.all_reduce(results)
        return operations.fold(results, mlp.chosen, residual)

    def _add_product(
        self, operations: Operations, rows: Rows, widths: Sequence[int], matrix: Matrix, residual: Rows | None
    ) -> Rows:
        """rows @ matrix + residual, where the ranks hold `widths` columns of `rows` each."""
        if self._shard.ranks == 1:
            return operations.linear(rows, matrix, residual=residual)
        if self._shard.splits_sums:
            return operations.all_reduce(operations.linear(rows, matrix), residual)
        return operations.all_gather(
            operations.linear(operations.all_gather(rows, widths), matrix), self._hidden_widths, residual
        )


def _add_block(operations: Operations, hidden: Rows, add_to: Callable[[Rows | None], Rows], norm: Norm | None) -> Rows:
    """A block adds its result to `hidden` itself, which saves a pass, unless a norm comes between."""
    return add_to(hidden) if norm is None else operations.norm(add_to(None), norm, hidden)
