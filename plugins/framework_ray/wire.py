"""What passes between the engine and a replica."""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ray import cloudpickle

from framework import Capabilities, EngineInfo, InferRequest, RequestConfig


class Order(NamedTuple):
    request: InferRequest
    config: RequestConfig  # resolved, with its seed, so that any replica gives the same response
    live: bool
    continuations: Sequence[list[int]]  # to be scored after the request


@dataclass(frozen=True)
class Description:
    info: EngineInfo
    capabilities: Capabilities
    steered: bool
    adapters: Mapping[str, Any]
    logged: Sequence[tuple[int, str]]  # while it loaded: the level and the message


def pack(value: object) -> bytes:
    """Each request's values are packed apart, so that one which cannot travel fails alone."""
    return bytes(cloudpickle.dumps(value))


def unpack(data: bytes) -> Any:
    return pickle.loads(data)
