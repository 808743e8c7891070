"""What passes between the engine and a replica."""

import io
import pickle
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ray import cloudpickle

from framework import Capabilities, EngineInfo, InferRequest, RequestConfig
from framework.backend import ModelText, PoolingConfig, PoolingInput

_LOCK = type(threading.Lock())


class Order(NamedTuple):
    request: InferRequest
    config: RequestConfig  # resolved, with its seed, so that any replica gives the same response
    live: bool
    continuations: Sequence[list[int]]  # to be scored after the request
    pooling: tuple[PoolingInput, PoolingConfig] | None = None  # in place of all the above


@dataclass(frozen=True)
class Description:
    info: EngineInfo
    capabilities: Capabilities
    steered: bool
    adapters: Mapping[str, str]
    weight_version: int | None
    logged: Sequence[tuple[int, str]]  # while it loaded: the level and the message


def pack(value: object) -> bytes:
    """Each request's values are packed apart, so that one which cannot travel fails alone."""
    return bytes(cloudpickle.dumps(value))


class _WithNewLocks(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        return (threading.Lock, ()) if isinstance(value, _LOCK) else super().reducer_override(value)


def pack_text(text: ModelText | None) -> bytes:
    """Its locks guard only its own caches, so a copy can have new ones."""
    _WithNewLocks(packed := io.BytesIO()).dump(text)
    return packed.getvalue()


def unpack(data: bytes) -> Any:
    return pickle.loads(data)
