"""llama-server tells no logprobs for a prompt. This gets a given token's with a request of its own."""

from collections.abc import Awaitable, Callable
from typing import Any

from framework.backend import Token, Vocabulary
from framework_remote.failures import missing_logprobs
from framework_remote.relay.types import scored_token

_FEW_CANDIDATES = 256  # nearly always enough, and far cheaper than the whole vocabulary


class Scorer:
    def __init__(self, ask: Callable[[dict[str, Any]], Awaitable[Any]], vocabulary: Vocabulary, letter: int) -> None:
        """`ask` repeats a request with some fields changed. `letter` is any token that is a whole character."""
        self._ask = ask
        self._vocabulary = vocabulary
        self._letter = letter

    async def score(self, before: list[int], token_id: int, top_count: int) -> Token:
        """Forces the token with a bias, which the logprobs do not show.

        The server reports nothing at a part of a character, so that is looked for among the candidates for a letter.
        """
        piece = self._vocabulary.piece(token_id, self._vocabulary.mid_text)
        is_whole = piece.decode(errors="ignore").encode() == piece
        counts = [max(top_count, 1)] if is_whole else [max(_FEW_CANDIDATES, top_count), self._vocabulary.size]
        forced = {
            **dict.fromkeys(("json_schema", "grammar", "ignore_eos")),
            "prompt": before,
            "stream": False,
            "n_predict": 1,
            "temperature": 0,
            "logit_bias": [[token_id if is_whole else self._letter, 1e9]],
            "response_fields": ["completion_probabilities"],
        }
        for count in counts:
            (entry,) = (await self._ask(forced | {"n_probs": count}))["completion_probabilities"]
            top = {each["id"]: each["logprob"] for each in (entry, *entry["top_logprobs"])}
            if token_id in top:
                return scored_token(token_id, top[token_id], top.items(), top_count)
        raise missing_logprobs()
