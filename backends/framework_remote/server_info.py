"""What a server says that it runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from framework_remote.model_names import path_parts

OWN_KIND = "framework-infer"  # this project's server, as it names itself in /models

_DECIDE_ANSWERS = ("kind", "model", "revision", "dtype", "context", "max_prompt_tokens", "deterministic", "pooling")


@dataclass(frozen=True, kw_only=True)
class ServerInfo:
    kind: str
    model: str  # its own name for the model
    states_model: bool = False  # otherwise `model` is only the name that was asked for
    aliases: frozenset[str] = frozenset()  # its other names for the same model
    checkpoint: str | None = None  # the hub id or folder that it loaded
    weights_file: str | None = None  # or the one file
    adapter_path: str | None = None  # where `model` is an adapter on that checkpoint
    context: int = 0  # 0 where it does not say
    max_prompt_tokens: int = 0
    max_output_tokens: int = 0
    takes_images: bool = False
    adaptive_thinking: bool = True  # unless it says that it needs a budget
    deterministic: bool = False
    template_takes_tools: bool = True  # unless it says otherwise
    answers_in_ids: bool = True  # where its kind can
    pooling: Mapping[str, Any] = field(default_factory=dict, hash=False)  # fields of `info`, from our own server
    version: str = "unknown"
    revision: str | None = None
    dtype: str | None = None

    @property
    def source(self) -> str:
        """Where its weights came from, as far as it says."""
        return self.adapter_path or self.checkpoint or self.weights_file or self.model

    def difference_from(self, other: "ServerInfo") -> str | None:
        """What would make an answer depend on which of the two gave it."""
        for name in _DECIDE_ANSWERS:
            if getattr(self, name) != getattr(other, name):
                return f"its {name} is {getattr(self, name)!r:.200}, not {getattr(other, name)!r:.200}"
        for own, expected in ((self.source, other.source), (self.checkpoint or "", other.checkpoint or "")):
            if path_parts(own) != path_parts(expected):
                return f"its checkpoint is {own!r:.200}, not {expected!r:.200}"
        return None
