"""What goes into loading a model's runner, and what comes back. Both cross to other processes."""

from dataclasses import dataclass, field

import torch

from framework_native.models.architecture import Architecture
from framework_native.models.blocks.attention import SelfAttention
from framework_native.models.shard import Shard
from framework_native.models.weights import Weights
from framework_native.options import NativeOptions
from framework_native.scheduling.cache_layout import CacheLayout


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    name: str
    architecture: Architecture
    weights: Weights
    options: NativeOptions
    context: int
    gpu: int | None  # the first rank's; None on the CPU
    draft_bytes: int = 0  # what a draft model has already taken of the engine's share of the GPU

    @property
    def block_size(self) -> int:
        """xformers reads 64 keys at a time, or a block's if that is fewer."""
        return self.options.block_size or (16 if self.gpu is None else 64)

    @property
    def max_tokens(self) -> int:
        return self.options.max_num_batched_tokens or (512 if self.gpu is None else 8192)

    @property
    def image_span(self) -> int:
        """The most image tokens that attend to each other in both directions."""
        blocks = self.architecture.blocks if self.architecture.takes_images else ()
        return max((each.image_span for each in blocks if isinstance(each, SelfAttention)), default=0)

    @property
    def max_rows(self) -> int:
        """Of a step, which passes its token budget rather than end inside a bidirectional image."""
        return self.max_tokens + self.image_span

    def only_dtype(self, resolved: torch.dtype) -> torch.dtype | None:
        """The one dtype that new matrices may have, where others would be rounded without the user having asked."""
        return resolved if self.options.dtype == "auto" and resolved != torch.float32 else None

    def cache_layout(self, shard: Shard, dtype: torch.dtype) -> CacheLayout:
        """With no blocks yet. `dtype` is that of keys and values."""
        specs = [self.architecture.cache_specs(each, self.context) for each in shard.everyone()]
        return CacheLayout.of(specs, self.block_size, dtype.itemsize, shard.rank)


@dataclass(frozen=True, kw_only=True)
class Loaded:
    dtype: torch.dtype
    kernels: str
    threads: int | None
    batch_invariant: bool
    cache: CacheLayout  # the first rank's; the ranks' blocks have the same numbers
    unit_bytes: int  # of the cache, over all ranks
    weight_bytes: int  # of the whole model
    details: dict[str, object] = field(default_factory=dict)  # more for `info`
    warnings: list[str] = field(default_factory=list)
