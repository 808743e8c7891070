"""Proposes that a text goes on as it did when its last few tokens last appeared."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field

from framework_native.intake import Sequence

_SEARCHED = (8, 4, 2)  # lengths of the ending to look for, in turn
_LONGEST_MATCH = 12
_ID_BYTES = array("i").itemsize
_LEARNING_RATE = 0.15


def _first_chances() -> list[float]:
    return [length / (length + 5) for length in range(_LONGEST_MATCH + 1)]


@dataclass(slots=True)
class _Trail:
    """Where one sequence is copying from. It learns from every token, so backing off costs it no knowledge."""

    seen: int  # the sequence's length when this was last brought up to date
    source: int = 0  # the position whose token is the first draft token
    matched: int = 0  # how many tokens before it are the sequence's last; 0 for no match
    chances: list[float] = field(default_factory=_first_chances)  # of acceptance, by that number


class NgramProposer:
    def __init__(self) -> None:
        self._trails: dict[Sequence, _Trail] = {}

    def count(self, sequence: Sequence, most: int, least_chance: float) -> int:
        tokens = sequence.tokens
        if (trail := self._trails.get(sequence)) is None:
            trail = self._trails[sequence] = _Trail(len(tokens))
        for token in tokens[trail.seen :]:
            if not trail.matched:
                break
            is_right = token == tokens[trail.source]
            trail.chances[trail.matched] += _LEARNING_RATE * (is_right - trail.chances[trail.matched])
            trail.source, trail.matched = trail.source + 1, min(trail.matched + 1, _LONGEST_MATCH) * is_right
        trail.seen = len(tokens)
        if not trail.matched:
            trail.source, trail.matched = _find(array("i", tokens))

        count, chance = 0, 1.0
        while trail.matched and count < most:
            if (chance := chance * trail.chances[min(trail.matched + count, _LONGEST_MATCH)]) < least_chance:
                break
            count += 1
        return count

    def propose(self, counts: Mapping[Sequence, int]) -> list[list[int]]:
        drafts = []
        for sequence, count in counts.items():
            trail = self._trails[sequence]
            # A source close to the end runs into its own draft tokens, and so repeats.
            period = sequence.tokens[trail.source : min(trail.seen, trail.source + count)]
            drafts.append([period[index % len(period)] for index in range(count)])
        return drafts

    def forget(self, sequence: Sequence) -> None:
        self._trails.pop(sequence, None)

    def flush_cache(self) -> None:
        """It holds nothing between requests."""

    sleep = wake = close = flush_cache


def _find(tokens: "array[int]") -> tuple[int, int]:
    """The position after the latest, longest earlier match of the ending, and that match's length."""
    data, found = tokens.tobytes(), (0, 0)
    for length in reversed(_SEARCHED):
        ending, end = data[-length * _ID_BYTES :], len(data) - _ID_BYTES
        while (start := data.rfind(ending, 0, end)) % _ID_BYTES and start > 0:
            end = start + len(ending) - 1
        if start < 0:
            break
        found = start // _ID_BYTES + length, length
    source, length = found
    while 0 < length < min(source, _LONGEST_MATCH) and tokens[source - length - 1] == tokens[-length - 1]:
        length += 1
    return source, length
