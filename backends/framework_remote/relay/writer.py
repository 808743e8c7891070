"""Writes a reply's deltas into a generation, and checks that the server did what was asked."""

import contextlib
from collections.abc import AsyncGenerator, Callable

from framework import EngineError
from framework.backend import Generation, Token, Vocabulary
from framework_remote.failures import TransientError, missing_logprobs
from framework_remote.relay.constraints import constraint_of
from framework_remote.relay.structured import structured
from framework_remote.relay.thinking import Generate
from framework_remote.relay.types import ChildRequest, OutputDelta

_ENDED_BY_SERVER = "server"  # the stop reason where none of the request's own rules ended a choice


async def relay_choice(generation: Generation, index: int, generate: Generate, vocabulary: Vocabulary) -> None:
    """Writes one choice from the deltas of `generate(child)`. Closing that stream must stop the engine's work."""
    request = generation.request
    child = ChildRequest(
        request=request,
        index=index,
        stream=True,
        scores_prompt=index == 0 and request.config.prompt_logprobs is not None,
        constraint=constraint_of(request),
        adapter=request.source.adapter,
    )
    async with contextlib.aclosing(structured(generate, child, vocabulary)) as deltas:
        await ChoiceWriter(generation, child).read_ids(deltas, vocabulary.size)


class ChoiceWriter:
    """One attempt at one choice."""

    def __init__(
        self,
        generation: Generation,
        child: ChildRequest,
        on_inexact: Callable[[str, str], object] = lambda *_: None,
        *,
        tells_versions: bool = False,
    ) -> None:
        """`tells_versions` is whether the server gives each token's weight version once they differ."""
        self._labels_tokens = tells_versions and child.request.answers_in_ids
        self._generation = generation
        self._on_inexact = on_inexact
        self._child = child
        self._ending: OutputDelta | None = None
        self._awaits_scores = child.scores_prompt
        self._token_version: int | None = None
        self.received = 0
        self.counted: int | None = None  # by the server

    def note(self, delta: OutputDelta) -> None:
        generation, request = self._generation, self._child.request
        delta.validate()
        self._ending = delta if delta.finish else self._ending
        self.counted = self.counted if delta.completion_tokens is None else delta.completion_tokens
        if delta.prompt_tokens is not None:
            sent = len(request.prompt_token_ids)
            if sent not in (0, delta.prompt_tokens) and not request.source.images:
                raise EngineError(
                    f"the server read {delta.prompt_tokens} tokens of a prompt that has {sent}: "
                    "it truncates prompts, or has another tokenizer"
                )
            generation.prompt_tokens = delta.prompt_tokens
        if (version := delta.extra.get("weight_version")) is not None:
            if generation.weight_version in (None, version):
                generation.weight_version = version
            elif self._labels_tokens and not request.live:  # a stream's earlier chunks may have been read
                generation.note_choice_update(self._child.index, 0, version)
            else:
                raise EngineError("the server's weights changed while it answered")
        for position, version in enumerate(delta.token_versions, self.received):
            if version != self._token_version:
                self._token_version = version
                generation.note_choice_update(self._child.index, position, version)
        if delta.reasoning_tokens is not None:
            generation.reasoning_tokens[self._child.index] = delta.reasoning_tokens
        for name, reason in delta.inexact.items():
            self._flag(name, reason)
        if self._child.index == 0:
            generation.cached_tokens = delta.cached_tokens or generation.cached_tokens
            generation.extra.update(delta.extra)
        if self._awaits_scores:
            self._awaits_scores = False
            scored = delta.scored_prompt or ()
            if [token.id for token in scored] != request.prompt_token_ids[self._child.first_scored :]:
                raise missing_logprobs("prompt's logprobs")
            generation.score_prompt(scored)

    async def read_ids(self, deltas: AsyncGenerator[OutputDelta], vocab_size: int) -> None:
        generation, request, index = self._generation, self._child.request, self._child.index
        # The token that ends the choice is held until the reply is over, so that the reply can still fail the request.
        last: Token | None = None
        async for delta in deltas:
            self.note(delta)
            if last is not None and delta.tokens:  # the server does not stop where the request does
                break
            for token in delta.tokens:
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

    async def read_text(self, deltas: AsyncGenerator[OutputDelta], *, cuts: bool) -> None:
        """With `cuts`, a stop string ends the reply here. Otherwise the server has the stops, and its count is read."""
        generation, config, index = self._generation, self._child.request.config, self._child.index
        ending, has_text, has_logprobs = OutputDelta(finish="stop"), False, False
        async for delta in deltas:
            self.note(delta)
            has_text, has_logprobs = has_text or bool(delta.text), has_logprobs or bool(delta.logprobs)
            if delta.text or delta.logprobs or delta.fields:
                self.received += 1
                if not generation.emit_text(index, delta.text, delta.logprobs, delta.fields) and cuts:
                    break
        else:
            ending = self._required_ending()
        if config.logprobs and has_text and not has_logprobs:
            raise missing_logprobs()
        if self.counted is None:
            generation.inexact.append("usage")
        elif config.max_tokens is not None and self.counted > config.max_tokens:
            self._flag("max_tokens", "the server wrote more tokens than that")
        stop_reason = ending.stop_reason
        if ending.finish == "length":
            cut_short = config.max_tokens is None or (self.counted or config.max_tokens) < config.max_tokens
            stop_reason = _ENDED_BY_SERVER if cut_short else self._child.request.length_reason
        generation.finish(index, ending.finish or "stop", stop_reason, self.counted)

    def _flag(self, name: str, reason: str) -> None:
        if name not in self._generation.inexact:
            self._on_inexact(name, reason)
            self._generation.inexact.append(name)

    def _required_ending(self) -> OutputDelta:
        if self._ending is None:
            raise TransientError("the server's reply ended before the answer did")
        return self._ending

    def _end_early(self, ending: OutputDelta) -> None:
        """The server has a shorter limit than it said, or an EOS id that the checkpoint does not."""
        config = self._child.request.config
        if ending.finish == "stop" and (config.ignore_eos or self.received < config.min_tokens):
            raise EngineError("the server stopped early, against min_tokens or ignore_eos")
        self._generation.finish(self._child.index, ending.finish or "stop", _ENDED_BY_SERVER)
