"""llama-server streams no event for a token that ends inside a character. This finds those tokens again."""

import itertools
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

from framework.backend import Token, Vocabulary
from framework_remote.clients.llama_cpp_scores import Scorer
from framework_remote.failures import TransientError
from framework_remote.relay.types import ChildRequest

_LONGEST_SEARCH = 8


def _splits(data: bytes, count: int, fragments: Mapping[bytes, int]) -> Iterator[list[int]]:
    if count == 0 and not data:
        yield []
    for end in range(1, len(data) + 1 if count else 0):
        if (first := fragments.get(data[:end])) is not None:
            yield from ([first, *rest] for rest in _splits(data[end:], count - 1, fragments))


class MissingTokens:
    def __init__(
        self,
        ask: Callable[[dict[str, Any]], Awaitable[Any]],
        child: ChildRequest,
        vocabulary: Vocabulary,
        scorer: Scorer,
    ) -> None:
        """`ask` repeats the request with some fields changed."""
        self._ask = ask
        self._request = child.request
        self._vocabulary = vocabulary
        self._scorer = scorer
        self._written: list[int] = []
        self._replay: list[int] = []

    async def fill(self, shown: Sequence[Token], total: int, text: str) -> list[Token]:
        """The tokens of an event, given those it shows, the count so far, and the text of all that are new."""
        tokens, shown_ids = [], [token.id for token in shown]
        if (missing := total - len(self._written) - len(shown)) > 0:
            for token_id in self._from_text(text, missing, shown_ids) or await self._replayed(missing, shown_ids):
                tokens.append(await self._scored(token_id) if self._request.config.logprobs else Token(token_id))
                self._written.append(token_id)
        self._written += shown_ids
        return [*tokens, *shown]

    def _from_text(self, text: str, missing: int, shown: list[int]) -> list[int] | None:
        """Usually just one sequence of tokens has the text's bytes."""
        if not shown or "\ufffd" in text or missing > _LONGEST_SEARCH:
            return None
        splits = _splits(text.encode(), missing + len(shown), self._vocabulary.fragments)
        found = list(itertools.islice((split[:missing] for split in splits if split[missing:] == shown), 2))
        return found[0] if len(found) == 1 else None

    async def _replayed(self, missing: int, shown: list[int]) -> list[int]:
        """A whole reply lists every id, and the same seed gives the same answer."""
        start, end = len(self._written), len(self._written) + missing
        if len(self._replay) < end + len(shown):
            length = min(2 * (end + len(shown)), self._request.max_tokens)
            self._replay = (await self._ask({"stream": False, "n_predict": length, "n_probs": 0}))["tokens"]
        hidden = self._replay[start:end]
        if len(hidden) < missing or self._replay[: end + len(shown)] != [*self._written, *hidden, *shown]:
            raise TransientError("the server left a token out of its stream, and answered otherwise when asked again")
        return hidden

    async def _scored(self, token_id: int) -> Token:
        before = self._request.prompt_token_ids + self._written
        return await self._scorer.score(before, token_id, self._request.config.top_logprobs or 0)
