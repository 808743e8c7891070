"""Which configs make sense as a search, and what one asks of a backend."""

from framework.contract import ms_swift
from framework.contract.capabilities import NEUTRAL_VALUES
from framework.contract.errors import InvalidRequestError, UnsupportedError
from framework.contract.requests import CONSTRAINTS, MAX_TOP_LOGPROBS, InferRequest, RequestConfig

# Beams are ranked from raw logprobs, which show none of these.
_RESHAPING = ("repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias")
_STATEFUL = (*CONSTRAINTS, *ms_swift.CONFIG_ALIASES, "thinking_token_budget")


def is_search(config: RequestConfig) -> bool:
    return config.num_beams > 1 or (config.best_of or 0) > config.n


def greedy_if_beams(config: RequestConfig) -> RequestConfig:
    """Before defaults are filled in: beams draw nothing, so they do not inherit the checkpoint's temperature."""
    if config.num_beams > 1 and config.temperature is None:
        return config.model_copy(update={"temperature": 0.0})
    return config


def checked_search(request: InferRequest, config: RequestConfig) -> RequestConfig:
    """Refuses what makes no sense, and returns the config with the logprobs that its search will ask for."""
    if config.best_of is not None and config.best_of < config.n:
        raise InvalidRequestError(f"best_of ({config.best_of}) is below n ({config.n})")
    if not is_search(config):
        if config.length_penalty != 1 and config.best_of is None:
            raise InvalidRequestError("length_penalty applies only with num_beams or best_of")
        return config
    name = "num_beams" if config.num_beams > 1 else "best_of"
    if config.logprobs_mode != "raw":
        raise UnsupportedError(f"{name} ranks by raw logprobs, so logprobs_mode cannot be {config.logprobs_mode}")
    if config.max_tokens == 0:
        raise InvalidRequestError(f"{name} has nothing to search with max_tokens=0")
    if name == "best_of":
        if config.temperature == 0:
            raise InvalidRequestError("best_of needs a temperature above 0, or its samples are all the same")
        return config.model_copy(update={"logprobs": True})
    _check_beams(request, config)
    return config.model_copy(update={"logprobs": True, "top_logprobs": candidates_per_beam(config, stop_ids=1)})


def candidates_per_beam(config: RequestConfig, stop_ids: int) -> int:
    """Enough to refill every beam from one, when each stop id is among them and as many again meet a stop string."""
    wanted = config.num_beams * (2 if config.stop else 1) + stop_ids
    return min(max(wanted, config.top_logprobs or 0), MAX_TOP_LOGPROBS)


def _check_beams(request: InferRequest, config: RequestConfig) -> None:
    if config.n > config.num_beams:
        raise InvalidRequestError(f"n ({config.n}) is above num_beams ({config.num_beams})")
    if (config.best_of or 0) > config.n:
        raise InvalidRequestError("give at most one of num_beams and best_of")
    if config.temperature:
        raise InvalidRequestError(f"num_beams does not sample, so temperature must be 0, not {config.temperature}")
    for name in _RESHAPING:
        if getattr(config, name) not in (None, neutral := NEUTRAL_VALUES[name]):
            raise UnsupportedError(f"num_beams cannot be combined with {name}; set it to {neutral}")
    others = {
        **{name: getattr(config, name) is not None for name in _STATEFUL},
        "logits_processors": config.logits_processors,
        "return_hidden_states": config.return_hidden_states,
        "images": request.images,
        "tools": request.tools,
    }
    for name, used in others.items():
        if used:
            raise UnsupportedError(f"num_beams cannot be combined with {name}")
