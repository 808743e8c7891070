"""Attention in one Triton kernel, for any head size, block size and dtype, with windows and capped scores.

Keys are taken in tiles at fixed positions, and a tile that a query cannot see changes none of its bits. So with one
tile shape a token's result is the same in any chunk and any batch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from framework_native.kernels.cuda.batch import Batch, Chunks
from framework_native.kernels.operations import Attention

# From queries [row, head, size] and a layer's keys and values [slot, head, size], to the shape of the queries.
Attend: TypeAlias = Callable[[Tensor, Tensor, Tensor, Attention], Tensor]

_TILE_BYTES = 16384  # of keys; with values, queries and a second stage, this fits the smallest shared memory
_SMALLEST_TILE = 16


class AttentionKernels(Protocol):
    @property
    def name(self) -> str: ...

    def for_step(self, batch: Batch) -> Attend:
        """What all the layers of a step share is prepared once."""


@dataclass(frozen=True)
class TritonAttention:
    block_size: int
    batch_invariant: bool
    name = "triton"

    def for_step(self, batch: Batch) -> Attend:
        def attend(queries: Tensor, keys: Tensor, values: Tensor, attention: Attention) -> Tensor:
            mixed, layout = torch.empty_like(queries), batch.layout
            if layout.singles:
                self._launch(queries, keys, values, mixed, attention, batch.singles, 1)
            if layout.spans:
                longest = max(span.tokens for span in layout.spans)
                self._launch(queries, keys, values, mixed, attention, batch.spans, longest)
            return mixed

        return attend

    def _launch(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        mixed: Tensor,
        attention: Attention,
        chunks: Chunks,
        most_tokens: int,
    ) -> None:
        _, kv_heads, size = keys.shape
        group, size_block = attention.query_heads // kv_heads, max(_SMALLEST_TILE, triton.next_power_of_2(size))
        tile_keys = max(_SMALLEST_TILE, min(64, _TILE_BYTES // (size_block * keys.itemsize)))
        tile_queries = tile_keys if self.batch_invariant or most_tokens > 1 else _SMALLEST_TILE
        _attend[triton.cdiv(most_tokens * group, tile_queries), kv_heads, len(chunks.lengths)](
            queries,
            keys,
            values,
            mixed,
            *chunks,
            chunks.tables.shape[1],
            attention.scale,
            attention.window,
            attention.softcap,
            self.block_size,
            kv_heads,
            group,
            size,
            size_block,
            tile_queries,
            tile_keys,
            num_stages=2,
        )


@triton.jit(do_not_specialize=["table_width"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    mixed: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    tables: tl.tensor,
    table_width: tl.tensor,
    scale: tl.float32,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    # A query is a token and one of the heads that share this KV head, so they all read its keys together.
    first_query, kv_head, chunk = tl.program_id(0) * TILE_QUERIES, tl.program_id(1), tl.program_id(2)
    first_row = tl.load(starts + chunk)
    count = tl.load(starts + chunk + 1) - first_row
    if first_query >= count * GROUP:
        return
    first_position = tl.load(lengths + chunk) - count
    own = first_query + tl.arange(0, TILE_QUERIES)[:, None]
    tokens, columns = own // GROUP, tl.arange(0, SIZE_BLOCK)[None, :]
    places = (((first_row + tokens).to(tl.int64) * KV_HEADS + kv_head) * GROUP + own % GROUP) * SIZE + columns
    inside = (tokens < count) & (columns < SIZE)
    query = tl.load(queries + places, mask=inside, other=0.0)

    end = first_position + tl.minimum(count, (first_query + TILE_QUERIES - 1) // GROUP + 1)
    begin = 0
    if WINDOW is not None:
        begin = tl.maximum(first_position + first_query // GROUP + 1 - WINDOW, 0) // TILE_KEYS * TILE_KEYS
    table = tables + chunk.to(tl.int64) * table_width
    highest = tl.full([TILE_QUERIES, 1], -3e38, tl.float32)  # finite, so that an unseen tile fades by exactly 1
    mass = tl.zeros([TILE_QUERIES, 1], tl.float32)
    sums = tl.zeros([TILE_QUERIES, SIZE_BLOCK], tl.float32)
    for first_key in range(begin, end, TILE_KEYS):
        positions = first_key + tl.arange(0, TILE_KEYS)
        blocks = tl.load(table + positions // BLOCK_SIZE, mask=positions < end, other=0).to(tl.int64)
        cached = ((blocks * BLOCK_SIZE + positions % BLOCK_SIZE) * KV_HEADS + kv_head)[:, None] * SIZE + columns
        written = (positions < end)[:, None] & (columns < SIZE)
        key = tl.load(keys + cached, mask=written, other=0.0)
        value = tl.load(values + cached, mask=written, other=0.0)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if SOFTCAP is not None:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
        distances = first_position + tokens - positions[None, :]
        seen = distances >= 0
        if WINDOW is not None:
            seen = seen & (distances < WINDOW)
        scores = tl.where(seen, scores, float("-inf"))

        new_highest = tl.maximum(highest, tl.max(scores, axis=1, keep_dims=True))
        weights, fade = tl.exp(scores - new_highest), tl.exp(highest - new_highest)
        mass = mass * fade + tl.sum(weights, axis=1, keep_dims=True)
        sums = tl.dot(weights.to(value.dtype), value, sums * fade, input_precision="ieee")
        highest = new_highest
    tl.store(mixed + places, sums / mass, mask=inside)
