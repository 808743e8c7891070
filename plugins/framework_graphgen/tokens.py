"""Tokens and a tokenizer as GraphGen reads them."""

import math
from dataclasses import dataclass, field

from framework import InferEngine
from framework.backend import TokenLogprob


@dataclass
class Token:
    text: str
    prob: float  # linear
    top_candidates: list["Token"] = field(default_factory=list)  # likeliest first
    ppl: float | None = None

    @property
    def logprob(self) -> float:
        return math.log(self.prob) if self.prob else -math.inf


@dataclass(frozen=True)
class EngineTokenizer:
    engine: InferEngine

    def encode(self, text: str) -> list[int]:
        return self.engine.tokenize(text)

    def decode(self, token_ids: list[int]) -> str:
        return self.engine.detokenize(token_ids)

    def count_tokens(self, text: str) -> int:
        return len(self.encode(text))


def to_token(entry: TokenLogprob, *, strip: bool) -> Token:
    def text(token: str) -> str:
        return token.strip() if strip else token

    candidates = [Token(text(each.token), math.exp(each.logprob)) for each in entry.top_logprobs]
    return Token(text(entry.token), math.exp(entry.logprob), sorted(candidates, key=lambda each: -each.prob))
