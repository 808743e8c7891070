"""Runs any architecture's blocks on any set of kernels."""

from collections.abc import Iterator

import torch

from framework import InvalidRequestError
from framework_native.kernels.hooks import AfterLayer
from framework_native.kernels.operations import Operations, Rows
from framework_native.kernels.weights import Kernels, LoraDelta
from framework_native.models.adapter import Adapter
from framework_native.models.architecture import Architecture
from framework_native.models.blocks.block import ForwardPass
from framework_native.models.loader import Loader
from framework_native.models.shard import Shard
from framework_native.models.slots import Slots
from framework_native.models.weights import Weights
from framework_native.scheduling.cache_layout import CacheLayout


class Decoder:
    """One rank's shard of the model. Every rank holds the whole residual stream."""

    def __init__(
        self,
        architecture: Architecture,
        weights: Weights,
        kernels: Kernels,
        shard: Shard,
        cache: CacheLayout,
        only_dtype: torch.dtype | None,
    ) -> None:
        self._slots = Slots(kernels, only_dtype)
        loader = Loader(architecture, weights, kernels, shard, self._slots, iter(cache.places))
        self._untied = loader.tie(architecture.tied_tensors())
        # The largest first, while there is most room for a tensor and its packed copy together.
        self._embed = architecture.embedding.load(loader)
        self._head = architecture.head.load(loader)
        self._blocks = [block.load(loader) for block in architecture.blocks]
        self._parallel = [block.parallel for block in architecture.blocks]
        weights.refuse_unread()
        cached = [index for index, block in enumerate(architecture.blocks) if block.cache(shard) is not None]
        self._last_cached = max(cached, default=0)
        last_blocks = {block.layer: index for index, block in enumerate(architecture.blocks) if not block.follows_layer}
        self._layer_ends = {index: layer for layer, index in last_blocks.items()}

    def forward(self, operations: Operations, after_layer: AfterLayer | None = None) -> Rows:
        forward, hidden = ForwardPass(operations), self._embed(operations)
        earlier = hidden
        for index, block in enumerate(self._blocks):
            inner = block.inner(forward, earlier if self._parallel[index] else hidden)
            # Every cache is written, so only rows that want logits need go on, unless a hook may want others.
            if index == self._last_cached and after_layer is None:
                inner, hidden = forward.select(inner, hidden)
            earlier, hidden = hidden, block.output(operations, inner, hidden)
            if after_layer is not None and index in self._layer_ends:
                hidden = after_layer(self._layer_ends[index], hidden)
        return hidden if after_layer is None else operations.select(hidden)

    def logits(self, operations: Operations, hidden: Rows) -> Rows:
        return self._head.logits(operations, hidden)

    def states(self, operations: Operations, hidden: Rows) -> Rows:
        return self._head.states(operations, hidden)

    def update(self, weights: Weights) -> int:
        if sum(name in weights.unread for name in self._untied) == 1:  # a fresh load would tie them again
            raise InvalidRequestError(f"give both {' and '.join(self._untied)}: the checkpoint's differed, though tied")
        return self._slots.update(weights.unread)

    def release(self) -> None:
        self._slots.release()

    def lora_deltas(self, adapter: Adapter) -> Iterator[LoraDelta]:
        return self._slots.lora_deltas(adapter.modules)
