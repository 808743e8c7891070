"""Tokenising a text of any length. At once, each megabyte would take about 180 MB."""

import array
import re
from collections.abc import Callable, Sequence

_SLICE_LENGTH = 1 << 16
_MARGIN = 256
_WORD_END = re.compile(r"(?<=\S)\s|(?<=[\u3002\uff0c])")


def tokenize_in_slices(text: str, tokenize: Callable[[str], list[int]]) -> Sequence[int]:
    """Cuts only where no token spans the cut, and leads into each slice, since a text's first word may differ."""

    def is_clean(cut: int) -> bool:
        before = tokenize(text[cut - _MARGIN : cut])
        return tokenize(text[cut - _MARGIN : cut + _MARGIN])[: len(before)] == before

    token_ids, start = array.array("i"), 0
    while start < len(text):
        cuts = (match.start() for match in _WORD_END.finditer(text, start + _SLICE_LENGTH))
        end = next(filter(is_clean, cuts), len(text))
        lead = text[max(0, start - _MARGIN) : start]
        token_ids.extend(tokenize(lead + text[start:end])[len(tokenize(lead)) if lead else 0 :])
        start = end
    return token_ids
