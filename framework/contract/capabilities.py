"""Which options a backend honours."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self, TypeAlias

if TYPE_CHECKING:
    from framework.contract.requests import RequestConfig

# The config fields that need a backend's help, each with the value that asks nothing of it.
# Lengths, stops, text and streaming are handled above the backends.
NEUTRAL_VALUES: Mapping[str, Any] = {
    "min_tokens": 0,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "logit_bias": {},
    "seed": None,
    "n": 1,
    "ignore_eos": False,
    "logprobs": False,
    "top_logprobs": 0,
    "logprobs_mode": "raw",
}

# What a backend can offer besides sampling. It has one only if it names it.
FEATURES = (
    "prompt_logprobs",
    "images",
    "extra_body",
    "json_schema",
    "regex",
    "choices",
    "grammar",
    "logits_processors",
    "tools",
    "tool_choice",
    "thinking_token_budget",
    "adapter",
    "return_hidden_states",
    "return_sampling_mask",
    "return_routed_experts",
    "activations",
    "steering",
    "prompt_embeds",
    "num_beams",
    "best_of",
)

_OWN_FEATURES = {
    "return_routed_experts",
    "images",
    "extra_body",
    "adapter",
    "return_hidden_states",
    "return_sampling_mask",
}
_OWN_FEATURES |= {"activations", "steering", "prompt_embeds"}
_STEERED_FEATURES = frozenset(FEATURES) - _OWN_FEATURES

Condition: TypeAlias = "Callable[[RequestConfig], object]"


@dataclass(frozen=True)
class Caveat:
    """The configs for which an option is only near its meaning, or is refused."""

    option: str
    applies: Condition = field(compare=False, repr=False)
    reason: str
    refused: bool = False


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """The config fields a backend honours as written, and those it only comes near, each with how it differs."""

    exact: frozenset[str] = frozenset()
    inexact: Mapping[str, str] = field(default_factory=dict)
    caveats: tuple[Caveat, ...] = ()
    lacking: Mapping[str, str] = field(default_factory=dict)  # what the backend has but this model has not, and why

    @classmethod
    def everything(cls) -> Self:
        """Every sampling field in this release. A backend released apart from the framework should name its own."""
        return cls(exact=frozenset(NEUTRAL_VALUES))

    @classmethod
    def steered(cls, *more: str) -> Self:
        """All that a backend has by writing through `framework.decoding`, and `more`."""
        return cls(exact=frozenset([*NEUTRAL_VALUES, *_STEERED_FEATURES, *more]))

    def honours(self, option: str) -> bool:
        """For some values at least. A field that needs no backend's help is honoured unless a caveat names it."""
        if option in NEUTRAL_VALUES or option in FEATURES:
            return option in self.exact
        return all(caveat.option != option for caveat in self.caveats)

    def inexact_when(self, option: str, condition: Condition, reason: str) -> Self:
        """These capabilities, but with `option` only near its meaning for a config that meets `condition`."""
        return replace(self, caveats=(*self.caveats, Caveat(option, condition, reason)))

    def refused_when(self, option: str, condition: Condition, reason: str) -> Self:
        """These capabilities, but refusing a config that meets `condition`."""
        return replace(self, caveats=(*self.caveats, Caveat(option, condition, reason, refused=True)))
