"""The base of the clients. Each builds one kind of server's request bodies, and parses its replies."""

import functools
import json
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from framework import Capabilities, InvalidRequestError, UnsupportedError
from framework.backend import ModelText, PreparedRequest, Vocabulary
from framework_remote.endpoint import Endpoint
from framework_remote.relay.constraints import constraint_of
from framework_remote.relay.types import ChildRequest, OutputDelta
from framework_remote.server_info import ServerInfo

# A longer whole reply would be hard to tell from a stalled server.
_LONGEST_WHOLE_REPLY = 1024


class ServerClient(ABC):
    capabilities: Capabilities
    follows_contract = False  # whether the server gives constraints, tool calls and thinking the contract's meaning
    isolates_cache = False  # whether a request can hit only what was cached under its own `cache_salt`
    checks_every_body = False  # since building one may refuse the request

    def __init__(self, server: ServerInfo, text: ModelText | None) -> None:
        self.server = server
        self.text = text

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        if self.text is None:
            raise TypeError("this client has no tokenizer")
        return Vocabulary(self.text.tokenizer, self.text.vocab_size)

    @abstractmethod
    def body(self, child: ChildRequest) -> dict[str, Any]:
        """Without `extra_body`."""

    @abstractmethod
    def generate(self, endpoint: Endpoint, child: ChildRequest) -> AsyncGenerator[OutputDelta]:
        """Closing it must stop the server's work."""

    def check(self, request: PreparedRequest) -> None:
        """Refuses, before any work, what the capabilities cannot tell from the config alone."""
        limit, length = self.server.max_prompt_tokens, len(request.prompt_token_ids)
        if 0 < limit < length:
            raise InvalidRequestError(f"the prompt has {length} tokens, and the server takes at most {limit}")
        if request.config.extra_body or request.source.chat_template_kwargs or self.checks_every_body:
            body = self.full_body(ChildRequest(request=request, stream=True, constraint=constraint_of(request)))
            try:
                json.dumps(body, ensure_ascii=False, allow_nan=False).encode()
            except (TypeError, ValueError) as error:
                raise InvalidRequestError(f"the request cannot be sent as JSON: {error}") from None

    def full_body(self, child: ChildRequest) -> dict[str, Any]:
        return _merged(self.body(child), child.request.config.extra_body)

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
