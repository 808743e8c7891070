"""Carries a server's pieces into a generation, and holds the server to what was asked of it."""

import contextlib
import dataclasses
import functools
from collections.abc import AsyncGenerator

from framework import EngineError
from framework.backend import Generation, PreparedRequest, Token
from framework_remote.dialect import Call, Dialect, Piece
from framework_remote.endpoint import Endpoint
from framework_remote.failures import TransientError, missing_logprobs
from framework_remote.transport import Transport

_CHARACTERS_PER_TOKEN = 4
_ENDED_BY_SERVER = "server"  # the stop reason where none of the request's own rules ended a choice


def estimated_tokens(request: PreparedRequest) -> int:
    """What a choice reserves of `tokens_per_minute`. A length that only fills the context says nothing."""
    source = request.source
    texts = [message["content"] for message in source.messages] if source.messages else [source.prompt or ""]
    prompt = len(request.prompt_token_ids) or sum(map(len, texts)) // _CHARACTERS_PER_TOKEN + 1
    return prompt + (0 if request.length_reason else request.config.max_tokens or 0)


class Relay:
    def __init__(self, transport: Transport, dialect: Dialect) -> None:
        self._transport = transport
        self._dialect = dialect

    @property
    def running(self) -> int:
        return self._transport.running

    async def flush_cache(self) -> None:
        await self._transport.run_everywhere(self._dialect.flush_cache)

    async def generate(self, generation: Generation, index: int) -> None:
        request = generation.request
        stream = self._dialect.streams(request)
        scores = index == 0 and request.config.prompt_logprobs is not None
        generation.arrives_whole = not stream
        if scores and stream:  # no server sends a prompt's logprobs in a stream as it does in a whole reply
            await self._transport.run(functools.partial(self._score, generation), len(request.prompt_token_ids))
        call = Call(request=request, index=index, stream=stream, scores_prompt=scores and not stream)
        estimate = estimated_tokens(request)
        used = await self._transport.run(functools.partial(self._write, generation, call), estimate)
        self._transport.tokens.correct(used - estimate)

    async def _score(self, generation: Generation, endpoint: Endpoint) -> None:
        config = generation.request.config.model_copy(update={"max_tokens": 1, "min_tokens": 0})
        call = Call(request=dataclasses.replace(generation.request, config=config, max_tokens=1), scores_prompt=True)
        async with contextlib.aclosing(self._dialect.pieces(endpoint, call)) as pieces:
            async for piece in pieces:
                _Answer(generation, call).note(piece)

    async def _write(self, generation: Generation, call: Call, endpoint: Endpoint) -> int:
        """Returns the tokens used."""
        answer = _Answer(generation, call)
        try:
            async with contextlib.aclosing(self._dialect.pieces(endpoint, call)) as pieces:
                if (text := self._dialect.text) is not None and call.request.answers_in_ids:
                    await answer.read_ids(pieces, text.vocab_size)
                else:
                    await answer.read_text(pieces, cuts=self._dialect.watches_stops(call.request))
        except TransientError as error:
            if generation.restart(call.index):
                raise
            raise EngineError(f"{error}; a stream that has begun is not retried") from None
        return generation.prompt_tokens + (answer.counted or answer.received)


class _Answer:
    """One attempt at one choice."""

    def __init__(self, generation: Generation, call: Call) -> None:
        self._generation = generation
        self._call = call
        self._ending: Piece | None = None
        self.received = 0
        self.counted: int | None = None  # by the server

    def note(self, piece: Piece) -> None:
        generation, request = self._generation, self._call.request
        self._ending = piece if piece.finish else self._ending
        self.counted = self.counted if piece.completion_tokens is None else piece.completion_tokens
        if piece.prompt_tokens is not None:
            sent = len(request.prompt_token_ids)
            if sent not in (0, piece.prompt_tokens) and not request.source.images:
                raise EngineError(
                    f"the server read {piece.prompt_tokens} tokens of a prompt that has {sent}: "
                    "it truncates prompts, or has another tokenizer"
                )
            generation.prompt_tokens = piece.prompt_tokens
        if (version := piece.extra.get("weight_version")) is not None:
            if generation.weight_version not in (None, version):
                raise EngineError("the server's weights changed while it answered")
            generation.weight_version = version
        generation.inexact += [name for name in piece.extra.get("inexact", ()) if isinstance(name, str)]
        if self._call.index == 0:
            generation.cached_tokens = piece.cached_tokens or generation.cached_tokens
            generation.extra.update(piece.extra)
        if self._call.scores_prompt:
            scored = piece.scored_prompt or ()
            if [token.id for token in scored] != request.prompt_token_ids[self._call.first_scored :]:
                raise missing_logprobs("prompt's logprobs")
            generation.score_prompt(scored)

    async def read_ids(self, pieces: AsyncGenerator[Piece], vocab_size: int) -> None:
        generation, request, index = self._generation, self._call.request, self._call.index
        # The token that ends the choice is held until the reply is over, so that the reply can still fail the request.
        last: Token | None = None
        async for piece in pieces:
            self.note(piece)
            if last is not None and piece.tokens:  # the server does not stop where the request does
                break
            for token in piece.tokens:
                if not (isinstance(token.id, int) and 0 <= token.id < vocab_size):
                    raise EngineError(f"the server wrote the id {token.id!r:.20}, which this model does not have")
                self.received += 1
                if last is not None:
                    continue
                is_stop = token.id in request.stop_ids and self.received > request.config.min_tokens
                if is_stop or self.received == request.max_tokens:
                    last = token
                elif not generation.emit(index, token):
                    return
        else:
            ending = self._required_ending()
            if self.counted not in (None, self.received):
                raise EngineError(f"the server counted {self.counted} tokens, but sent the ids of {self.received}")
            if last is None:
                return self._end_early(ending)
        generation.emit(index, last)

    async def read_text(self, pieces: AsyncGenerator[Piece], *, cuts: bool) -> None:
        """With `cuts`, a stop string ends the reply here. Otherwise the server has the stops, and its count is read."""
        generation, config, index = self._generation, self._call.request.config, self._call.index
        ending, has_text, has_logprobs = Piece(finish="stop"), False, False
        async for piece in pieces:
            self.note(piece)
            has_text, has_logprobs = has_text or bool(piece.text), has_logprobs or bool(piece.logprobs)
            if piece.text or piece.logprobs or piece.fields:
                self.received += 1
                if not generation.emit_text(index, piece.text, piece.logprobs, piece.fields) and cuts:
                    break
        else:
            ending = self._required_ending()
        if config.logprobs and has_text and not has_logprobs:
            raise missing_logprobs()
        if self.counted is None:
            generation.inexact.append("usage")
        stop_reason = ending.stop_reason
        if ending.finish == "length":
            cut_short = config.max_tokens is None or (self.counted or config.max_tokens) < config.max_tokens
            stop_reason = _ENDED_BY_SERVER if cut_short else self._call.request.length_reason
        generation.finish(index, ending.finish or "stop", stop_reason, self.counted)

    def _required_ending(self) -> Piece:
        if self._ending is None:
            raise TransientError("the server's reply ended before the answer did")
        return self._ending

    def _end_early(self, ending: Piece) -> None:
        """The server has a shorter limit than it said, or an EOS id that the checkpoint does not."""
        config = self._call.request.config
        if ending.finish == "stop" and (config.ignore_eos or self.received < config.min_tokens):
            raise EngineError("the server stopped early, against min_tokens or ignore_eos")
        self._generation.finish(self._call.index, ending.finish or "stop", _ENDED_BY_SERVER)
