"""Loads one rank's weights and KV pool. Without tensor parallelism that is the whole model."""

from framework.backend import available_memory, require_memory
from framework_native.blueprint import Blueprint, Loaded
from framework_native.kernels.choice import choose_kernels
from framework_native.kernels.runner import HostKernels, Runner
from framework_native.models.decoder import Decoder
from framework_native.models.shard import Shard
from framework_native.parallel import collectives

_DEFAULT_POOL_BYTES = 4 << 30


def load_rank(blueprint: Blueprint, rank: int = 0) -> tuple[Runner, Loaded]:
    if blueprint.gpu is None:
        return load_on_cpu(blueprint, Shard(rank, blueprint.options.tensor_parallel_size))
    from framework_native.kernels.cuda.loading import load_on_gpu

    return load_on_gpu(blueprint, rank, blueprint.gpu + rank)


def load_on_cpu(blueprint: Blueprint, shard: Shard, kernels: HostKernels | None = None) -> tuple[Runner, Loaded]:
    weights = blueprint.weights
    kernels = kernels or choose_kernels(blueprint.options, weights.matrix_dtypes)
    # The ranks share one memory, so each checks for all, before any has taken its part.
    weight_bytes = weights.size(kernels.bytes_per_weight)
    require_memory(weight_bytes, f"the weights of {blueprint.name}", "choose a smaller model")
    block_bytes = [blueprint.cache_shape(each).block_bytes(kernels.dtype) for each in shard.everyone()]
    blocks = _pool_blocks(blueprint, sum(block_bytes), weight_bytes)
    if shard.ranks > 1:
        blocks = collectives.all_reduce_min(blocks)

    decoder = Decoder(blueprint.architecture, weights, kernels, shard, blueprint.only_dtype(kernels.dtype))
    return kernels.runner(decoder, blueprint.cache_shape(shard), blocks, blueprint.max_tokens), Loaded(
        dtype=kernels.dtype,
        kernels=kernels.name,
        threads=kernels.threads,
        batch_invariant=kernels.batch_invariant,
        blocks=blocks,
        block_bytes=block_bytes[shard.rank],
        weight_bytes=weight_bytes,
    )


def _pool_blocks(blueprint: Blueprint, block_bytes: int, weight_bytes: int) -> int:
    """By default 4 GiB or one full context, whichever is more, within half the memory that the weights leave."""
    blocks = blueprint.options.num_blocks
    if blocks is None:
        one_context = -(-blueprint.context // blueprint.block_size)
        wanted = max(_DEFAULT_POOL_BYTES // block_bytes, one_context)
        blocks = max(1, min(wanted, (available_memory() - weight_bytes) // 2 // block_bytes))
    require_memory(weight_bytes + blocks * block_bytes, f"the weights and {blocks} KV blocks", "lower num_blocks")
    return blocks
