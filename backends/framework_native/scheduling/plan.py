"""One step's work, as plain data for the kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


def placeholder(draw: int) -> int:
    """Stands for the token that the step before drew, until it is read. It is negative, and its own inverse."""
    return ~draw


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence. The chunks' tokens, in order, are the step's rows."""

    first_position: int
    tokens: Sequence[int]
    blocks: list[int]


@dataclass(slots=True)
class Plan:
    """In each layer, kernels must write all the chunks' keys before any chunk attends: they may share blocks."""

    chunks: list[Chunk] = field(default_factory=list)
    logit_rows: list[int] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # from block, to block; in order, before all else
