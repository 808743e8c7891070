"""The caches on a GPU, in one buffer. A paged group's block is [layer, key or value, position, head, size]."""

import torch
from torch import Tensor

from framework_native.kernels.cuda.batch import Paging
from framework_native.scheduling.cache_layout import CacheLayout, CachePlace, GroupLayout, Paged
from framework_native.scheduling.plan import BlockCopy


def slot_bytes(spec: Paged, dtype: torch.dtype) -> int:
    """Of one token's keys in one layer."""
    return spec.kv_heads * spec.head_dim * dtype.itemsize


def paging_of(layout: CacheLayout, dtype: torch.dtype) -> Paging:
    def pages(group: GroupLayout) -> int | None:
        spec = group.spec
        return layout.unit_bytes // (layout.block_size * slot_bytes(spec, dtype)) if isinstance(spec, Paged) else None

    return Paging(layout.block_size, tuple(map(pages, layout.groups)))


class Cache:
    def __init__(self, layout: CacheLayout, dtype: torch.dtype, device: torch.device) -> None:
        self._layout = layout
        self.block_size = layout.block_size
        self._buffer = torch.empty(layout.total_bytes // dtype.itemsize, dtype=dtype, device=device).view(torch.uint8)
        # To attention, a layer's keys are an array of slots of which it uses some: the rest are other layers'.
        self.keys_and_values: dict[CachePlace, tuple[Tensor, Tensor]] = {}
        self.states: dict[CachePlace, Tensor] = {}  # each from its place in block 0 on
        self.state_stride = layout.unit_bytes // torch.float32.itemsize
        for place in layout.places:
            spec, layers, *_ = layout.groups[place.group]
            if isinstance(spec, Paged):
                slots = self._buffer.view(dtype).view(-1, spec.kv_heads, spec.head_dim)
                count, first = len(slots) - (2 * layers - 1) * layout.block_size, 2 * place.layer * layout.block_size
                self.keys_and_values[place] = slots[first:][:count], slots[first + layout.block_size :][:count]
            else:
                self.states[place] = self._buffer.view(torch.float32)[place.layer * spec.size :]

    def copy_block(self, copy: BlockCopy) -> None:
        group, *blocks = copy
        size = self._layout.groups[group].block_bytes
        source, target = (self._buffer.narrow(0, block * self._layout.unit_bytes, size) for block in blocks)
        target.copy_(source)
