"""One side of a comparison: an engine, and the most that it can be asked to report."""

from collections.abc import Sequence
from typing import Any

from framework.apps.reporting.traces import LOGPROB_WISHES
from framework.contract.errors import InferError, InvalidRequestError, UnsupportedError
from framework.contract.requests import RequestConfig, RequestLike
from framework.runtime.batch import Outcome
from framework.runtime.engine import InferEngine

DEFAULT_MAX_TOKENS = 64
_TRIAL_REQUESTS = 8
_SET_BY_COMPARE = ("n", "stream", "logprobs", "top_logprobs", "logprobs_mode", "prompt_logprobs")


def settle_config(given: object) -> RequestConfig:
    """Greedy and short unless the caller says otherwise, since two samples say little about two engines."""
    config = RequestConfig.snapshot({} if given is None else given)
    for name in _SET_BY_COMPARE:
        if getattr(config, name) != RequestConfig.model_fields[name].default:
            raise InvalidRequestError(f"compare takes one whole answer with raw logprobs, so {name} cannot be set")
    if config.max_tokens == 0:
        raise InvalidRequestError("compare needs an answer, so max_tokens cannot be 0")
    config.max_tokens = config.max_tokens or max(DEFAULT_MAX_TOKENS, config.min_tokens)
    config.temperature = config.temperature or 0.0
    return config


class Contender:
    def __init__(self, name: str, engine: InferEngine, config: RequestConfig, trial: Sequence[RequestLike]) -> None:
        """Tries a token or two, so that an engine which refuses the config says so before either does real work."""
        self.name = name
        self.engine = engine
        self.config = self._richest_accepted(config, trial[:_TRIAL_REQUESTS])

    def answer(self, requests: Sequence[RequestLike], configs: Sequence[RequestConfig]) -> list[Outcome]:
        return self.engine.infer(requests, configs, use_tqdm=False, return_exceptions=True)

    def decode(self, token_ids: Sequence[int]) -> str | None:
        """None where the engine has no tokenizer, or no such ids."""
        try:
            return self.engine.detokenize(token_ids)
        except (InvalidRequestError, UnsupportedError):
            return None

    def _richest_accepted(self, config: RequestConfig, trial: Sequence[RequestLike]) -> RequestConfig:
        # With one seed, engines that share their noise also share their samples.
        seeds: list[dict[str, Any]] = [{"seed": 0}, {}] if config.temperature and config.seed is None else [{}]
        errors: list[InferError] = []
        for wish in (report | seed for report in [*LOGPROB_WISHES, {}] for seed in seeds):
            candidate = config.model_copy(update=wish)
            brief = candidate.model_copy(update={"max_tokens": 1, "min_tokens": min(config.min_tokens, 1)})
            errors = []
            for request in trial:
                (outcome,) = self.answer([request], [brief])
                if not isinstance(outcome, InferError):
                    return candidate
                if not isinstance(outcome, InvalidRequestError | UnsupportedError):
                    raise type(outcome)(f"engine {self.name}: {outcome}") from outcome
                errors.append(outcome)
        raise type(errors[0])(f"engine {self.name}: {errors[0]}") from errors[0]
