"""What a backend says about itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ConfigDict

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


class _Report(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True)


class EngineInfo(_Report):
    """What really runs."""

    backend: str
    version: str
    model: str
    revision: str | None = None
    device: str | None = None
    dtype: str | None = None
    kernels: str | None = None
    threads: int | None = None
    max_model_len: int
    batch_invariant: bool = False


class EngineStats(_Report):
    """The engine's load. A request with several choices counts once for each that has started."""

    running: int = 0
    waiting: int = 0
    used_blocks: int = 0  # held by live requests
    cached_blocks: int = 0  # free, but kept for their prefix
    total_blocks: int = 0
    preemptions: int = 0
    weight_bytes: int | None = None
    kv_bytes: int | None = None  # KV memory touched so far
