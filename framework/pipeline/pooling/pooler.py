"""What a checkpoint says about pooling, and what a request wants of it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

from framework.contract.errors import UnsupportedError
from framework.contract.pooling import PoolingConfig, PoolingMode

# By the names of torch's modules, which is how sentence-transformers saves them.
ACTIVATIONS = ("Identity", "Tanh", "ReLU", "Sigmoid")


class Dense(NamedTuple):
    """A linear layer on the pooled embedding."""

    weight: Any  # a NumPy array
    bias: Any
    activation: str


@dataclass(frozen=True, kw_only=True, eq=False)
class Pooler:
    """All that a checkpoint says about a model that reads text and does not write it."""

    task: Literal["embed", "classify", "token_classify"]
    model_class: str = ""  # as the config's `architectures` names it
    max_length: int | None = None  # sentence-transformers' max_seq_length
    lowercase: bool = False
    # Of a classifier.
    labels: tuple[str, ...] = ()
    multi_label: bool = False
    pad_token_id: int | None = None  # a decoder is classified at its last token that is not this
    score_activation: str = "Sigmoid"  # turns the one logit of a reranker into its score
    # Of an embedding model.
    modes: tuple[PoolingMode, ...] = ()  # their results are concatenated
    include_prompt: bool = True
    dense: tuple[Dense, ...] = ()
    normalize: bool = False
    size: int = 0  # of a whole embedding
    dimensions: int | None = None  # how much of it is kept by default
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None

    def info(self) -> dict[str, Any]:
        """Its fields of `EngineInfo`."""
        if self.task == "embed":
            return {"task": self.task, "embedding_size": self.dimensions or self.size, "prompts": dict(self.prompts)}
        return {"task": self.task, "labels": list(self.labels), "multi_label": self.multi_label}

    def context(self, positions: int, tokenizer: Any, max_model_len: int | None) -> int:
        """The longest input. Unless the caller sets it, that is as long as the model was trained on."""
        return positions if max_model_len else min(positions, self.max_length or int(tokenizer.model_max_length))

    def digest(self) -> str:
        total = hashlib.sha256(
            repr([getattr(self, each.name) for each in fields(self) if each.name != "dense"]).encode()
        )
        for weight, bias, activation in self.dense:
            total.update(weight.tobytes() + (b"" if bias is None else bias.tobytes()) + activation.encode())
        return "sha256:" + total.hexdigest()


def wrong_task(task: str, wanted: str) -> UnsupportedError:
    kind, advice = {
        "generate": ("a language model", "load one that was trained to"),
        "embed": ("an embedding model", "use embed"),
        "classify": ("a classifier", "use classify or rerank"),
        "token_classify": ("a classifier of tokens", "use classify"),
    }[task]
    if (task, wanted) == ("generate", "embed"):
        advice += ", or load this one with pooling='mean' or pooling='lasttoken'"
    return UnsupportedError(f"this is {kind}, which cannot {wanted}; {advice}")


@dataclass(frozen=True, kw_only=True)
class PoolingRequest:
    """What a prepared request wants in place of tokens."""

    pooler: Pooler
    config: PoolingConfig
    given: Any  # the input, as it was written
    first: int  # the position of the first row that it needs
    token_type_ids: list[int] | None = None  # of a pair
