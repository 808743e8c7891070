"""From a model's last rows to an embedding, logits or a score. Each input is reduced alone, so no batch shows in it."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from framework.contract.errors import UnsupportedError
from framework.contract.pooling import PoolingConfig, PoolingMode

Floats: TypeAlias = npt.NDArray[np.floating[Any]]


def _sigmoid(values: Floats) -> Floats:
    result: Floats = np.exp(-np.logaddexp(0, -values))
    return result


# By the names of torch's modules, which is how sentence-transformers saves them.
ACTIVATIONS: Mapping[str, Callable[[Floats], Floats]] = {
    "Identity": lambda values: values,
    "Tanh": np.tanh,
    "ReLU": lambda values: np.maximum(values, 0),
    "Sigmoid": _sigmoid,
}


class Dense(NamedTuple):
    """A linear layer on the pooled embedding."""

    weight: Floats
    bias: Floats | None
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
        return {"task": self.task, "labels": list(self.labels)}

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
    first: int  # the position of the first row that it needs
    token_type_ids: list[int] | None = None  # of a pair

    def reduce(self, rows: Floats) -> npt.NDArray[np.float32]:
        """`rows` are the final states or the head's logits, for each position from `first` on."""
        if self.pooler.task == "token_classify":
            return np.array(rows, np.float32)
        if self.config.task == "classify":
            return np.array(rows[0], np.float32)
        values = self._embedding(rows) if self.config.task == "embed" else self._score(rows[0].astype(np.float64))
        return values.astype(np.float32)

    def _score(self, logits: Floats) -> Floats:
        if len(logits) == 2:  # the probability of the second label
            return _sigmoid(logits[1:] - logits[0])
        return ACTIVATIONS[self.pooler.score_activation](logits)

    def _embedding(self, rows: Floats) -> Floats:
        pooler, config = self.pooler, self.config
        vector = np.concatenate([self._pool(rows, mode) for mode in pooler.modes], dtype=np.float64)
        for weight, bias, activation in pooler.dense:
            vector = ACTIVATIONS[activation]((weight * vector).sum(1) + (0 if bias is None else bias))
        vector = vector[: config.dimensions or pooler.dimensions]
        if pooler.normalize if config.normalize is None else config.normalize:
            vector = vector / max(np.sqrt(np.square(vector).sum()), 1e-12)
        return vector

    def _pool(self, rows: Floats, mode: PoolingMode) -> Any:
        if mode in ("cls", "lasttoken"):
            return rows[0 if mode == "cls" else -1]
        if mode == "max":
            return rows.max(0)
        if mode == "weightedmean":
            weights = np.arange(len(rows), dtype=np.float64) + self.first + 1
            return (rows * weights[:, None]).sum(0) / weights.sum()
        return rows.sum(0, np.float64) / (len(rows) if mode == "mean" else np.sqrt(len(rows)))
