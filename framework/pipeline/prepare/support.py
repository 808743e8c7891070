"""Holds each request against what its backend can do: honoured, flagged as near, or refused."""

import logging
from collections.abc import Collection

from framework.contract.capabilities import NEUTRAL_VALUES, Capabilities
from framework.contract.errors import InvalidRequestError, UnsupportedError
from framework.contract.requests import CONSTRAINTS, InferRequest, RequestConfig
from framework.pipeline.constraints.grammars import must_call
from framework.pipeline.prepare.search_rules import checked_search, is_search
from framework.plugins import registry

logger = logging.getLogger(__name__)


def _options_in_use(request: InferRequest, config: RequestConfig) -> list[str]:
    sampling = [name for name, neutral in NEUTRAL_VALUES.items() if getattr(config, name) not in (None, neutral)]
    features = {
        "prompt_logprobs": config.prompt_logprobs is not None,
        "images": bool(request.images),
        "extra_body": bool(config.extra_body),
        **{name: getattr(config, name) is not None for name in CONSTRAINTS},
        "logits_processors": bool(config.logits_processors),
        "tools": bool(request.tools),
        "tool_choice": must_call(request),
        "thinking_token_budget": config.thinking_token_budget is not None,
        "adapter": request.adapter is not None,
        "return_hidden_states": config.return_hidden_states,
        "return_sampling_mask": config.return_sampling_mask,
        "activations": config.activations is not None,
        "steering": bool(config.steering),
        "prompt_embeds": request.prompt_embeds is not None,
        "return_routed_experts": config.return_routed_experts,
        "num_beams": config.num_beams > 1,
        "best_of": (config.best_of or 0) > config.n,
    }
    return sampling + [name for name, used in features.items() if used]


def _check_sampling_mask(config: RequestConfig) -> None:
    """Where nothing is cut, each token's set would be the whole vocabulary."""
    if is_search(config):
        raise UnsupportedError("return_sampling_mask cannot be combined with num_beams or best_of")
    if config.temperature == 0:
        raise InvalidRequestError("return_sampling_mask needs a temperature above 0; greedy decoding samples nothing")
    is_constrained = config.logits_processors or any(getattr(config, name) is not None for name in CONSTRAINTS)
    if not (config.top_k or (config.top_p or 1) < 1 or config.min_p or is_constrained):
        raise InvalidRequestError("return_sampling_mask needs top_k, top_p, min_p or a constraint to narrow the tokens")


class Support:
    def __init__(self, backend: str, capabilities: Capabilities, *, refuse_inexact: bool) -> None:
        self._backend = backend
        self._capabilities = capabilities
        self._refuse_inexact = refuse_inexact
        self._saw_closed_answer = False
        self._warned: set[tuple[str, str]] = set()

    def check(self, request: InferRequest, config: RequestConfig, emulated: Collection[str] = ()) -> tuple[str, ...]:
        """Returns the options in use that the backend only comes near. The `emulated` ones ask nothing of it."""
        config = checked_search(request, config)
        self._note_closed_answer(request)
        near: dict[str, str] = {}
        for name in _options_in_use(request, config):
            if name in self._capabilities.exact or name in emulated:
                continue
            if name in self._capabilities.lacking:  # so another backend would not help
                raise UnsupportedError(self._capabilities.lacking[name])
            if name not in self._capabilities.inexact:
                raise self._refusal(name)
            near[name] = self._capabilities.inexact[name]
        if config.activations is not None and is_search(config):
            raise UnsupportedError("activations cannot be combined with num_beams or best_of")
        if config.return_routed_experts and is_search(config):
            raise UnsupportedError("return_routed_experts cannot be combined with num_beams or best_of")
        if config.return_sampling_mask:
            _check_sampling_mask(config)
        for caveat in self._capabilities.caveats:
            if caveat.applies(config):
                if caveat.refused:
                    raise self._refusal(caveat.option, caveat.reason)
                near[caveat.option] = caveat.reason
        return tuple(self.comes_near(name, reason) for name, reason in near.items())

    def comes_near(self, name: str, reason: str) -> str:
        """Warns once that an option is inexact, or refuses it. Returns its name."""
        if self._refuse_inexact:
            raise self._refusal(name, reason)
        if (name, reason) not in self._warned:
            self._warned.add((name, reason))
            logger.warning("%s is inexact on the %s backend: %s", name, self._backend, reason)
        return name

    def takes_seed(self, config: RequestConfig) -> bool:
        """False where a seed would be refused for this config, so that none is drawn and reported."""
        refusals = [caveat for caveat in self._capabilities.caveats if caveat.option == "seed" and caveat.refused]
        return not any(caveat.applies(config.model_copy(update={"seed": 0})) for caveat in refusals)

    def _note_closed_answer(self, request: InferRequest) -> None:
        """Some engines continue such a message, and it may also be a row's label that was left in."""
        ends_in_answer = request.messages and request.messages[-1]["role"] == "assistant"
        if ends_in_answer and not (request.continue_final_message or self._saw_closed_answer):
            self._saw_closed_answer = True
            logger.warning(
                "a conversation ends with the assistant's message, so the model writes another after it; "
                "continue_final_message=True continues it, and InferRequest.remove_response takes it off"
            )

    def _refusal(self, name: str, reason: str | None = None) -> UnsupportedError:
        able = ", ".join(each for each in registry.backends_honouring(name) if each != self._backend)
        why = f" as written ({reason})" if reason else ""
        return UnsupportedError(
            f"the {self._backend} backend cannot do {name}{why}; backends that can: {able or 'none installed'}"
        )
