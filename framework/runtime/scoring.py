"""`engine.score`: from (context, continuation) pairs to requests, and from their responses to scores."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from framework.contract.errors import InferError, InvalidRequestError, UnsupportedError
from framework.contract.requests import InferRequest, RequestConfig, RequestLike, require_list
from framework.contract.responses import ChatCompletionResponse, Score, TokenLogprob
from framework.pipeline.prepare.preparer import PreparedRequest, TokenPreparer
from framework.runtime.batch import raise_failures

Pair: TypeAlias = tuple[RequestLike | Sequence[int], str | Sequence[int]]

_CONTINUATIONS_AT_ONCE = 256
_PLAIN: dict[str, Any] = {
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}


class _Job(NamedTuple):
    request: PreparedRequest
    pairs: list[int]  # the index of each pair that it scores


class Scoring:
    """One call's pairs. A backend that is `steered` runs each context once; any other scores each pair as a prompt."""

    def __init__(
        self,
        preparer: TokenPreparer,
        prepare: Callable[[InferRequest, RequestConfig], PreparedRequest],
        temperature: float | None,
        top_logprobs: int,
    ) -> None:
        self._preparer = preparer
        self._prepare = prepare
        self._top_logprobs = RequestConfig(top_logprobs=top_logprobs).top_logprobs or 0
        self._temperature = RequestConfig(temperature=temperature).temperature or 1.0
        if self._temperature != 1 and not preparer.steered:
            raise UnsupportedError("this backend cannot score at a temperature; native and transformers can")
        self._last_ending: tuple[InferRequest, str, str] | None = None
        self._jobs: list[_Job] = []
        self._results: dict[int, Score | InferError] = {}

    def plan(self, pairs: Iterable[Pair], return_exceptions: bool) -> list[PreparedRequest]:
        require_list(pairs, "(context, continuation) pairs")
        contexts: dict[Any, PreparedRequest] = {}
        groups: defaultdict[Any, list[tuple[int, list[int]]]] = defaultdict(list)
        for index, pair in enumerate(pairs):
            try:
                source, continuation = self._split(pair)
                if source.prompt_embeds is not None:
                    raise UnsupportedError("a context cannot be prompt_embeds")
                key = repr(source)
                if key not in contexts:
                    contexts[key] = self._prepare(source, self._config())
                self._require_room(contexts[key], continuation)
                if self._preparer.steered:
                    groups[key].append((index, continuation))
                else:
                    self._jobs.append(_Job(self._as_prompt(contexts[key], continuation), [index]))
            except (InvalidRequestError, UnsupportedError) as error:
                if not return_exceptions:
                    raise type(error)(f"pair {index}: {error}") from error.__cause__
                self._results[index] = error
        for key, group in groups.items():
            for first in range(0, len(group), _CONTINUATIONS_AT_ONCE):
                indices, continuations = zip(*group[first : first + _CONTINUATIONS_AT_ONCE], strict=True)
                self._jobs.append(_Job(_with_continuations(contexts[key], continuations), list(indices)))
        self._jobs.sort(key=lambda job: job.request.prompt_token_ids)  # so that a shared prefix is still cached
        return [job.request for job in self._jobs]

    def aligned(self, context: Any, labels: Sequence[str | list[int]]) -> list[Pair]:
        """Pairs that all start from one place, also where only some labels merge with the context's last token."""
        splits = [self._split((context, label)) for label in labels]
        if any(source.prompt_token_ids is None for source, _ in splits):
            return [*splits]
        shared = min(len(source.prompt_token_ids or ()) for source, _ in splits)
        return [
            (source.model_copy(update={"prompt_token_ids": ids[:shared]}), ids[shared:] + continuation)
            for source, continuation in splits
            for ids in [source.prompt_token_ids or []]
        ]

    def record(self, number: int, outcome: ChatCompletionResponse | InferError) -> None:
        request, pairs = self._jobs[number]
        for choice, index in enumerate(pairs):
            if isinstance(outcome, InferError):
                self._results[index] = outcome
            elif request.continuations:
                logprobs = outcome.choices[choice].logprobs
                self._results[index] = self._score(logprobs.content if logprobs else [], outcome)
            else:
                scored = (outcome.prompt_logprobs or [])[request.config.prompt_logprobs_start :]
                entries = [each and TokenLogprob(**each.model_dump(exclude={"rank"})) for each in scored]
                self._results[index] = self._score(entries, outcome)

    def ordered(self, return_exceptions: bool) -> list[Score | InferError]:
        results = [self._results[index] for index in range(len(self._results))]
        if not return_exceptions:
            raise_failures(results)
        return results

    def _score(self, entries: Sequence[TokenLogprob | None], response: ChatCompletionResponse) -> Score | InferError:
        tokens = [entry for entry in entries if entry is not None]
        if not tokens or len(tokens) < len(entries):
            return UnsupportedError("the backend did not return the logprobs that were asked of it")
        is_greedy = None
        if all(token.top_logprobs for token in tokens):
            is_greedy = all(token.top_logprobs[0].token_id == token.token_id for token in tokens)
        for token in tokens:
            del token.top_logprobs[self._top_logprobs :]
        total = math.fsum(token.logprob for token in tokens)
        return Score(logprob=total, tokens=tokens, is_greedy=is_greedy, weight_version=response.weight_version)

    def _config(self) -> RequestConfig:
        """The best candidate tells whether a token was the greedy one."""
        if not self._preparer.steered:
            return RequestConfig(max_tokens=0, temperature=0, **_PLAIN)
        return RequestConfig(
            max_tokens=0,
            temperature=self._temperature,
            top_logprobs=max(1, self._top_logprobs),
            logprobs_mode="tempered",
            split_reasoning=False,
            **_PLAIN,
        )

    def _as_prompt(self, context: PreparedRequest, continuation: list[int]) -> PreparedRequest:
        if context.source.images:
            raise UnsupportedError("this backend cannot score after images; native and transformers can")
        ids = context.prompt_token_ids
        kept = context.source.model_dump(include={"adapter", "cache_salt"})
        request = InferRequest(prompt_token_ids=ids + continuation, **kept)

        def prepared(top: int) -> PreparedRequest:
            scoring = {"prompt_logprobs": top, "prompt_logprobs_start": len(ids)}
            return self._prepare(request, self._config().model_copy(update=scoring))

        try:
            return prepared(max(1, self._top_logprobs))
        except UnsupportedError:  # some servers give a prompt's logprobs, but no candidates
            return prepared(self._top_logprobs)

    def _require_room(self, context: PreparedRequest, continuation: list[int]) -> None:
        self._preparer.check_ids("the continuation", continuation)
        # The last token is only predicted, and takes no room.
        if (length := len(context.prompt_token_ids) + len(continuation)) > self._preparer.text.context + 1:
            raise InvalidRequestError(
                f"the pair has {length} tokens, more than fit the context of {self._preparer.text.context}"
            )

    def _split(self, pair: Any) -> tuple[InferRequest, list[int]]:
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise InvalidRequestError(f"expected (context, continuation), not {pair!r:.60}")
        context, continuation = self._request(pair[0]), pair[1]
        if not isinstance(continuation, Iterable):
            raise InvalidRequestError(f"a continuation is text or a list of ids, not {continuation!r:.60}")
        if not isinstance(continuation, str):
            continuation = InferRequest(prompt_token_ids=continuation).prompt_token_ids
        if not continuation:
            raise InvalidRequestError("the continuation is empty")
        encoder, limit = self._preparer.encoder, self._preparer.text.context
        if isinstance(continuation, str):
            encoder.refuse_hopeless(continuation, limit)
            if context.prompt is not None and not context.images and not self._preparer.text.encoder_decoder:
                ids, continuation = self._split_text(context.prompt, continuation)
                context = context.model_copy(update={"prompt": None, "prompt_token_ids": ids})
            elif self._preparer.text.encoder_decoder:
                continuation = encoder.encode_text(continuation)
            else:
                continuation = self._ids_after(context, continuation)
        if not continuation:
            raise InvalidRequestError("the continuation has no tokens")
        if context.prompt == "" or context.prompt_token_ids == []:
            context = context.model_copy(update={"prompt": None, "prompt_token_ids": [encoder.first_token()]})
        return context, continuation

    def _ids_after(self, context: InferRequest, text: str) -> list[int]:
        """The context keeps its ids, and `text` gets those that it has where the template writes it as the reply."""
        ids = None
        is_reply = (
            not (context.messages and context.continue_final_message) or context.messages[-1]["role"] == "assistant"
        )
        if context.prompt_token_ids is None:
            prompt, space = self._ending(context)
            text = text if text[0].isspace() else space + text
            ids = self._preparer.encoder.encode_after(prompt, text, special_tokens=is_reply)
        return ids or self._preparer.vocabulary.spell(text, special_tokens=is_reply)

    def _ending(self, context: InferRequest) -> tuple[str, str]:
        """A context's text, and the whitespace before a reply to it. The last is kept for its other labels."""
        if self._last_ending is None or self._last_ending[0] != context:
            encoder = self._preparer.encoder
            text = encoder.encode(context, self._preparer.text.context).text or ""
            self._last_ending = context, text, encoder.reply_space(context)
        return self._last_ending[1:]

    def _split_text(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """As lm-evaluation-harness does, but a token that spans the two goes to the continuation, and is not lost."""
        encoder, limit = self._preparer.encoder, self._preparer.text.context
        whole = encoder.encode(InferRequest(prompt=context + continuation), limit).ids
        alone = encoder.encode(InferRequest(prompt=context.rstrip()), limit).ids
        differences = (at for at, (one, other) in enumerate(zip(alone, whole, strict=False)) if one != other)
        shared = next(differences, min(len(alone), len(whole) - 1))
        return whole[:shared], whole[shared:]

    @staticmethod
    def _request(context: Any) -> InferRequest:
        if isinstance(context, str):
            return InferRequest(prompt=context)
        if hasattr(context, "tolist") or (isinstance(context, list | tuple) and not any(map(_is_message, context[:1]))):
            return InferRequest(prompt_token_ids=context)
        return InferRequest(context) if isinstance(context, list | tuple) else InferRequest.snapshot(context)


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "role")


def _with_continuations(context: PreparedRequest, continuations: Sequence[list[int]]) -> PreparedRequest:
    longest = max(map(len, continuations))
    config = context.config.model_copy(update={"n": len(continuations), "max_tokens": longest})
    return dataclasses.replace(context, config=config, stop_ids=frozenset(), continuations=continuations)


def shares(scores: Sequence[Score], normalize: bool) -> list[float]:
    """The scores as probabilities: as they are, or as shares of their sum."""
    highest = max(score.logprob for score in scores) if normalize else 0.0
    weights = [math.exp(score.logprob - highest) for score in scores]
    total = math.fsum(weights) if normalize else 1.0
    return [weight / total for weight in weights]
