"""What the controllers that draw samples and rate them have in common."""

import functools
import hashlib
import logging
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import BeforeValidator, Field, model_validator

from framework import EngineError, InferRequest, InvalidRequestError, RequestConfig, load_engine
from framework.backend import TokenLogprob, unknown_name
from framework_scaffolding.controller import Controller, Process, imported
from framework_scaffolding.reward import RewardModel, conversation
from framework_scaffolding.tasks import Call, Detokenize, Generate, Likelihood, Output, Reward

MAX_SAMPLES = 1024
JUDGE_PROMPT = "Question:\n{question}\n\nAnswer:\n{answer}\n\nIs the answer correct? Reply Yes or No."
_METHODS = ("likelihood", "judge", "reward")


def _method(value: Any) -> Any:
    if not (callable(value := imported(value)) or value in _METHODS):
        raise ValueError(unknown_name("way to score", str(value), _METHODS))
    return value


Method: TypeAlias = Annotated[Literal["likelihood", "judge", "reward"] | Callable[..., Any], BeforeValidator(_method)]


def confidence(tokens: Sequence[TokenLogprob]) -> float:
    """The geometric mean of the tokens' probabilities."""
    return math.exp(math.fsum(token.logprob for token in tokens) / len(tokens)) if tokens else 0.0


class Scoring(Controller):
    score: Method | None = None  # unset follows from the model that is named
    reward_model: str | None = None
    reward_options: dict[str, Any] = Field(default_factory=dict)
    judge_model: str | None = None
    judge_options: dict[str, Any] = Field(default_factory=dict)
    judge_prompt: str = JUDGE_PROMPT
    judge_candidates: int = Field(default=20, ge=1, le=256)

    @model_validator(mode="after")
    def _arguments_are_used(self) -> Self:
        for name in sorted(self.model_fields_set & Scoring.model_fields.keys() - {"score"}):
            if self._method() != (method := name.partition("_")[0]):
                raise ValueError(f"{name} applies only with score={method}")
            if name.endswith("_options") and getattr(self, f"{method}_model") is None:
                raise ValueError(f"{name} applies only with {method}_model")
        if "{answer}" not in self.judge_prompt:
            raise ValueError("judge_prompt must have a place for the {answer}")
        return self

    def add_workers(self, workers: dict[str, Any]) -> None:
        super().add_workers(workers)
        if self._method() not in ("reward", "judge") or self._role() in workers:
            return
        if self.judge_model is not None:
            workers[self._role()] = load_engine(self.judge_model, **self.judge_options)
        elif self.reward_model is not None:
            workers[self._role()] = RewardModel(self.reward_model, **self.reward_options)
        else:
            raise InvalidRequestError("score=reward needs reward_model, or a worker with the role 'reward'")

    def _method(self) -> Method | None:
        return self.score or ("reward" if self.reward_model else "judge" if self.judge_model else None)

    def _role(self) -> str:
        """Nested controllers may name different models, or load one in different ways."""
        options = self.reward_options or self.judge_options
        digest = options and hashlib.sha256(repr(options).encode()).hexdigest()[:8]  # they may hold a key
        parts = (self._method(), self.reward_model or self.judge_model, digest)
        return " ".join(str(part) for part in parts if part)

    def _rate(self, request: InferRequest, config: RequestConfig, output: Output) -> Process[float]:
        """Higher is better."""
        method = self._method() or "likelihood"
        if method == "likelihood":
            return (yield from _likelihood(request, config, output))
        if request.prompt_token_ids is not None:
            prompt = yield Detokenize(request.prompt_token_ids)
            request = InferRequest(prompt=prompt, images=request.images, cache_salt=request.cache_salt)
        if method == "judge":
            return (yield from self._judge(request, output.text))
        value = (
            yield Call(method, request, output.text) if callable(method) else Reward(request, output.text, self._role())
        )
        if isinstance(value, str) or not hasattr(value, "__float__") or math.isnan(value):
            raise EngineError(f"a score must be a number, not {value!r:.60}")
        return float(value)

    def _judge(self, request: InferRequest, text: str) -> Process[float]:
        """The share of yes, among the candidates for the first token that are yes or no."""
        messages, answer = conversation(request, text)
        question = "\n\n".join(message["content"] for message in messages)
        prompt = answer.join(part.replace("{question}", question) for part in self.judge_prompt.split("{answer}"))
        # A bare text also suits a judge that has no chat template.
        more: dict[str, Any] = {"images": request.images, "cache_salt": request.cache_salt}
        asked = InferRequest([{"role": "user", "content": prompt}], **more) if any(more.values()) else prompt
        verdict = yield Generate(
            asked, role=self._role(), max_tokens=1, temperature=0, top_logprobs=self.judge_candidates
        )
        if not (verdict.logprobs and verdict.logprobs.content):
            raise EngineError("the judge gave no logprobs")
        candidates = verdict.logprobs.content[0].top_logprobs
        yes, no = (
            sum(math.exp(each.logprob) for each in candidates if each.token.strip().lower() == word)
            for word in ("yes", "no")
        )
        if not (yes or no):
            _warn_once("a judge's likeliest first tokens held neither yes nor no, so it scored an answer 0")
        return yes / (yes + no) if yes else 0.0

    def _sampling(self, config: RequestConfig) -> RequestConfig:
        """With the logprobs that rating by likelihood will read."""
        return config.model_copy(update={"logprobs": True}) if self._method() in (None, "likelihood") else config


def _likelihood(request: InferRequest, config: RequestConfig, output: Output) -> Process[float]:
    if output.logprobs is not None and config.logprobs_mode == "raw":
        return confidence(output.logprobs.content)
    if ids := output.prompt_token_ids:
        request = InferRequest(
            prompt_token_ids=ids, adapter=request.adapter, cache_salt=request.cache_salt, images=request.images
        )
    answer = output.token_ids or output.text
    return confidence((yield Likelihood(request, answer)).tokens) if answer else 0.0


def reportable(score: float) -> float:
    """JSON has no infinity."""
    return max(-1e300, min(score, 1e300))


def warn_if_greedy(name: str, config: RequestConfig) -> None:
    if config.temperature == 0:
        _warn_once(f"at temperature 0 the samples of {name} are all the same")


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger("framework.controller").warning("%s", message)
