"""Which options a backend honours."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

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


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """The config fields a backend honours as written, and those it only comes near, each with how it differs."""

    exact: frozenset[str] = frozenset()
    inexact: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def everything(cls) -> Self:
        """Every field in this release. A backend that is released apart from the framework should name its own."""
        return cls(exact=frozenset(NEUTRAL_VALUES))
