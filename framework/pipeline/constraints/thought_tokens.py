"""A model's thinking tags, in its tokens."""

import functools
from collections.abc import Collection, Iterable

from framework.pipeline.output.thinking import Tags
from framework.pipeline.tools.marks import split_at_marks
from framework.pipeline.vocabulary import Vocabulary


def mask_of(tokens: Iterable[int], size: int, more: int = 0) -> bytes:
    """A bit for each of `size` tokens. `more` holds further bits."""
    bits = functools.reduce(lambda bits, token: bits | 1 << token, tokens, more)
    return (bits & (1 << size) - 1).to_bytes(-(-size // 8), "little")


class ThoughtTokens:
    def __init__(self, tags: Tags, vocabulary: Vocabulary, eos_ids: Collection[int]) -> None:
        self._tags = tags
        self._vocabulary = vocabulary
        self._eos_ids = eos_ids

    @functools.cached_property
    def opening(self) -> list[int]:
        return self.spell(self._tags.lead + self._tags.open)

    @functools.cached_property
    def ending(self) -> list[int]:
        """What cuts thinking short."""
        return self.spell(self._tags.ending)

    @functools.cached_property
    def masks(self) -> list[bytes]:
        """What a thought may go on with before a constrained answer, by how many bytes of the closing tag it ends in.

        It may not end the choice, or run past the tag and its gap in one token.
        """
        vocabulary, closer, gap = self._vocabulary, self._tags.close.encode(), self._tags.gap.encode()
        never = {*vocabulary.special_ids, *self._eos_ids} - {vocabulary.special_id(self._tags.close)}
        suspects = [(token, piece) for token, piece in enumerate(vocabulary.pieces) if closer[-1:] in piece[:-1]]
        masks = []
        for length in range(len(closer)):
            past = [
                token for token, piece in suspects if not gap.startswith((closer[:length] + piece).partition(closer)[2])
            ]
            masks.append(
                mask_of((), vocabulary.size, ~int.from_bytes(mask_of([*never, *past], vocabulary.size), "little"))
            )
        return masks

    def spell(self, text: str) -> list[int]:
        pieces = split_at_marks(text, self._vocabulary.special_id)
        return [
            token for each in pieces for token in ([each] if isinstance(each, int) else self._vocabulary.spell(each))
        ]
