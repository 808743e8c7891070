"""Paged attention in Triton, for any head size, block size and dtype, with windows, softcap, sinks and latents.

Keys are taken in spans of absolute positions. Each span yields its own maximum, mass and sums, and spans merge in
order; keys that a query cannot see change none of its bits. So a token's result is the same in any chunk and batch,
whether one program merges the spans as it goes, or several write them out for `_merge_partials`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from framework_native.kernels.cuda.batch import Chunks, PagedBatch
from framework_native.kernels.operations import Attention

# From queries [row, head, size] and a layer's keys and values [slot, head, size], to the shape of the queries.
Attend: TypeAlias = Callable[[Tensor, Tensor, Tensor, Attention], Tensor]

SPAN = tl.constexpr(256)
_LOWEST = tl.constexpr(-3e38)  # finite, so that unseen keys fade the rest by exactly 1
_LOG2_E = tl.constexpr(1.4426950408889634)
_STATISTICS = tl.constexpr(4)  # floats after a partial's sums: its maximum and mass, padded to 16 bytes
_MERGED_AT_ONCE = tl.constexpr(8)
_TILE_BYTES = 16384  # of keys; with values, queries and a second buffer, this fits the smallest shared memory
_SMALLEST_TILE = 16


class AttentionKernels(Protocol):
    @property
    def name(self) -> str: ...

    def for_step(self, batch: PagedBatch) -> Attend:
        """What all the layers of a step share is prepared once."""


@dataclass(frozen=True)
class Splitting:
    """How a launch divides sequences among programs. It changes no bit."""

    wanted_programs: int = 1024  # a few for each multiprocessor, since sequences differ in length
    most_tokens: int = 16  # a longer chunk has enough tiles of queries, and too many partials to write
    workspace_bytes: int = 64 << 20  # spans that find no room here are merged into the first partial


@dataclass(frozen=True)
class TritonAttention:
    block_size: int
    batch_invariant: bool
    splitting: Splitting = Splitting()
    name = "triton"

    def for_step(self, batch: PagedBatch) -> Attend:
        layout = batch.layout
        longest = max((prefill.tokens for prefill in layout.prefills), default=0)

        def attend(queries: Tensor, keys: Tensor, values: Tensor, attention: Attention) -> Tensor:
            output = queries.new_empty(*queries.shape[:2], attention.latent or queries.shape[2])
            seen_until = batch.seen_until if attention.bidirectional else None
            if layout.decodes:
                self._launch(queries, keys, values, output, attention, batch.decodes, 1, seen_until)
            if longest:
                self._launch(queries, keys, values, output, attention, batch.prefills, longest, seen_until)
            return output

        return attend

    def _launch(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        output: Tensor,
        attention: Attention,
        chunks: Chunks,
        most_tokens: int,
        seen_until: Tensor | None,
    ) -> None:
        kv_heads, size, (count, table_width) = keys.shape[1], output.shape[2], chunks.tables.shape
        rotary = queries.shape[2] - size  # what a latent's key has more than its value
        heads, size_block = attention.query_heads, max(_SMALLEST_TILE, triton.next_power_of_2(size))
        tile_keys = max(_SMALLEST_TILE, min(64, _TILE_BYTES // (size_block * keys.itemsize)))
        # The tile's shape decides the order of a row's sum, so batch invariance keeps to one compiled kernel.
        tile_queries = tile_keys if self.batch_invariant or most_tokens > 1 else _SMALLEST_TILE
        tiles = triton.cdiv(most_tokens * heads // kv_heads, tile_queries)

        floats = count * most_tokens * heads * (size + _STATISTICS.value)  # in one partial for every query
        spans = triton.cdiv(table_width * self.block_size, SPAN.value)
        if attention.window is not None:
            spans = min(spans, triton.cdiv(attention.window + most_tokens, SPAN.value) + 1)
        most_partials = min(spans, self.splitting.workspace_bytes // (4 * floats))
        splits = min(most_partials, self.splitting.wanted_programs // (tiles * kv_heads * count))
        if splits < 2 or most_tokens > self.splitting.most_tokens:
            splits = most_partials = floats = 1
        partials = queries.new_empty(most_partials * floats, dtype=torch.float32)

        shared = output, attention.sinks, partials, chunks.starts, chunks.lengths, most_tokens, most_partials
        sizes = {"WINDOW": attention.window, "SIZE": size, "SIZE_BLOCK": size_block}
        _attend[tiles * splits, kv_heads, count](
            *shared,
            queries,
            keys,
            values,
            seen_until,
            chunks.tables,
            table_width,
            splits,
            attention.scale,
            SOFTCAP=attention.softcap,
            BLOCK_SIZE=self.block_size,
            KV_HEADS=kv_heads,
            GROUP=heads // kv_heads,
            TILE_QUERIES=tile_queries,
            TILE_KEYS=tile_keys,
            ROTARY=rotary,
            ROTARY_BLOCK=max(_SMALLEST_TILE, triton.next_power_of_2(rotary)),
            # The block table takes one stage. The widest heads have no room in shared memory for a second buffer.
            num_stages=3 if tile_keys * size_block * keys.itemsize <= _TILE_BYTES else 1,
            **sizes,
        )
        if splits > 1:
            _merge_partials[most_tokens * heads, count](*shared, HEADS=heads, num_warps=1, **sizes)


@triton.jit(do_not_specialize=["most_tokens", "most_partials", "table_width", "splits"])
def _attend(
    output: tl.tensor,
    sinks: tl.tensor,
    partials: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    most_tokens: tl.tensor,
    most_partials: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    seen_until: tl.tensor,
    tables: tl.tensor,
    table_width: tl.tensor,
    splits: tl.tensor,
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
    ROTARY: tl.constexpr,
    ROTARY_BLOCK: tl.constexpr,
) -> None:
    # A query is a token and one of the heads that share this KV head, so they all read its keys together.
    # The last queries have the most keys, and start first.
    first_query = (tl.num_programs(0) - 1 - tl.program_id(0)) // splits * TILE_QUERIES
    split, kv_head, chunk = tl.program_id(0) % splits, tl.program_id(1), tl.program_id(2)
    first_row = tl.load(starts + chunk)
    count = tl.load(starts + chunk + 1) - first_row
    first_position = tl.load(lengths + chunk) - count
    first_span, used_partials = _partials_of(first_position, count, most_partials, WINDOW)
    if (first_query >= count * GROUP) | (split >= used_partials):
        return
    own = first_query + tl.arange(0, TILE_QUERIES)[:, None]
    tokens, heads, columns = own // GROUP, kv_head * GROUP + own % GROUP, tl.arange(0, SIZE_BLOCK)[None, :]
    numbers = (first_row + tokens).to(tl.int64) * KV_HEADS * GROUP + heads
    places, inside = numbers * SIZE + columns, (tokens < count) & (columns < SIZE)
    query = tl.load(queries + numbers * (SIZE + ROTARY) + columns, mask=inside, other=0.0)
    if ROTARY:
        turned = SIZE + tl.arange(0, ROTARY_BLOCK)[None, :]
        is_turned = turned < SIZE + ROTARY
        turned_query = tl.load(
            queries + numbers * (SIZE + ROTARY) + turned, mask=(tokens < count) & is_turned, other=0.0
        )

    # Nothing before `begin` is read: those blocks may have gone to another sequence.
    begin = _window_start(first_position + first_query // GROUP, WINDOW)
    end = first_position + tl.minimum(count, (first_query + TILE_QUERIES - 1) // GROUP + 1)
    if seen_until is not None:
        image_ends = tl.load(seen_until + first_row + tokens, mask=tokens < count, other=0)
        end = tl.maximum(end, tl.max(image_ends))
    table = tables + chunk.to(tl.int64) * table_width
    for partial in range(split, used_partials, splits):
        start = tl.maximum(begin // TILE_KEYS * TILE_KEYS, tl.where(partial > 0, (first_span + partial) * SPAN, 0))
        stop = tl.minimum(end, (first_span + partial + 1) * SPAN)
        merged_highest, merged_mass, merged_sums = _no_keys(TILE_QUERIES, SIZE_BLOCK)
        highest, mass, sums = _no_keys(TILE_QUERIES, SIZE_BLOCK)
        for first_key in range(start, stop, TILE_KEYS):
            positions = first_key + tl.arange(0, TILE_KEYS)
            needed = (positions >= begin) & (positions < end)
            if BLOCK_SIZE % TILE_KEYS == 0:
                blocks = tl.load(table + first_key // BLOCK_SIZE)
            else:
                blocks = tl.load(table + positions // BLOCK_SIZE, mask=needed, other=0)
            slots = blocks.to(tl.int64) * BLOCK_SIZE + positions % BLOCK_SIZE
            if ROTARY:  # a block's latents lie one after another, where its keys and values would
                latents = keys + ((slots + positions % BLOCK_SIZE) * ((SIZE + ROTARY) // 2))[:, None]
                value = tl.load(latents + columns, mask=needed[:, None] & (columns < SIZE), other=0.0)
                key = tl.load(latents + turned, mask=needed[:, None] & is_turned, other=0.0)
                scores = tl.dot(turned_query, tl.trans(key), input_precision="ieee")
                scores = tl.dot(query, tl.trans(value), scores, input_precision="ieee")
            else:
                cached = (slots * KV_HEADS + kv_head)[:, None] * SIZE + columns
                key = tl.load(keys + cached, mask=needed[:, None] & (columns < SIZE), other=0.0)
                value = tl.load(values + cached, mask=needed[:, None] & (columns < SIZE), other=0.0)
                scores = tl.dot(query, tl.trans(key), input_precision="ieee")
            if SOFTCAP is None:
                scores *= scale * _LOG2_E
            else:
                scores = SOFTCAP * _LOG2_E * (2 * tl.sigmoid(scores * (scale * (2 / SOFTCAP))) - 1)
            distances = first_position + tokens - positions[None, :]
            seen = distances >= 0
            if seen_until is not None:
                seen = seen | (positions[None, :] < image_ends)
            if WINDOW is not None:
                seen = seen & (distances < WINDOW)
            scores = tl.where(seen, scores, float("-inf"))

            new_highest = tl.maximum(highest, tl.max(scores, axis=1, keep_dims=True))
            weights, fade = tl.exp2(scores - new_highest), tl.exp2(highest - new_highest)
            mass = mass * fade + tl.sum(weights, axis=1, keep_dims=True)
            sums = tl.dot(weights.to(value.dtype), value, sums * fade, input_precision="ieee")
            highest = new_highest
            # Within the loop over keys, since a loop for each span would drain the pipeline of loads.
            if first_key + TILE_KEYS >= tl.minimum(stop, (first_key // SPAN + 1) * SPAN):
                merged_highest, merged_mass, merged_sums = _merged(
                    merged_highest, merged_mass, merged_sums, highest, mass, sums
                )
                highest, mass, sums = _no_keys(TILE_QUERIES, SIZE_BLOCK)

        if splits == 1:
            tl.store(output + places, _averaged(merged_highest, merged_mass, merged_sums, sinks, heads), mask=inside)
        else:
            index = ((chunk * most_tokens + tokens) * KV_HEADS * GROUP + heads) * most_partials + partial
            target = partials + index * (SIZE + _STATISTICS)
            tl.store(target + columns, merged_sums, mask=inside)
            tl.store(target + SIZE, merged_highest, mask=tokens < count)
            tl.store(target + SIZE + 1, merged_mass, mask=tokens < count)


@triton.jit(do_not_specialize=["most_tokens", "most_partials"])
def _merge_partials(
    output: tl.tensor,
    sinks: tl.tensor,
    partials: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    most_tokens: tl.tensor,
    most_partials: tl.tensor,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
) -> None:
    query, chunk, columns = tl.program_id(0), tl.program_id(1), tl.arange(0, SIZE_BLOCK)[None, :]
    first_row = tl.load(starts + chunk)
    count = tl.load(starts + chunk + 1) - first_row
    if query >= count * HEADS:
        return
    _, used_partials = _partials_of(tl.load(lengths + chunk) - count, count, most_partials, WINDOW)
    partials += (chunk * most_tokens * HEADS + query) * most_partials * (SIZE + _STATISTICS)
    highest, mass, sums = _no_keys(1, SIZE_BLOCK)
    for first in range(0, used_partials, _MERGED_AT_ONCE):
        for offset in tl.static_range(_MERGED_AT_ONCE):  # so that their loads overlap
            source, exists = partials + (first + offset) * (SIZE + _STATISTICS), first + offset < used_partials
            highest, mass, sums = _merged(
                highest,
                mass,
                sums,
                tl.load(source + SIZE, mask=exists, other=_LOWEST),
                tl.load(source + SIZE + 1, mask=exists, other=0.0),
                tl.load(source + columns, mask=(columns < SIZE) & exists, other=0.0),
            )
    result = _averaged(highest, mass, sums, sinks, query % HEADS)
    tl.store(output + (first_row.to(tl.int64) * HEADS + query) * SIZE + columns, result, mask=columns < SIZE)


@triton.jit
def _averaged(highest: tl.tensor, mass: tl.tensor, sums: tl.tensor, sinks: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """A sink is a last span with no value. Its fma keeps the compiler from fusing the multiplication elsewhere."""
    if sinks is not None:
        _, mass, sums = _merged(highest, mass, sums, tl.fma(tl.load(sinks + heads), _LOG2_E, 0.0), 1.0, 0.0)
    return sums / mass


@triton.jit
def _window_start(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return 0 * position if WINDOW is None else tl.maximum(position + 1 - WINDOW, 0)


@triton.jit
def _partials_of(
    first_position: tl.tensor, count: tl.tensor, most: tl.tensor, WINDOW: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The span that a chunk's first partial ends with, and how many partials it has. Each later one is one span."""
    spans = tl.cdiv(first_position + count, SPAN)
    used = tl.minimum(spans - _window_start(first_position, WINDOW) // SPAN, most)
    return spans - used, used


@triton.jit
def _no_keys(QUERIES: tl.constexpr, SIZE_BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    highest = tl.full([QUERIES, 1], _LOWEST, tl.float32)
    return highest, tl.full([QUERIES, 1], 0, tl.float32), tl.full([QUERIES, SIZE_BLOCK], 0, tl.float32)


@triton.jit
def _merged(
    highest: tl.tensor,
    mass: tl.tensor,
    sums: tl.tensor,
    next_highest: tl.tensor,
    next_mass: tl.tensor,
    next_sums: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each fma is explicit: left to the compiler, two kernels might fuse different multiplications."""
    both = tl.maximum(highest, next_highest)
    fade, next_fade = tl.exp2(highest - both), tl.exp2(next_highest - both)
    return both, tl.fma(mass, fade, next_mass * next_fade), tl.fma(sums, fade, next_sums * next_fade)
