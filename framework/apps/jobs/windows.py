"""A text of any length as windows that fit a model's context."""

from collections.abc import Iterator, Sequence

from framework.contract.errors import InvalidRequestError


def check_window(window: int, stride: int, prefix: Sequence[int] = ()) -> None:
    if not 0 < stride <= (most := window - max(1, len(prefix))):
        raise InvalidRequestError(f"the stride must be from 1 to {most}, below the window of {window} tokens")


def sliding_windows(
    token_ids: Sequence[int], window: int, stride: int, prefix: Sequence[int] = ()
) -> Iterator[tuple[list[int], list[int]]]:
    """(context, continuation) pairs of at most `window` tokens, whose continuations join to `token_ids`.

    Each starts with `prefix`, the tokens that the tokenizer puts before any text. With none, the first has no context,
    and leaves room for the BOS that stands in for one. Each later one scores `stride` more tokens, after as much
    context as fits.
    """
    check_window(window, stride, prefix)
    start, end = 0, min(window - max(1, len(prefix)), len(token_ids))
    while start < end:
        yield [*prefix, *token_ids[max(0, end - window + len(prefix)) : start]], list(token_ids[start:end])
        start, end = end, min(end + stride, len(token_ids))
