"""What a loaded engine says about itself."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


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
    max_model_len: int  # 0 where a server does not say
    hidden_size: int | None = None  # of the states that return_hidden_states gives
    batch_invariant: bool = False
    task: Literal["generate", "embed", "classify", "token_classify"] | None = None  # None where a server does not say
    labels: list[str] | None = None  # a classifier's, in the order of its logits
    multi_label: bool | None = None  # whether each label has a probability of its own, by a sigmoid
    embedding_size: int | None = None
    prompts: dict[str, str] | None = None  # an embedding model's, by name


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
    guessed_tokens: int = 0  # draft tokens that speculative decoding proposed
    accepted_tokens: int = 0  # those of them that were accepted
    steps: int | None = None  # rises while the engine works; None where it does not count
