"""The KV cache on a GPU: [layer, key or value, block, position, head, size]."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from framework_native.kernels.runner import CacheShape

_COPIED_AT_ONCE = 4096


def new_cache(shape: CacheShape, blocks: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    size = (shape.layers, 2, blocks, shape.block_size, shape.kv_heads, shape.head_dim)
    return torch.empty(size, dtype=dtype, device=device)


def copy_block(cache: Tensor, source: int, target: int) -> None:
    """One launch. torch would take dozens, since a block's layers lie too far apart for 32-bit offsets."""
    layers, _, blocks = cache.shape[:3]
    size = cache.stride(2)
    _copy_block[triton.cdiv(size, _COPIED_AT_ONCE), 2 * layers](cache, blocks, source, target, size, _COPIED_AT_ONCE)


@triton.jit(do_not_specialize=["blocks", "source", "target"])
def _copy_block(
    cache: tl.tensor, blocks: tl.tensor, source: tl.tensor, target: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr
) -> None:
    places = tl.program_id(0) * TILE + tl.arange(0, TILE)
    first_block = tl.program_id(1).to(tl.int64) * blocks
    copied = tl.load(cache + (first_block + source) * SIZE + places, mask=places < SIZE)
    tl.store(cache + (first_block + target) * SIZE + places, copied, mask=places < SIZE)
