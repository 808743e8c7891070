"""From a model's last rows to an embedding, logits or a score. Each input is reduced alone, so no batch shows in it."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from framework.contract.pooling import PoolingMode
from framework.pipeline.pooling.pooler import PoolingRequest

Floats: TypeAlias = npt.NDArray[np.floating[Any]]


def _sigmoid(values: Floats) -> Floats:
    result: Floats = np.exp(-np.logaddexp(0, -values))
    return result


_ACTIVATIONS: Mapping[str, Callable[[Floats], Floats]] = {
    "Identity": lambda values: values,
    "Tanh": np.tanh,
    "ReLU": lambda values: np.maximum(values, 0),
    "Sigmoid": _sigmoid,
}


def reduce_rows(request: PoolingRequest, rows: Floats) -> npt.NDArray[np.float32]:
    """`rows` are the final states or the head's logits, for each position from `first` on."""
    if request.pooler.task == "token_classify":
        return np.array(rows, np.float32)
    if request.config.task == "classify":
        return np.array(rows[0], np.float32)
    values = (
        _embedding(request, rows) if request.config.task == "embed" else _score(request, rows[0].astype(np.float64))
    )
    return values.astype(np.float32)


def _score(request: PoolingRequest, logits: Floats) -> Floats:
    if len(logits) == 2:  # the probability of the second label
        return _sigmoid(logits[1:] - logits[0])
    return _ACTIVATIONS[request.pooler.score_activation](logits)


def _embedding(request: PoolingRequest, rows: Floats) -> Floats:
    pooler, config = request.pooler, request.config
    vector: Floats = np.concatenate([_pool(request, rows, mode) for mode in pooler.modes], dtype=np.float64)
    for weight, bias, activation in pooler.dense:
        vector = _ACTIVATIONS[activation]((weight * vector).sum(1) + (0 if bias is None else bias))
    vector = vector[: config.dimensions or pooler.dimensions]
    if pooler.normalize if config.normalize is None else config.normalize:
        vector = vector / max(np.sqrt(np.square(vector).sum()), 1e-12)
    return vector


def _pool(request: PoolingRequest, rows: Floats, mode: PoolingMode) -> Any:
    if mode in ("cls", "lasttoken"):
        return rows[0 if mode == "cls" else -1]
    if mode == "max":
        return rows.max(0)
    if mode == "weightedmean":
        weights = np.arange(len(rows), dtype=np.float64) + request.first + 1
        return (rows * weights[:, None]).sum(0) / weights.sum()
    return rows.sum(0, np.float64) / (len(rows) if mode == "mean" else np.sqrt(len(rows)))
