"""Which attention runs: xformers wherever it can serve and proves that it works, otherwise our own kernel."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import torch

from framework import UnsupportedError
from framework.backend import one_line
from framework_native.blueprint import Blueprint
from framework_native.kernels.cuda.attention import AttentionKernels, TritonAttention
from framework_native.kernels.cuda.batch import Batch, Buckets, Paging, pack
from framework_native.kernels.cuda.gpu import Gpu, is_out_of_memory
from framework_native.kernels.operations import Attention
from framework_native.models.blocks.attention import SelfAttention
from framework_native.models.shard import Shard
from framework_native.scheduling.cache_layout import CachePlace
from framework_native.scheduling.plan import Chunk, StepPlan

_XFORMERS_HEAD_SIZES = (16, 32, 64, 128, 256)
_MEND = "it needs xformers 0.0.35 and Triton 3.6 to 3.8, which `pip install '.[gpu]'` in the project's folder installs"
_TRIAL_KEYS = 300  # enough for xformers to split them
_TRIAL_TOLERANCE = 0.05


class _Heads(NamedTuple):
    """Of one layer, on one rank."""

    queries: int
    kv: int
    size: int


def choose_attention(
    blueprint: Blueprint, gpu: Gpu, shard: Shard, dtype: torch.dtype
) -> tuple[AttentionKernels, list[str]]:
    """Returns the kernels, and a warning if they are not the ones that the options lead a user to expect."""
    options, block_size = blueprint.options, blueprint.block_size
    layers = [block for block in blueprint.architecture.blocks if isinstance(block, SelfAttention)]
    own = TritonAttention(block_size, options.batch_invariant)
    if options.kernels == "triton" or (options.batch_invariant and options.kernels == "auto") or not layers:
        return own, []
    kinds = sorted({_Heads(len(shard.query_heads(each)), len(shard.kv_heads(each)), each.head_dim) for each in layers})
    failures = filter(None, (_trial_failure(gpu, block_size, heads, dtype) for heads in kinds))
    if (obstacle := _obstacle(blueprint, layers, dtype) or next(failures, None)) is None:
        width = max(heads.kv * heads.size for heads in kinds)
        return _xformers(gpu, block_size, max(blueprint.context, blueprint.max_tokens), width, dtype), []
    if options.kernels == "xformers":
        raise UnsupportedError(f"kernels=xformers cannot run here: {obstacle}")
    return own, [f"attention runs on the engine's own Triton kernel: {obstacle}. kernels=triton silences this"]


def _xformers(gpu: Gpu, block_size: int, capacity: int, width: int, dtype: torch.dtype) -> AttentionKernels:
    def is_true(record: logging.LogRecord) -> bool:  # it says that attention needs its library, which it does not
        return "can't load C++/CUDA extensions" not in record.getMessage()

    logging.getLogger("xformers").addFilter(is_true)
    try:
        from framework_native.kernels.cuda.xformers_attention import XformersAttention
    finally:
        logging.getLogger("xformers").removeFilter(is_true)
    return XformersAttention(block_size, capacity, width, gpu.device, dtype)


def _obstacle(blueprint: Blueprint, layers: Sequence[SelfAttention], dtype: torch.dtype) -> str | None:
    if blueprint.options.batch_invariant:
        return "xformers' results vary with the batch, and batch_invariant=True forbids that"
    if dtype == torch.float32:
        return "xformers needs dtype=bfloat16 or float16"
    for layer in layers:
        if layer.softcap is not None:
            return "xformers cannot cap attention scores"
        if layer.sinks is not None:
            return "xformers has no attention sinks"
        if layer.head_dim not in _XFORMERS_HEAD_SIZES:
            return f"xformers has no kernel for heads of size {layer.head_dim}"
    if blueprint.block_size % 16:
        return "xformers needs a block_size that is a multiple of 16"
    return None


def _trial_failure(gpu: Gpu, block_size: int, heads: _Heads, dtype: torch.dtype) -> str | None:
    """Runs a mixed step on both. Several releases of xformers and Triton import well and then cannot attend."""
    generator = torch.Generator().manual_seed(0)

    def noise(rows: int, count: int) -> torch.Tensor:
        values = torch.randn(rows, count, heads.size, generator=generator, dtype=torch.float32, device="cpu")
        return values.to(gpu.device, dtype)

    blocks = list(reversed(range(-(-_TRIAL_KEYS // block_size))))
    plan = StepPlan([Chunk(_TRIAL_KEYS - 1, [0], [blocks]), Chunk(3, [0] * 4, [blocks])])
    layout, packed = pack(plan, Buckets([1], [len(blocks)]), Paging(block_size))
    batch = Batch.within(gpu.upload(packed), layout).paged[0]
    keys, values = (noise(len(blocks) * block_size, heads.kv) for _ in range(2))
    attention = Attention(cache=CachePlace(0, 0), query_heads=heads.queries, scale=2 * heads.size**-0.5)
    arguments = noise(layout.rows, heads.queries), keys, values, attention

    expected = TritonAttention(block_size, False).for_step(batch)(*arguments)
    try:
        actual = _xformers(gpu, block_size, _TRIAL_KEYS, heads.kv * heads.size, dtype).for_step(batch)(*arguments)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"xformers does not work ({one_line(error)}); {_MEND}"
    if not torch.allclose(actual, expected, atol=_TRIAL_TOLERANCE, rtol=0):
        return "xformers gave another result than that kernel in a trial"
    return None
