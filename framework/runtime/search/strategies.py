"""Each search is a generator. It yields requests to run together, is sent their responses, and returns the winners."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from framework.contract.errors import EngineError
from framework.contract.responses import ChatCompletionResponse, ChatCompletionResponseChoice, TokenLogprob, TopLogprob
from framework.pipeline.output.choice import Token, TokenChoice
from framework.pipeline.prepare.preparer import PreparedRequest
from framework.pipeline.prepare.search_rules import candidates_per_beam
from framework.pipeline.vocabulary import Vocabulary

Strategy: TypeAlias = Generator[list[PreparedRequest], list[ChatCompletionResponse], list[list[Token]]]


def best_of(request: PreparedRequest) -> Strategy:
    """The samples are the very choices that `n=best_of` gives."""
    config = request.config
    (response,) = yield [_child(request, n=config.best_of)]
    samples = [_tokens(choice) for choice in response.choices]
    samples.sort(key=lambda each: _rank(math.fsum(token.logprob for token in each), len(each), config.length_penalty))
    return samples[: config.n]


@dataclass(frozen=True, slots=True)
class _Beam:
    tokens: tuple[Token, ...] = ()
    logprob: float = 0.0
    tail: bytes = b""  # the end of its text, in which a stop string may have begun


def beam_search(request: PreparedRequest, vocabulary: Vocabulary) -> Strategy:
    """transformers' search, with its default `early_stopping=False`."""
    config, width = request.config, request.config.num_beams
    stops = [stop.encode(errors="surrogatepass") for stop in config.stop]
    tail_length = max(map(len, stops), default=0)
    hidden_ids = vocabulary.special_ids - request.reply.marks if config.skip_special_tokens else frozenset()
    never = frozenset(request.ids_without_token)

    def rank(beam: _Beam) -> float:
        return _rank(beam.logprob, len(beam.tokens), config.length_penalty)

    running: list[_Beam] = [_Beam()]
    finished: list[_Beam] = []
    for position in range(request.max_tokens):
        responses = yield [_next_token_request(request, beam) for beam in running]
        may_stop = position >= config.min_tokens
        offers = [
            (beam, candidate, entry)
            for beam, entry in zip(running, (_entries(each.choices[0])[0] for each in responses), strict=True)
            for candidate in entry.top_logprobs
            if candidate.token_id not in never and (may_stop or candidate.token_id not in request.stop_ids)
        ]
        offers.sort(key=lambda offer: -(offer[0].logprob + offer[1].logprob))
        running = []
        for place, (beam, candidate, entry) in enumerate(offers):
            if len(running) == width:
                break
            token = as_token(candidate, entry.top_logprobs[: config.top_logprobs])
            is_hidden = token.id in hidden_ids and token.id not in request.stop_specials
            text = beam.tail + (b"" if is_hidden else bytes(candidate.bytes))
            longer = _Beam((*beam.tokens, token), beam.logprob + token.logprob, text[-tail_length:] if stops else b"")
            has_stop = any(stop in text[max(len(beam.tail) - len(stop) + 1, 0) :] for stop in stops)
            met_stop = has_stop and _is_stopped(request, vocabulary, longer)
            if position + 1 < request.max_tokens and not (may_stop and (met_stop or token.id in request.stop_ids)):
                running.append(longer)
            elif place < width:
                finished.append(longer)
        finished = sorted(finished, key=rank)[:width]
        if not running or (len(finished) == width and rank(running[0]) >= rank(finished[-1])):
            break
    if len(finished) < config.n:
        raise EngineError(f"the search found {len(finished)} of the {config.n} answers asked for")
    return [list(beam.tokens) for beam in finished[: config.n]]


def _is_stopped(request: PreparedRequest, vocabulary: Vocabulary, beam: _Beam) -> bool:
    """By the full rules, under which a stop string inside reasoning does not count."""
    choice = TokenChoice(0, request, vocabulary)
    for token in beam.tokens:
        choice.add(token)
    return choice.stopped


def as_token(entry: TopLogprob, top: Sequence[TopLogprob], hidden: Sequence[float] = ()) -> Token:
    return Token(_id(entry), entry.logprob, [(_id(each), each.logprob) for each in top], hidden, entry.get("rank"))


def _rank(logprob: float, length: int, length_penalty: float) -> float:
    """Lower is better. It is the log of `-logprob / length ** length_penalty`, which itself may overflow."""
    return math.log(-logprob) - length_penalty * math.log(length) if logprob < 0 else -math.inf


def _next_token_request(request: PreparedRequest, beam: _Beam) -> PreparedRequest:
    changes: dict[str, Any] = {"prompt_logprobs": None, "prompt_logprobs_start": 0} if beam.tokens else {}
    count = candidates_per_beam(request.config, len(request.stop_ids))
    return replace(
        _child(request, n=1, max_tokens=1, min_tokens=0, stop=[], top_logprobs=count, **changes),
        prompt_token_ids=[*request.prompt_token_ids, *(token.id for token in beam.tokens)],
        prompt_text=None,
        continues_prompt=request.continues_prompt or bool(beam.tokens),
    )


def _child(request: PreparedRequest, **changes: Any) -> PreparedRequest:
    plain = {"num_beams": 1, "best_of": None, "length_penalty": 1.0, "logprobs": True}
    return replace(request, config=request.config.model_copy(update=plain | changes), stream=False, live=False)


def _tokens(choice: ChatCompletionResponseChoice) -> list[Token]:
    entries = _entries(choice)
    states: Sequence[Sequence[float]] = choice.hidden_states or [()] * len(entries)
    return [as_token(entry, entry.top_logprobs, state) for entry, state in zip(entries, states, strict=True)]


def _entries(choice: ChatCompletionResponseChoice) -> list[TokenLogprob]:
    if choice.logprobs is None or not choice.logprobs.content:
        raise EngineError("the backend gave no logprobs, which a search ranks by")
    return choice.logprobs.content


def _id(entry: TopLogprob) -> int:
    if entry.token_id is None:
        raise EngineError("the backend gave no token ids, which a search needs")
    return entry.token_id
