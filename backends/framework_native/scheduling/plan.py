"""One step's work, as plain data for the kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

ROPE_AXES = 3  # of M-RoPE: time, height and width


def placeholder(draw: int) -> int:
    """Stands for the token that the step before drew, until it is read. It is negative, and its own inverse."""
    return ~draw


class Embedded(NamedTuple):
    """Vectors that stand in for the embeddings of consecutive tokens, such as an image's."""

    position: int  # of the first, in its sequence
    vectors: Any  # a float32 NumPy array, [rows, levels * hidden size]; levels after the first are DeepStack's


def embedded_within(embedded: Sequence[Embedded], start: int, end: int) -> tuple[Embedded, ...]:
    """The parts that fall on the positions from `start` up to `end`."""
    return tuple(
        Embedded(max(position, start), vectors[max(start - position, 0) : end - position])
        for position, vectors in embedded
        if position < end and start < position + len(vectors)
    )


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence. The chunks' tokens, in order, are the step's rows."""

    first_position: int
    tokens: Sequence[int]
    # One for each cache group. A paged group's has the block of every `block_size` positions, from 0. A state group's
    # entry i is the block for the state after i of the tokens: the first is read, and the others are written.
    tables: Sequence[Sequence[int]]
    embedded: Sequence[Embedded] = ()  # all within the chunk
    adapter: str | None = None  # the digest of a loaded one


class BlockCopy(NamedTuple):
    group: int
    source: int
    target: int


@dataclass(slots=True)
class StepPlan:
    """In each layer, kernels must write all the chunks' keys before any chunk attends: they may share blocks."""

    chunks: list[Chunk] = field(default_factory=list)
    logit_rows: list[int] = field(default_factory=list)
    copies: list[BlockCopy] = field(default_factory=list)  # in order, before all else
    logs_routes: bool = False  # whether any draw wants the experts that its row took
    # What M-RoPE adds to the positions of some consecutive rows: the first row, and an int32 [rows, ROPE_AXES].
    rope_offsets: list[tuple[int, Any]] = field(default_factory=list)

    def embedded_rows(self) -> list[tuple[range, Any]]:
        """The rows that are given as vectors, and those vectors."""
        found, first_row = [], 0
        for chunk in self.chunks if any(map(attrgetter("embedded"), self.chunks)) else ():
            for position, vectors in chunk.embedded:
                row = first_row + position - chunk.first_position
                found.append((range(row, row + len(vectors)), vectors))
            first_row += len(chunk.tokens)
        return found
