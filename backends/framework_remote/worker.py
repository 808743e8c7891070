"""Runs each choice as one request to some server."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import AsyncGenerator

from framework import EngineError, InvalidRequestError, LoadError
from framework.backend import Generation, PreparedRequest
from framework_remote.adapters import Adapters
from framework_remote.clients.base import ServerClient
from framework_remote.endpoint import Endpoint
from framework_remote.failures import ModelChangedError, NoSuchRouteError, TransientError
from framework_remote.inexact import InexactOptions
from framework_remote.model_names import is_same_model
from framework_remote.relay.constraints import constraint_of
from framework_remote.relay.structured import structured
from framework_remote.relay.thinking import has_thinking_phase
from framework_remote.relay.types import ChildRequest, OutputDelta
from framework_remote.relay.writer import ChoiceWriter
from framework_remote.transport import Transport

logger = logging.getLogger("framework.remote")

_CHARACTERS_PER_TOKEN = 4


def estimated_tokens(request: PreparedRequest) -> int:
    """What a choice reserves of `tokens_per_minute`. A length that only fills the context says nothing."""
    source = request.source
    texts = [str(each) for each in (*(message["content"] for message in source.messages or ()), *source.tools)]
    texts.append(source.prompt or "")
    prompt = len(request.prompt_token_ids) or sum(map(len, texts)) // _CHARACTERS_PER_TOKEN + 1
    return prompt + (0 if request.length_reason else request.config.max_tokens or 0)


class RemoteWorker:
    def __init__(self, transport: Transport, client: ServerClient, adapters: Adapters, inexact: InexactOptions) -> None:
        self._transport = transport
        self._client = client
        self._adapters = adapters
        self._inexact = inexact
        self._first_name: str | None = None  # in a reply from a server that does not state its model

    @property
    def running(self) -> int:
        return self._transport.running

    async def flush_cache(self) -> None:
        await self._transport.run_everywhere(self._client.flush_cache)

    async def generate(self, generation: Generation, index: int) -> None:
        request = generation.request
        stream = self._client.streams(request) or (has_thinking_phase(request) and not self._client.follows_contract)
        scores = index == 0 and request.config.prompt_logprobs is not None
        generation.arrives_whole = not stream
        child = ChildRequest(
            request=request,
            index=index,
            stream=stream,
            scores_prompt=scores and not stream,
            constraint=constraint_of(request),
            adapter=self._adapters.served_name(request.source.adapter),
        )
        if scores and stream:  # no server sends a prompt's logprobs in a stream as it does in a whole reply
            await self._transport.run(functools.partial(self._score, generation, child), len(request.prompt_token_ids))
        estimate = estimated_tokens(request)
        used = await self._transport.run(functools.partial(self._write, generation, child), estimate)
        self._transport.tokens.correct(used - estimate)

    async def _score(self, generation: Generation, child: ChildRequest, endpoint: Endpoint) -> None:
        config = child.request.config.model_copy(update={"max_tokens": 1, "min_tokens": 0})
        request = dataclasses.replace(child.request, config=config, length_reason=None)
        child = ChildRequest(request=request, scores_prompt=True, adapter=child.adapter)
        writer = ChoiceWriter(generation, child, self._inexact.report)
        async with contextlib.aclosing(self._generate(generation, endpoint, child)) as deltas:
            async for delta in deltas:
                writer.note(delta)

    async def _write(self, generation: Generation, child: ChildRequest, endpoint: Endpoint) -> int:
        """Returns the tokens used."""
        client = self._client
        writer = ChoiceWriter(generation, child, self._inexact.report, tells_versions=client.follows_contract)
        ask = functools.partial(self._generate, generation, endpoint)
        vocabulary = client.vocabulary if child.request.answers_in_ids else None
        try:
            async with contextlib.aclosing(
                ask(child) if client.follows_contract else structured(ask, child, vocabulary)
            ) as deltas:
                if vocabulary is not None:
                    await writer.read_ids(deltas, vocabulary.size)
                else:
                    await writer.read_text(deltas, cuts=client.watches_stops(child.request))
        except TransientError as error:
            if generation.restart(child.index):
                raise
            kind = LoadError if isinstance(error, ModelChangedError) else EngineError
            raise kind(f"{error}; a stream that has begun is not retried") from None
        except NoSuchRouteError as error:  # an adapter is asked for as a model, and a model that is missing is a 404
            if child.adapter is None:
                raise
            raise InvalidRequestError(
                f"the server has no adapter {child.request.source.adapter!r:.80}: {error}"
            ) from None
        return generation.prompt_tokens + (writer.counted or writer.received)

    async def _generate(
        self, generation: Generation, endpoint: Endpoint, child: ChildRequest
    ) -> AsyncGenerator[OutputDelta]:
        named = None
        async with contextlib.aclosing(self._client.generate(endpoint, child)) as deltas:
            async for delta in deltas:
                if delta.model != named and delta.model and isinstance(delta.model, str):
                    named = delta.model
                    self._believe(named, generation, endpoint, child)
                yield delta

    def _believe(self, name: str, generation: Generation, endpoint: Endpoint, child: ChildRequest) -> None:
        """A hosted API's reply names a dated version or a deployment's model, so there the name is passed on."""
        server = self._client.server
        if server.states_model:
            has_changed = name not in (server.model, *server.aliases, child.adapter)
        else:
            name = name if name == server.model else endpoint.quote(name)
            if self._first_name is None and not name.startswith(server.model):
                logger.warning("%r was asked for, and the server answers as %r", server.model, name)
            self._first_name = first = self._first_name or name
            # A router's name, unlike a model's own, may be answered by another model each time.
            has_changed = is_same_model(server.model, first) and not name.startswith((first, server.model))
            generation.header["model"] = name
        if has_changed:
            raise ModelChangedError(f"{endpoint.url} answered as {name!r:.200}, and no longer as {server.model!r}")
