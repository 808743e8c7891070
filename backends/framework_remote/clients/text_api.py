"""The base of the clients whose server answers in text: Chat Completions, Responses and Messages."""

import contextlib
import itertools
import re
from abc import abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any

from framework import InferRequest, InvalidRequestError, UnsupportedError
from framework.backend import NEUTRAL_VALUES, ModelText, PreparedRequest
from framework_remote.clients.base import ServerClient
from framework_remote.clients.tool_calls import with_checked_calls
from framework_remote.endpoint import Endpoint
from framework_remote.relay.types import ChildRequest, OutputDelta
from framework_remote.server_info import ServerInfo

# Reasoning models sample in their own way. Which models, and at which efforts, only the server's refusal tells.
_SAMPLING_FIELDS = ("temperature", "top_p", "top_k")
_STOP_FIELDS = ("stop", "stop_sequences")
_IS_REFUSED = re.compile(r"unsupported|not support|deprecated|may only be set|must be unset", re.IGNORECASE)


def _overlap(stops: Sequence[str]) -> bool:
    """Servers take the first stop listed, not the earliest. That is mended here, unless one cuts into another."""
    return any(
        first[at:].startswith(second) or second.startswith(first[at:])
        for first, second in itertools.permutations(stops, 2)
        for at in range(1, len(first))
    )


def require_plain_chat(source: InferRequest, api: str, *, takes_prefill: bool = False) -> None:
    if source.messages is None:
        raise UnsupportedError(f"{api} takes no raw text; send messages")
    if source.chat_template_kwargs:
        raise UnsupportedError(f"{api} cannot do chat_template_kwargs")
    if source.continue_final_message and not takes_prefill:
        raise UnsupportedError(f"{api} cannot do continue_final_message")


def _is_neutral(name: str, value: Any) -> bool:
    return name in NEUTRAL_VALUES and name != "logprobs" and value == NEUTRAL_VALUES[name]


class TextAPIClient(ServerClient):
    most_stops = 4  # that the server is given

    def __init__(self, server: ServerInfo, text: ModelText | None) -> None:
        super().__init__(server, text)
        self._refuses_stops = False
        self._refused: dict[tuple[str | None, bool], set[str]] = {}  # fields, for each way of thinking

    @abstractmethod
    def url(self, endpoint: Endpoint, child: ChildRequest) -> str: ...

    @abstractmethod
    def parse(self, replies: AsyncGenerator[Any], child: ChildRequest) -> AsyncGenerator[OutputDelta]:
        """From a stream's events or a whole reply. Tool calls are given as Chat Completions streams them."""

    async def body_for(self, endpoint: Endpoint, child: ChildRequest) -> dict[str, Any]:
        return self.full_body(child)

    def watches_stops(self, request: PreparedRequest) -> bool:
        """The server gets the stops where it can apply them, since hanging up loses its count of tokens."""
        config, stops = request.config, request.config.stop
        # A server's stop could match inside the thinking, or make a cut answer pass for one that broke its constraint.
        unfit = config.include_stop_str_in_output or config.split_reasoning or request.reply.constrained
        return len(stops) > self.most_stops or bool(stops and (unfit or self._refuses_stops)) or _overlap(stops)

    def learn(self, refusal: str, child: ChildRequest, body: Mapping[str, Any]) -> None:
        """Notes what a refusal says that this model does not take, so that no later body has it."""
        if not _IS_REFUSED.search(refusal):
            return
        for name in re.findall(r"\w+", refusal.partition(" answered ")[2] or refusal):
            if name not in body or name in child.request.config.extra_body:
                continue
            if name in _STOP_FIELDS:
                self._refuses_stops = True
                return
            if name in _SAMPLING_FIELDS or _is_neutral(name, body[name]):
                return self._refused_for(child).add(name)

    def generate(self, endpoint: Endpoint, child: ChildRequest) -> AsyncGenerator[OutputDelta]:
        deltas, source = self.exchange(endpoint, child), child.request.source
        return with_checked_calls(deltas, source) if source.tools else deltas

    async def exchange(self, endpoint: Endpoint, child: ChildRequest) -> AsyncGenerator[OutputDelta]:
        """Sends the request, and again for as long as a refusal teaches how to change it."""
        body, inexact = self._without_refused(await self.body_for(endpoint, child), child)
        while True:
            if inexact:
                yield OutputDelta(inexact=inexact)
            has_begun = False
            replies = endpoint.replies(self.url(endpoint, child), body, stream=body["stream"])
            try:
                async with contextlib.aclosing(replies), contextlib.aclosing(self.parse(replies, child)) as deltas:
                    async for delta in deltas:
                        has_begun = True
                        if child.request.config.split_reasoning is False and "reasoning_content" in delta.fields:
                            delta.inexact = {**delta.inexact, "split_reasoning": "the server splits the thinking off"}
                        yield delta
                return
            except InvalidRequestError as error:
                if has_begun:
                    raise
                self.learn(str(error), child, sent := body)
                body, inexact = self._without_refused(await self.body_for(endpoint, child), child)
                if body == sent:
                    raise

    def _refused_for(self, child: ChildRequest) -> set[str]:
        has_budget = child.request.config.thinking_token_budget is not None
        return self._refused.setdefault((child.request.source.reasoning_effort, has_budget), set())

    def _without_refused(self, body: dict[str, Any], child: ChildRequest) -> tuple[dict[str, Any], dict[str, str]]:
        """Any other field than the sampling ones is left out only where that changes nothing."""
        refused = {name: body[name] for name in self._refused_for(child) if name in body}
        near = [name for name in _SAMPLING_FIELDS if name in refused and not _is_neutral(name, refused[name])]
        kept = {
            name: value
            for name, value in body.items()
            if name not in refused or not (name in near or _is_neutral(name, value))
        }
        return kept, dict.fromkeys(near, "this model refuses it, so it samples in its own way")
