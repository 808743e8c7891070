"""Loads one rank's weights and KV pool. Without tensor parallelism that is the whole model."""

from dataclasses import replace

from framework.backend import available_memory, require_memory
from framework_native.blueprint import Blueprint, Loaded
from framework_native.kernels.choice import choose_kernels
from framework_native.kernels.runner import HostKernels, Runner
from framework_native.models.decoder import Decoder
from framework_native.models.shard import Shard
from framework_native.parallel import collectives
from framework_native.scheduling.cache_layout import CacheLayout

_DEFAULT_POOL_BYTES = 4 << 30


def load_rank(blueprint: Blueprint, rank: int = 0) -> tuple[Runner, Loaded]:
    if blueprint.gpu is None:
        return load_on_cpu(blueprint, Shard(rank, blueprint.options.tensor_parallel_size))
    from framework_native.kernels.cuda.loading import load_on_gpu

    return load_on_gpu(blueprint, rank, blueprint.gpu + rank)


def load_on_cpu(blueprint: Blueprint, shard: Shard, kernels: HostKernels | None = None) -> tuple[Runner, Loaded]:
    weights = blueprint.weights
    kernels = kernels or choose_kernels(blueprint.options, weights.unquantised_dtypes)
    # The ranks share one memory, so each checks for all, before any has taken its part.
    weight_bytes = weights.size(kernels.bytes_per_weight, kernels.keeps_packed)
    require_memory(weight_bytes, f"the weights of {blueprint.name}", "choose a smaller model")
    layouts = [blueprint.cache_layout(each, kernels.dtype) for each in shard.everyone()]
    blocks = _pool_blocks(
        blueprint, replace(layouts[0], unit_bytes=sum(each.unit_bytes for each in layouts)), weight_bytes
    )
    cache = layouts[shard.rank].with_blocks(collectives.all_reduce_min(blocks) if shard.ranks > 1 else blocks)

    decoder = Decoder(blueprint.architecture, weights, kernels, shard, cache, blueprint.only_dtype(kernels.dtype))
    return kernels.runner(decoder, cache, blueprint.max_rows), Loaded(
        dtype=kernels.dtype,
        kernels=kernels.name,
        threads=kernels.threads,
        batch_invariant=kernels.batch_invariant,
        cache=cache,
        unit_bytes=cache.unit_bytes,
        weight_bytes=weight_bytes,
    )


def _pool_blocks(blueprint: Blueprint, cache: CacheLayout, weight_bytes: int) -> int:
    """By default 4 GiB or one full context, whichever is more, within half the memory that the weights leave."""
    blocks = blueprint.options.num_blocks
    if blocks is None:
        wanted = max(cache.blocks_within(_DEFAULT_POOL_BYTES), cache.blocks_for(1, blueprint.context))
        blocks = max(1, min(wanted, cache.blocks_within((available_memory() - weight_bytes) // 2)))
    needed = weight_bytes + cache.with_blocks(blocks).total_bytes
    require_memory(needed, f"the weights and {blocks} KV blocks", "lower num_blocks")
    return blocks
