"""One choice as the engine behind is asked for it, and what comes back."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from framework import ChatMessage, EngineError, UnsupportedError
from framework.backend import FinishReason, PreparedRequest, Token, TokenLogprob
from framework_remote.relay.constraints import Constraint

LOWEST_LOGPROB = -9999.0  # the contract's minus infinity


@dataclass(frozen=True, kw_only=True)
class ChildRequest:
    """One choice of a request. Each is sent on its own, since servers disagree on `n` or ignore it."""

    request: PreparedRequest
    index: int = 0
    stream: bool = False
    scores_prompt: bool = False
    constraint: Constraint | None = None
    adapter: str | None = None  # the server's name for it
    after_thinking: bool = False  # it continues from a choice's thinking

    def seed(self, limit: int | None) -> int | None:
        """The request's own seed for the first choice, if it is below the server's limit; otherwise a derived one."""
        seed = self.request.config.seed
        if seed is None or (self.index == 0 and not self.after_thinking and (limit is None or 0 <= seed < limit)):
            return seed
        key = f"{seed} {self.index}{' sequel' * self.after_thinking}"
        derived = int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest())
        return derived % limit if limit else derived

    @property
    def cache_salt(self) -> str | None:
        """A digest of the request's, since servers limit a salt's length and characters."""
        salt = self.request.cache_salt
        return salt and hashlib.sha256(salt.encode(errors="surrogatepass")).hexdigest()

    @property
    def min_tokens(self) -> int:
        """With no stop id to ban, it bears only on stop strings, and a server would ban EOS for it."""
        return self.request.config.min_tokens if self.request.stop_ids else 0

    @property
    def first_scored(self) -> int:
        return max(self.request.config.prompt_logprobs_start, 1)


@dataclass(kw_only=True, slots=True)
class OutputDelta:
    """What an event or a whole reply adds: `tokens`, or from a server with no ids `text`, `logprobs` and `fields`."""

    tokens: Sequence[Token] = ()
    text: str = ""
    logprobs: Sequence[TokenLogprob] = ()
    fields: Mapping[str, Any] = field(default_factory=dict)  # of the message, besides its content
    finish: FinishReason | None = None
    stop_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None  # so far
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    model: str | None = None  # that the reply names
    inexact: Mapping[str, str] = field(default_factory=dict)  # options that it only came near, each with why
    scored_prompt: Sequence[Token] | None = None  # from `ChildRequest.first_scored` on
    extra: Mapping[str, Any] = field(default_factory=dict)  # of the response
    token_versions: Sequence[int] = ()  # of the weights, for each token, once they have changed in flight

    def validate(self) -> None:
        """Raises TypeError or ValueError now for what a response could not hold, so that only this request fails."""
        if not isinstance(self.text, str):
            raise TypeError("the content is not text")
        for count in (self.prompt_tokens, self.completion_tokens, self.cached_tokens, self.reasoning_tokens):
            if count is not None and not isinstance(count, int):
                raise TypeError(f"{count!r:.40} is not a number of tokens")
        if self.fields or self.extra or self.stop_reason:
            self.fields, self.extra, self.stop_reason = well_formed([self.fields, self.extra, self.stop_reason])
        self.model = well_formed(self.model) if isinstance(self.model, str) else None
        if self.fields:
            ChatMessage.model_validate({**self.fields, "content": ""})
        if not isinstance(self.extra.get("weight_version"), int | str | None):
            raise TypeError("the weight_version is neither a number nor text")


def well_formed(value: Any) -> Any:
    """JSON can carry half of a surrogate pair, which UTF-8 cannot. It becomes U+FFFD."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    if isinstance(value, Mapping):
        return {well_formed(name): well_formed(each) for name, each in value.items()}
    return [well_formed(each) for each in value] if isinstance(value, list) else value


def checked_logprob(logprob: float | None) -> float:
    """JSON writers turn NaN into null."""
    if logprob is None or not logprob < math.inf:
        raise EngineError("the model's logits were NaN or infinite")
    return max(float(logprob), LOWEST_LOGPROB)


def scored_token(token_id: int, logprob: float | None, top: Iterable[tuple[int, float | None]], count: int) -> Token:
    """Keeps the `count` likeliest candidates: servers add the sampled token, ties, and those that a cut removed."""
    kept = [(int(key), checked_logprob(each)) for key, each in top if each is not None and each > LOWEST_LOGPROB]
    if count and not kept:
        raise UnsupportedError("the server left out the top logprobs that were asked for")
    return Token(token_id, checked_logprob(logprob), sorted(kept, key=lambda pair: (-pair[1], pair[0]))[:count])


def finish_reason(name: str | None, known: Mapping[str, FinishReason]) -> FinishReason | None:
    """Any other name, such as "abort", must not pass for the end of an answer."""
    if name and name not in known:
        raise EngineError(f"the server broke off the answer, with the reason {name!r:.60}")
    return known[name] if name else None
