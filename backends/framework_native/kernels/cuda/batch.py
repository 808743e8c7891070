"""A step's plan as one buffer of integers, so that it takes one copy and a graph can read it from a fixed place.

Decodes, the chunks of one token, come first, padded to a bucket; prefills, the longer ones, follow.
Padding writes nothing and sees no key.
"""

import bisect
import functools
import itertools
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple, cast

import numpy as np
from torch import Tensor

from framework_native.kernels.cuda.gpu import Ints
from framework_native.scheduling.plan import ROPE_AXES, StepPlan

# Each pair of a row count and a table width is a CUDA graph. Few rows wait on the weights, so padding them is free.
_ROW_BUCKETS = (1, 4, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096, 8192, 16384, 32768)
# For each wider table, the row counts that it does without: attention takes ever more of the step, and skips padding.
_SKIPPED_ROWS = ((), (1, 16), (1, 16, 64, 128, 192, 384, 768))
# xformers splits a table's whole width among its programs, so a short text in a wide table would leave most idle.
CONTEXT_BUCKETS = (2048, 16384)
_ALIGNMENT = 4  # Triton compiles anew for a pointer that is not a multiple of 16 bytes


@dataclass(frozen=True)
class Buckets:
    rows: Sequence[int]
    widths: Sequence[int]  # of block tables

    @classmethod
    def up_to(cls, sequences: int, context: int, block_size: int) -> "Buckets":
        contexts = [*(tokens for tokens in CONTEXT_BUCKETS if tokens < context), context]
        widths = sorted({-(-tokens // block_size) for tokens in contexts})
        return cls([*(rows for rows in _ROW_BUCKETS if rows < sequences), sequences], widths)

    def rows_at(self, width: int) -> list[int]:
        skipped = _SKIPPED_ROWS[self.widths.index(width)]
        return [*(rows for rows in self.rows[:-1] if rows not in skipped), self.rows[-1]]

    def for_decodes(self, count: int, widest: int) -> tuple[int, int]:
        """The rows and the table width to which they are padded."""
        width = self.widths[bisect.bisect_left(self.widths, widest)]
        return next(rows for rows in self.rows_at(width) if rows >= count), width


class Paging(NamedTuple):
    """From the pool's block numbers to those of attention, which counts in pages: one layer's keys of one block."""

    block_size: int
    pages: tuple[int | None, ...] = (1,)  # for each cache group, how many are in a unit; None where it holds states

    @property
    def paged(self) -> tuple[bool, ...]:
        return tuple(each is not None for each in self.pages)


class Prefill(NamedTuple):
    tokens: int  # in the chunk
    length: int  # of its sequence, up to the chunk's end


class Layout(NamedTuple):
    """All that the host knows of a step. Steps with equal layouts launch the same kernels."""

    paged: tuple[bool, ...]  # for each cache group
    rows: int
    selected: int
    decodes: int
    decode_width: int
    prefills: tuple[Prefill, ...] = ()
    first_prefill_row: int = 0
    prefill_width: int = 0
    adapted: bool = False  # whether any row uses an adapter

    @classmethod
    def of_decodes(cls, paged: tuple[bool, ...], rows: int, width: int) -> "Layout":
        return cls(paged, rows, rows, rows, width)

    def sizes(self) -> list[int]:
        """Of the buffer's sections: those that `_Shared` names, then three for each cache group."""
        rows, decodes, prefills = self.rows, self.decodes, len(self.prefills)
        sizes = [rows, rows, self.selected, rows * self.adapted, decodes + 1, decodes, prefills + 1, prefills]
        sizes += rows * ROPE_AXES, rows
        for paged in self.paged:
            sizes += (rows, decodes * self.decode_width, prefills * self.prefill_width) if paged else (rows, rows, rows)
        return sizes

    def sections(self) -> list[slice]:
        sizes = self.sizes()
        starts = itertools.accumulate([size + -size % _ALIGNMENT for size in sizes], initial=0)
        return [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]


class Chunks(NamedTuple):
    starts: Tensor  # each chunk's first row, then the row after the last
    lengths: Tensor
    tables: Tensor


class PagedBatch(NamedTuple):
    """What attention sees of a step, in one cache group."""

    layout: Layout
    slots: Tensor  # where each row's key and value go, counted over all pages; -1 for padding
    decodes: Chunks
    prefills: Chunks
    seen_until: Tensor  # for each row, the position after its image, or 0


class StateBatch(NamedTuple):
    """For each row, in one cache group. A block is -1 where there is none."""

    layout: Layout
    targets: Tensor  # the block that gets the state after it
    sources: Tensor  # the block that has the state before its chunk
    offsets: Tensor  # how many of its chunk's rows come before it
    prefill_starts: Tensor  # not for each row: each prefill's first row, then the row after the last


class _Shared(NamedTuple):
    """The sections that all cache groups share, as arrays, tensors or slices."""

    tokens: Any
    positions: Any
    selected: Any
    adapters: Any
    decode_starts: Any
    decode_lengths: Any
    prefill_starts: Any
    prefill_lengths: Any
    rope_offsets: Any
    seen_until: Any


def _cut(buffer: Any, layout: Layout) -> tuple[_Shared, list[list[Any]]]:
    return _named([buffer[section] for section in layout.sections()])


def _named(parts: list[Any]) -> tuple[_Shared, list[list[Any]]]:
    shared = len(_Shared._fields)
    return _Shared(*parts[:shared]), [parts[first : first + 3] for first in range(shared, len(parts), 3)]


class Batch(NamedTuple):
    layout: Layout
    tokens: Tensor
    positions: Tensor
    selected: Tensor
    adapters: Tensor  # each row's slot, or -1; empty unless the layout is `adapted`
    rope_offsets: Tensor  # [row, axis]
    paged: dict[int, PagedBatch]  # by cache group
    states: dict[int, StateBatch]
    embedded: tuple[Tensor, Tensor] | None = None  # some rows, and the vectors that stand in for their tokens

    @classmethod
    def within(cls, buffer: Tensor, layout: Layout) -> "Batch":
        shared, groups = _cut(buffer, layout)
        offsets = shared.rope_offsets.view(-1, ROPE_AXES)
        batch = cls(layout, shared.tokens, shared.positions, shared.selected, shared.adapters, offsets, {}, {})
        for group, sections in enumerate(groups):
            if not layout.paged[group]:
                targets, sources, offsets = sections
                batch.states[group] = StateBatch(layout, targets, sources, offsets, shared.prefill_starts)
                continue
            slots, decodes, prefills = sections
            batch.paged[group] = PagedBatch(
                layout,
                slots,
                Chunks(shared.decode_starts, shared.decode_lengths, decodes.view(layout.decodes, layout.decode_width)),
                Chunks(
                    shared.prefill_starts,
                    shared.prefill_lengths,
                    prefills.view(len(layout.prefills), layout.prefill_width),
                ),
                shared.seen_until,
            )
        return batch


def padding_only(layout: Layout) -> Ints:
    buffer = np.zeros(layout.sections()[-1].stop, np.int32)
    shared, groups = _cut(buffer, layout)
    shared.adapters[:] = -1
    for paged, sections in zip(layout.paged, groups, strict=True):
        for section in sections[: 1 if paged else 2]:
            section[:] = -1
    return buffer


def pack(
    plan: StepPlan, buckets: Buckets, paging: Paging, adapter_slots: Mapping[str, int] | None = None
) -> tuple[Layout, Ints]:
    """It works a field at a time, since Python has no time for each chunk."""
    return _pack_decodes(plan, buckets, paging) or _pack_any(plan, buckets, paging, adapter_slots)


def _pack_decodes(plan: StepPlan, buckets: Buckets, paging: Paging) -> tuple[Layout, Ints] | None:
    """The usual step, in less time: plain tokens, one for each sequence, each of which wants its logits."""
    count = len(plan.chunks)
    if len(plan.logit_rows) != count or plan.rope_offsets or not all(paging.paged):
        return None
    firsts, tokens, tables, embedded, adapters = zip(*plan.chunks, strict=True)
    if any(embedded) or any(adapters) or len(ids := _joined(tokens)) != count:
        return None
    positions = np.frombuffer(array("i", firsts), np.int32)
    entries, within = np.divmod(positions, paging.block_size)
    widths, widest = entries + 1, max(firsts) // paging.block_size + 1
    layout = Layout.of_decodes(paging.paged, *buckets.for_decodes(count, widest))
    blank, shared, groups = _blank_decodes(layout, count)
    buffer = blank.copy()
    buffer[shared.tokens][:count], buffer[shared.positions][:count] = ids, positions
    buffer[shared.decode_lengths][:count] = positions + 1
    buffer[shared.selected][:count] = array("i", plan.logit_rows)

    is_filled, lasts = np.arange(widest) < widths[:, None], widths.cumsum() - 1
    for group, (pages, (slots, decodes, _)) in enumerate(zip(paging.pages, groups, strict=True)):
        blocks = _joined([each[group] for each in tables]) * cast(int, pages)
        if len(blocks) != lasts[-1] + 1:  # some table goes on past its chunk
            return None
        buffer[slots][:count] = blocks[lasts] * paging.block_size + within
        buffer[decodes].reshape(layout.decodes, -1)[:count, :widest][is_filled] = blocks
    return layout, buffer


@functools.lru_cache(maxsize=8)
def _blank_decodes(layout: Layout, count: int) -> tuple[Ints, _Shared, list[list[slice]]]:
    """A buffer with what does not depend on the sequences, and its sections."""
    buffer, (shared, groups) = padding_only(layout), _named(layout.sections())
    buffer[shared.decode_starts] = np.arange(layout.decodes + 1).clip(max=count)
    return buffer, shared, groups


def _pack_any(
    plan: StepPlan, buckets: Buckets, paging: Paging, adapter_slots: Mapping[str, int] | None
) -> tuple[Layout, Ints]:
    chunks = plan.chunks
    if is_mixed := max(map(len, map(attrgetter("tokens"), chunks))) > 1:
        chunks = sorted(chunks, key=lambda chunk: len(chunk.tokens) > 1)
    first_positions, tokens, tables, _, adapters = zip(*chunks, strict=True)
    counts = _lengths(tokens)
    lengths, ends = np.add(first_positions, counts), counts.cumsum()
    widths = -(-lengths // paging.block_size)  # how many entries of a paged group's table reach each chunk's end
    split = int(np.count_nonzero(counts == 1))
    layout = _layout(counts, lengths, widths, split, len(plan.logit_rows), buckets, paging)
    layout = layout._replace(adapted=adapters.count(None) < len(chunks))
    buffer = padding_only(layout)
    shared, groups = _cut(buffer, layout)

    rows, owners = int(ends[-1]), np.arange(len(chunks)).repeat(counts)
    offsets = np.arange(rows) - (ends - counts)[owners]
    shared.tokens[:rows] = _joined(tokens)
    shared.positions[:rows] = positions = (lengths - counts)[owners] + offsets
    kinds = slice(0, split), slice(split, len(chunks))
    for own, (starts, its_lengths) in zip(kinds, (shared[4:6], shared[6:8]), strict=True):
        if count := own.stop - own.start:
            starts[:count], starts[count:], its_lengths[:count] = (ends - counts)[own], ends[own][-1], lengths[own]

    for pages, sections, its_tables in zip(paging.pages, groups, zip(*tables, strict=True), strict=False):
        blocks, sizes = _joined(its_tables), _lengths(its_tables)
        firsts = (sizes.cumsum() - sizes)[owners]
        if pages is None:
            for section, values in zip(sections, (blocks[firsts + offsets + 1], blocks[firsts], offsets), strict=True):
                section[:rows] = values
            continue
        entries, within = np.divmod(positions, paging.block_size)
        sections[0][:rows] = blocks[firsts + entries] * pages * paging.block_size + within
        if (sizes > widths).any():
            blocks = _joined([table[:width] for table, width in zip(its_tables, widths.tolist(), strict=True)])
        parts = np.split(blocks * pages, [widths[:split].sum()])
        for own, section, count, part in zip(
            kinds, sections[1:], (layout.decodes, len(chunks) - split), parts, strict=True
        ):
            if len(part):
                is_filled = np.arange(widths[own].max()) < widths[own, None]
                section.reshape(count, -1)[: len(is_filled), : is_filled.shape[1]][is_filled] = part

    places = row_places(plan) if is_mixed else owners
    shared.selected[: len(plan.logit_rows)] = places[plan.logit_rows]
    for given, _ in plan.embedded_rows():
        shared.tokens[places[given]] = 0
        shared.seen_until[places[given]] = positions[places[given[-1]]] + 1
    for row, moves in plan.rope_offsets:
        shared.rope_offsets.reshape(-1, ROPE_AXES)[places[row : row + len(moves)]] = moves
    if layout.adapted:
        slots = np.array([-1 if digest is None else (adapter_slots or {})[digest] for digest in adapters])
        shared.adapters[:rows] = slots[owners]
    return layout, buffer


def pack_embedded(plan: StepPlan) -> tuple[Ints, Ints] | None:
    """The batch's rows that are given as vectors, and those vectors' bits."""
    if not (given := plan.embedded_rows()):
        return None
    rows = row_places(plan)[[row for own, _ in given for row in own]]
    return rows, np.concatenate([vectors for _, vectors in given], dtype=np.float32).view(np.int32)


def _lengths(lists: Sequence[Sequence[int]]) -> Ints:
    return np.fromiter(map(len, lists), np.int32, len(lists))


def _joined(lists: Sequence[Any]) -> Ints:
    """Arrays, as the scheduler gives for tokens and paged tables, need no conversion."""
    if {*map(type, lists)} == {array}:
        return np.frombuffer(b"".join(lists), np.int32)
    return np.fromiter(itertools.chain.from_iterable(lists), np.int32)


def row_places(plan: StepPlan) -> Ints:
    """Where each of the plan's rows is in the batch."""
    counts = np.array([len(chunk.tokens) for chunk in plan.chunks])
    return np.argsort(np.argsort((counts > 1).repeat(counts), kind="stable")).astype(np.int32)


def _layout(
    counts: Ints, lengths: Ints, widths: Ints, decodes: int, selected: int, buckets: Buckets, paging: Paging
) -> Layout:
    """From each chunk's tokens, its sequence's length and its table's width. The first `decodes` have one token."""
    rows, width = buckets.for_decodes(decodes, int(widths[:decodes].max())) if decodes else (0, 0)
    if decodes == len(counts):
        return Layout.of_decodes(paging.paged, rows, width)
    return Layout(
        paged=paging.paged,
        # The decodes' padding lies over the prefills' rows, and needs rows of its own only where those are few.
        rows=max(rows, int(counts.sum())),
        selected=max(1, selected),
        decodes=rows,
        decode_width=width,
        prefills=tuple(map(Prefill, counts[decodes:].tolist(), lengths[decodes:].tolist())),
        first_prefill_row=decodes,
        prefill_width=int(widths[decodes:].max()),
    )
