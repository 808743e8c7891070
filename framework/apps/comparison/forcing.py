"""Teacher forcing: the logprobs that an engine gives to tokens it did not choose."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from framework.apps.comparison.contender import Contender
from framework.apps.reporting.traces import PLAIN_SAMPLING, TracedToken, steps_of
from framework.contract.errors import InferError, UnsupportedError
from framework.contract.requests import InferRequest, RequestConfig
from framework.contract.responses import ChatCompletionResponse, Score

_Pair = tuple[InferRequest, Sequence[int]]  # the context is ids, with any adapter

_FIRST_STRIDE = 8
_FORCING_BIAS = 100.0  # the most that OpenAI and vLLM take


def forced_logprobs(side: Contender, pairs: Sequence[_Pair]) -> list[list[float | None]]:
    """For each (context, continuation), each continuation token's raw logprob; None where the engine cannot tell."""
    scores = _scored(side, pairs)
    rest = iter(_through_generation(side, [pair for pair, score in zip(pairs, scores, strict=True) if score is None]))
    return [next(rest) if score is None else score for score in scores]


def _scored(side: Contender, pairs: Sequence[_Pair]) -> list[list[float | None] | None]:
    """None for a pair that `score` cannot do. It takes no `extra_body`, which may choose the server's model."""
    engine = side.engine
    if not engine.capabilities.honours("prompt_logprobs") or side.config.extra_body:
        return [None] * len(pairs)
    try:
        outcomes = engine.score(pairs, return_exceptions=True)
    except UnsupportedError:
        return [None] * len(pairs)
    return [[token.logprob for token in each.tokens] if isinstance(each, Score) else None for each in outcomes]


def _through_generation(side: Contender, pairs: Sequence[_Pair]) -> list[list[float | None]]:
    """For an engine that cannot score.

    The engine writes greedily from the context. Every token it gets right is scored for free, and the first it gets
    wrong is read from the candidates. So two engines that nearly agree need a few prefills, not one for each token.
    """
    forcings = [_Forcing(context, list(continuation)) for context, continuation in pairs]
    while side.config.logprobs and (unfinished := [forcing for forcing in forcings if forcing.remaining]):
        configs = [plain_config(side, max_tokens=min(forcing.stride, forcing.remaining)) for forcing in unfinished]
        outcomes = side.answer([forcing.request(len(forcing.logprobs)) for forcing in unfinished], configs)
        for forcing, outcome in zip(unfinished, outcomes, strict=True):
            forcing.advance(raw_steps(outcome))

    # A token too unlikely to be a candidate is forced with a bias, which raw logprobs do not show.
    gaps = [(forcing, at, floor) for forcing in forcings for at, floor in forcing.unlisted]
    configs = [
        plain_config(side, max_tokens=1, logit_bias={forcing.tokens[at]: _FORCING_BIAS}) for forcing, at, _ in gaps
    ]
    outcomes = side.answer([forcing.request(at) for forcing, at, _ in gaps], configs) if gaps else []
    for (forcing, at, floor), outcome in zip(gaps, outcomes, strict=True):
        for step in raw_steps(outcome)[:1]:
            value = step.logprob_of(forcing.tokens[at])
            # A server whose logprobs follow the bias, and does not say so, calls the token certain.
            forcing.logprobs[at] = value if value is not None and value < floor / 2 else None
    return [forcing.logprobs + [None] * forcing.remaining for forcing in forcings]


def plain_config(side: Contender, **fields: Any) -> RequestConfig:
    kept = side.config.model_dump(include={"logprobs", "top_logprobs", "extra_body"})
    return RequestConfig(**PLAIN_SAMPLING | kept | fields)


def has_exact_logprobs(response: ChatCompletionResponse) -> bool:
    return not {"logprobs", "top_logprobs", "logprobs_mode"} & set(response.inexact)


def raw_steps(outcome: ChatCompletionResponse | InferError) -> list[TracedToken]:
    if isinstance(outcome, InferError) or not has_exact_logprobs(outcome):
        return []
    return [step for step in steps_of(outcome) if isinstance(step.key, int)]


@dataclass
class _Forcing:
    context: InferRequest
    tokens: list[int]
    logprobs: list[float | None] = field(default_factory=list)
    unlisted: list[tuple[int, float]] = field(default_factory=list)  # a position, and a bound on its logprob
    stride: int = _FIRST_STRIDE

    @property
    def remaining(self) -> int:
        return len(self.tokens) - len(self.logprobs)

    def request(self, position: int) -> InferRequest:
        ids = [*(self.context.prompt_token_ids or ()), *self.tokens[:position]]
        return InferRequest(prompt_token_ids=ids, adapter=self.context.adapter)

    def advance(self, steps: Sequence[TracedToken]) -> None:
        if not steps:
            self.logprobs.append(None)
        start = len(self.logprobs)
        for step, token in zip(steps, self.tokens[start:], strict=False):
            value = step.logprob_of(token)
            if value is None:
                self.unlisted.append((len(self.logprobs), min(step.floor, -0.69)))  # not the likeliest, so below 1/2
            self.logprobs.append(value)
            if step.key != token:
                break
        self.stride = max(1, 2 * (len(self.logprobs) - start))
