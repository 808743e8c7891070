"""Runs each choice as an exchange with some server."""

import contextlib
import dataclasses
import functools

from framework import EngineError, InvalidRequestError
from framework.backend import Generation, PreparedRequest
from framework_remote.adapters import Adapters
from framework_remote.answer import Answer
from framework_remote.constraints import constraint_of
from framework_remote.dialect import Call, Dialect
from framework_remote.endpoint import Endpoint
from framework_remote.failures import NoSuchRouteError, TransientError
from framework_remote.stages import has_stages
from framework_remote.steering import steered
from framework_remote.transport import Transport

_CHARACTERS_PER_TOKEN = 4


def estimated_tokens(request: PreparedRequest) -> int:
    """What a choice reserves of `tokens_per_minute`. A length that only fills the context says nothing."""
    source = request.source
    texts = [str(each) for each in (*(message["content"] for message in source.messages or ()), *source.tools)]
    texts.append(source.prompt or "")
    prompt = len(request.prompt_token_ids) or sum(map(len, texts)) // _CHARACTERS_PER_TOKEN + 1
    return prompt + (0 if request.length_reason else request.config.max_tokens or 0)


class Relay:
    def __init__(self, transport: Transport, dialect: Dialect, adapters: Adapters) -> None:
        self._transport = transport
        self._dialect = dialect
        self._adapters = adapters

    @property
    def running(self) -> int:
        return self._transport.running

    async def flush_cache(self) -> None:
        await self._transport.run_everywhere(self._dialect.flush_cache)

    async def generate(self, generation: Generation, index: int) -> None:
        request = generation.request
        stream = self._dialect.streams(request) or (has_stages(request) and not self._dialect.steers_itself)
        scores = index == 0 and request.config.prompt_logprobs is not None
        generation.arrives_whole = not stream
        call = Call(
            request=request,
            index=index,
            stream=stream,
            scores_prompt=scores and not stream,
            constraint=constraint_of(request),
            adapter=self._adapters.served_name(request.source.adapter),
        )
        if scores and stream:  # no server sends a prompt's logprobs in a stream as it does in a whole reply
            await self._transport.run(functools.partial(self._score, generation, call), len(request.prompt_token_ids))
        estimate = estimated_tokens(request)
        used = await self._transport.run(functools.partial(self._write, generation, call), estimate)
        self._transport.tokens.correct(used - estimate)

    async def _score(self, generation: Generation, call: Call, endpoint: Endpoint) -> None:
        config = call.request.config.model_copy(update={"max_tokens": 1, "min_tokens": 0})
        request = dataclasses.replace(call.request, config=config)
        call = Call(request=request, scores_prompt=True, adapter=call.adapter)
        answer = Answer(generation, call)
        async with contextlib.aclosing(self._dialect.pieces(endpoint, call)) as pieces:
            async for piece in pieces:
                answer.note(piece)

    async def _write(self, generation: Generation, call: Call, endpoint: Endpoint) -> int:
        """Returns the tokens used."""
        answer, dialect = Answer(generation, call), self._dialect
        ask = functools.partial(dialect.pieces, endpoint)
        vocabulary = dialect.vocabulary if call.request.answers_in_ids else None
        try:
            async with contextlib.aclosing(
                ask(call) if dialect.steers_itself else steered(ask, call, vocabulary)
            ) as pieces:
                if vocabulary is not None:
                    await answer.read_ids(pieces, vocabulary.size)
                else:
                    await answer.read_text(pieces, cuts=dialect.watches_stops(call.request))
        except TransientError as error:
            if generation.restart(call.index):
                raise
            raise EngineError(f"{error}; a stream that has begun is not retried") from None
        except NoSuchRouteError as error:  # an adapter is asked for as a model, and a model that is missing is a 404
            if call.adapter is None:
                raise
            raise InvalidRequestError(
                f"the server has no adapter {call.request.source.adapter!r:.80}: {error}"
            ) from None
        return generation.prompt_tokens + (answer.counted or answer.received)
