"""Carries a reply's pieces into a generation, and holds the server to what was asked of it."""

from collections.abc import AsyncGenerator

from framework import EngineError
from framework.backend import Generation, Token
from framework_remote.dialect import Call, Piece
from framework_remote.failures import TransientError, missing_logprobs

_ENDED_BY_SERVER = "server"  # the stop reason where none of the request's own rules ended a choice


class Answer:
    """One attempt at one choice."""

    def __init__(self, generation: Generation, call: Call) -> None:
        self._generation = generation
        self._call = call
        self._ending: Piece | None = None
        self._awaits_scores = call.scores_prompt
        self.received = 0
        self.counted: int | None = None  # by the server

    def note(self, piece: Piece) -> None:
        generation, request = self._generation, self._call.request
        piece.settle()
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
        told = piece.extra.get("inexact") or ()
        generation.inexact += [name for name in told if isinstance(name, str) and name not in generation.inexact]
        if self._call.index == 0:
            generation.cached_tokens = piece.cached_tokens or generation.cached_tokens
            generation.extra.update(piece.extra)
        if self._awaits_scores:
            self._awaits_scores = False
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
