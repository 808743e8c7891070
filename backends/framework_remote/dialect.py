"""What a dialect is: it words one choice's request for its server, and reads the replies as pieces."""

import functools
import hashlib
import json
import math
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from framework import Capabilities, ChatMessage, EngineError, InvalidRequestError, UnsupportedError
from framework.backend import FinishReason, ModelText, PreparedRequest, Token, TokenLogprob, Vocabulary
from framework_remote.constraints import Constraint, constraint_of
from framework_remote.endpoint import Endpoint
from framework_remote.servers import Server

LOWEST_LOGPROB = -9999.0  # the contract's minus infinity

# A longer whole reply would be hard to tell from a stalled server.
_LONGEST_WHOLE_REPLY = 1024


@dataclass(frozen=True, kw_only=True)
class Call:
    """One choice of a request. Each is a request to the server, since servers disagree on `n` or ignore it."""

    request: PreparedRequest
    index: int = 0
    stream: bool = False
    scores_prompt: bool = False
    constraint: Constraint | None = None
    adapter: str | None = None  # the server's name for it
    is_sequel: bool = False  # it continues from a choice's thinking

    def seed(self, limit: int | None) -> int | None:
        """The request's own seed for the first choice, if it is below the server's limit; otherwise a derived one."""
        seed = self.request.config.seed
        if seed is None or (self.index == 0 and not self.is_sequel and (limit is None or 0 <= seed < limit)):
            return seed
        key = f"{seed} {self.index}{' sequel' * self.is_sequel}"
        derived = int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest())
        return derived % limit if limit else derived

    @property
    def min_tokens(self) -> int:
        """With no stop id to ban, it bears only on stop strings, and a server would ban EOS for it."""
        return self.request.config.min_tokens if self.request.stop_ids else 0

    @property
    def first_scored(self) -> int:
        return max(self.request.config.prompt_logprobs_start, 1)


@dataclass(kw_only=True, slots=True)
class Piece:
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
    scored_prompt: Sequence[Token] | None = None  # from `Call.first_scored` on
    extra: Mapping[str, Any] = field(default_factory=dict)  # of the response

    def settle(self) -> None:
        """Raises TypeError or ValueError now for what a response could not hold, so that only this request fails."""
        for count in (self.prompt_tokens, self.completion_tokens, self.cached_tokens):
            if count is not None and not isinstance(count, int):
                raise TypeError(f"{count!r:.40} is not a number of tokens")
        if self.fields or self.extra or self.stop_reason:
            self.fields, self.extra, self.stop_reason = well_formed([self.fields, self.extra, self.stop_reason])
        if self.fields:
            ChatMessage.model_validate({**self.fields, "content": ""})
        if not isinstance(self.extra.get("weight_version"), int | str | None):
            raise TypeError("the weight_version is neither a number nor text")


class Dialect(ABC):
    capabilities: Capabilities
    steers_itself = False  # whether the server gives constraints, tool calls and thinking the contract's meaning

    def __init__(self, server: Server, text: ModelText | None) -> None:
        self.server = server
        self.text = text

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        if self.text is None:
            raise TypeError("this dialect has no tokenizer")
        return Vocabulary(self.text.tokenizer, self.text.vocab_size)

    @abstractmethod
    def body(self, call: Call) -> dict[str, Any]:
        """Without `extra_body`."""

    @abstractmethod
    def pieces(self, endpoint: Endpoint, call: Call) -> AsyncGenerator[Piece]:
        """Closing it must stop the server's work."""

    def check(self, request: PreparedRequest) -> None:
        """Refuses, before any work, what the capabilities cannot tell from the config alone."""
        limit, length = self.server.max_prompt_tokens, len(request.prompt_token_ids)
        if 0 < limit < length:
            raise InvalidRequestError(f"the prompt has {length} tokens, and the server takes at most {limit}")
        if request.config.extra_body or request.source.chat_template_kwargs:
            body = self.full_body(Call(request=request, stream=True, constraint=constraint_of(request)))
            try:
                json.dumps(body, ensure_ascii=False, allow_nan=False).encode()
            except (TypeError, ValueError) as error:
                raise InvalidRequestError(f"the request cannot be sent as JSON: {error}") from None

    def full_body(self, call: Call) -> dict[str, Any]:
        return _merged(self.body(call), call.request.config.extra_body)

    def watches_stops(self, request: PreparedRequest) -> bool:
        """Whether the choice may end here before it ends on the server."""
        return bool(request.config.stop or request.config.stop_token_ids)

    def streams(self, request: PreparedRequest) -> bool:
        is_long = request.answers_in_ids and request.max_tokens > _LONGEST_WHOLE_REPLY
        return request.live or is_long or self.watches_stops(request)

    async def shares_tokenizer(self, endpoint: Endpoint, sample: str, token_ids: list[int]) -> bool:
        """Whether the server too takes `token_ids` for `sample`. True where it has no way to say."""
        return True

    def reads_alike(self, text: str, token_ids: list[int]) -> bool:
        """Whether a server's `text` for `token_ids` is the tokenizer's, but for how each spaces words."""
        own = self.text.tokenizer.decode(token_ids) if self.text else ""
        return "".join(text.split()) == "".join(own.split())

    async def flush_cache(self, endpoint: Endpoint) -> None:
        raise UnsupportedError(f"a {self.server.kind} server has no way to flush its cache")


def _merged(body: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(body)
    for name, value in extra.items():
        if isinstance(result.get(name), Mapping) and isinstance(value, Mapping):
            value = _merged(result[name], value)
        elif name in result or name in ("n", "best_of", "echo"):
            raise InvalidRequestError(f"extra_body cannot set {name!r}: the request's own fields decide it")
        result[name] = value
    return result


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
