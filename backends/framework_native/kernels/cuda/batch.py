"""A step's plan as one buffer of integers, so that it takes one copy and a graph can read it from a fixed place.

Chunks of one token come first, padded to a bucket; longer chunks follow. Padding writes to no slot and sees no key.
"""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from framework_native.kernels.cuda.gpu import Ints
from framework_native.scheduling.plan import Chunk, Plan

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


class Span(NamedTuple):
    tokens: int  # in the chunk
    length: int  # of its sequence, up to the chunk's end


class Layout(NamedTuple):
    """All that the host knows of a step. Steps with equal layouts launch the same kernels."""

    rows: int
    selected: int
    singles: int
    single_width: int
    spans: tuple[Span, ...] = ()  # of the longer chunks
    first_span_row: int = 0
    span_width: int = 0
    adapted: bool = False  # whether any row uses an adapter

    @classmethod
    def of_singles(cls, rows: int, width: int) -> "Layout":
        return cls(rows, rows, rows, width)

    def sizes(self) -> list[int]:
        """Of the buffer's sections, in the order of `Batch`'s fields."""
        singles, spans = self.singles, len(self.spans)
        chunk_sizes = (singles + 1, singles, singles * self.single_width, spans + 1, spans, spans * self.span_width)
        return [self.rows, self.rows, self.rows, self.selected, *chunk_sizes, self.rows * self.adapted]

    def sections(self) -> list[slice]:
        starts = itertools.accumulate((size + -size % _ALIGNMENT for size in self.sizes()), initial=0)
        return [slice(start, start + size) for start, size in zip(starts, self.sizes(), strict=False)]


class Chunks(NamedTuple):
    starts: Tensor  # each chunk's first row, then the row after the last
    lengths: Tensor
    tables: Tensor


class Batch(NamedTuple):
    layout: Layout
    tokens: Tensor
    positions: Tensor
    slots: Tensor  # where each row's key and value go, counted over all blocks; -1 for padding
    selected: Tensor
    singles: Chunks
    spans: Chunks
    adapters: Tensor  # each row's slot, or -1; empty unless the layout is `adapted`
    embedded: tuple[Tensor, Tensor] | None = None  # some rows, and the vectors that stand in for their tokens

    @classmethod
    def within(cls, buffer: Tensor, layout: Layout) -> "Batch":
        tokens, positions, slots, selected, *rest = (buffer[section] for section in layout.sections())
        singles = Chunks(rest[0], rest[1], rest[2].view(layout.singles, layout.single_width))
        spans = Chunks(rest[3], rest[4], rest[5].view(len(layout.spans), layout.span_width))
        return cls(layout, tokens, positions, slots, selected, singles, spans, rest[6])


def padding_only(layout: Layout) -> Ints:
    sections = layout.sections()
    buffer = np.zeros(sections[-1].stop, np.int32)
    buffer[sections[2]] = buffer[sections[-1]] = -1
    return buffer


def pack(
    plan: Plan, buckets: Buckets, block_size: int, adapter_slots: Mapping[str, int] | None = None
) -> tuple[Layout, Ints]:
    singles = [chunk for chunk in plan.chunks if len(chunk.tokens) == 1]
    spans = [chunk for chunk in plan.chunks if len(chunk.tokens) > 1]
    layout = _layout(singles, spans, len(plan.logit_rows), buckets)
    layout = layout._replace(adapted=any(chunk.adapter is not None for chunk in plan.chunks))
    buffer = padding_only(layout)
    tokens, positions, slots, selected, *rest, adapters = (buffer[section] for section in layout.sections())

    for chunks, first_row, (starts, lengths, flat_tables) in ((singles, 0, rest[:3]), (spans, len(singles), rest[3:])):
        if not chunks:
            continue
        counts = np.array([len(chunk.tokens) for chunk in chunks])
        ends = first_row + counts.cumsum()
        starts[0], starts[1 : len(chunks) + 1], starts[len(chunks) + 1 :] = first_row, ends, ends[-1]
        lengths[: len(chunks)] = [chunk.first_position for chunk in chunks] + counts
        tables = flat_tables.reshape(len(lengths), -1)
        for table, chunk in zip(tables, chunks, strict=False):
            table[: len(chunk.blocks)] = chunk.blocks

        rows, owners = np.arange(first_row, ends[-1]), np.arange(len(chunks)).repeat(counts)
        tokens[rows] = [token for chunk in chunks for token in chunk.tokens]
        positions[rows] = rows + (lengths[: len(chunks)] - ends)[owners]
        slots[rows] = tables[owners, positions[rows] // block_size] * block_size + positions[rows] % block_size

    places = _places(plan)
    selected[: len(plan.logit_rows)] = places[plan.logit_rows]
    for own, _ in plan.embedded_rows():
        tokens[places[own]] = 0
    if layout.adapted:
        owners = np.array(
            [-1 if chunk.adapter is None else (adapter_slots or {})[chunk.adapter] for chunk in plan.chunks]
        )
        adapters[places] = owners.repeat([len(chunk.tokens) for chunk in plan.chunks])
    return layout, buffer


def pack_embedded(plan: Plan) -> tuple[Ints, Ints] | None:
    """The batch's rows that are given as vectors, and those vectors' bits."""
    if not (given := plan.embedded_rows()):
        return None
    rows = _places(plan)[[row for own, _ in given for row in own]]
    return rows, np.concatenate([vectors for _, vectors in given], dtype=np.float32).view(np.int32)


def _places(plan: Plan) -> Ints:
    """Where each of the plan's rows is in the batch."""
    counts = np.array([len(chunk.tokens) for chunk in plan.chunks])
    return np.argsort(np.argsort((counts > 1).repeat(counts), kind="stable")).astype(np.int32)


def _layout(singles: Sequence[Chunk], spans: Sequence[Chunk], selected: int, buckets: Buckets) -> Layout:
    rows = width = 0
    if singles:
        width = buckets.widths[bisect.bisect_left(buckets.widths, max(len(chunk.blocks) for chunk in singles))]
        rows = next(rows for rows in buckets.rows_at(width) if rows >= len(singles))
    if not spans:
        return Layout.of_singles(rows, width)
    return Layout(
        # The singles' padding lies over the longer chunks' rows, and needs rows of its own only where those are few.
        rows=max(rows, len(singles) + sum(len(chunk.tokens) for chunk in spans)),
        selected=max(1, selected),
        singles=rows,
        single_width=width,
        spans=tuple(Span(len(chunk.tokens), chunk.first_position + len(chunk.tokens)) for chunk in spans),
        first_span_row=len(singles),
        span_width=max(len(chunk.blocks) for chunk in spans),
    )
