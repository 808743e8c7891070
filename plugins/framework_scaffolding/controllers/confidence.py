"""Voting that gives up on a sample as soon as the model loses confidence in it."""

import math
from collections.abc import Sequence
from typing import Self

from pydantic import Field, model_validator

from framework import EngineError, InferRequest, RequestConfig
from framework.backend import TokenLogprob
from framework_scaffolding.controller import Process
from framework_scaffolding.controllers.scoring import confidence, warn_if_greedy
from framework_scaffolding.controllers.tally import Ballot, Voting
from framework_scaffolding.tasks import Generate, Output


class ConfidenceVote(Voting):
    """A sample's weight is the confidence of its weakest `window` tokens. Below the threshold it has no vote.

    Unless `threshold` is given, `warmup` samples run to their end, and it is set so as to `keep` that share of them.
    """

    name = "confidence-vote"
    window: int = Field(default=32, ge=1)
    threshold: float | None = Field(default=None, ge=0, le=1)
    warmup: int = Field(default=4, ge=1)
    keep: float = Field(default=0.5, gt=0, le=1)

    @model_validator(mode="after")
    def _one_way_to_set_the_threshold(self) -> Self:
        if self.threshold is not None and self.model_fields_set & {"warmup", "keep"}:
            raise ValueError("warmup and keep find a threshold, so they do not go with one")
        return self

    def process(self, request: InferRequest, config: RequestConfig) -> Process[Output]:
        warn_if_greedy(self.name, config)
        first: list[Ballot] = []
        if (threshold := self.threshold) is None:
            first = yield [self._ballot(request, config, 0) for _ in range(min(self.warmup, self.n))]
            threshold = sorted((ballot.weight for ballot in first), reverse=True)[math.ceil(self.keep * len(first)) - 1]
            first = [ballot if ballot.weight >= threshold else ballot._replace(answer=None) for ballot in first]
        winner = yield from self._vote(lambda: self._ballot(request, config, threshold), first)
        return winner.with_details(**winner.details, threshold=threshold)

    def _ballot(self, request: InferRequest, config: RequestConfig, threshold: float) -> Process[Ballot]:
        def is_weak(tokens: Sequence[TokenLogprob]) -> bool:
            return len(tokens) >= self.window and confidence(tokens[-self.window :]) < threshold

        output: Output = yield Generate(request, config, logprobs=True, until=is_weak if threshold else None)
        if output.logprobs is None:
            raise EngineError("the engine gave no logprobs, which confidence is read from")
        tokens = output.logprobs.content
        starts = range(max(len(tokens) - self.window, 0) + 1)
        weight = min(confidence(tokens[start : start + self.window]) for start in starts)
        return Ballot(output, self.answer_of(output.text) if weight >= threshold else None, weight)
