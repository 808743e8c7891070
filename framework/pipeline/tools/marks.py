"""Finds the special tokens in a format's markup."""

from collections.abc import Callable

_LONGEST_MARK = 48


def split_at_marks(text: str, special_id: Callable[[str], int | None]) -> list[str | int]:
    """Stretches of plain text, and the ids of the special tokens between them."""
    pieces: list[str | int] = []
    start = at = 0
    while at < len(text):
        ends = range(min(len(text), at + _LONGEST_MARK), at, -1)
        found = next(((end, token) for end in ends if (token := special_id(text[at:end])) is not None), None)
        if found is None:
            at += 1
            continue
        pieces += [text[start:at], found[1]]
        start = at = found[0]
    return [piece for piece in (*pieces, text[start:]) if piece != ""]
