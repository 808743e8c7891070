"""One interface to LLM inference engines. Importing this imports neither torch nor transformers."""

from framework.base import BaseInferEngine
from framework.capabilities import Capabilities, EngineInfo, EngineStats
from framework.engine import InferEngine
from framework.errors import (
    BatchError,
    EngineError,
    InferError,
    InvalidRequestError,
    LoadError,
    RequestCancelledError,
    ResultTimeoutError,
    UnsupportedError,
)
from framework.handle import InferHandle
from framework.hooks import Backend, hookimpl
from framework.metrics import InferStats, Metric
from framework.registry import list_backends, load_engine
from framework.requests import InferRequest, RequestConfig
from framework.responses import (
    ChatCompletionResponse,
    ChatCompletionResponseChoice,
    ChatCompletionResponseStreamChoice,
    ChatCompletionStreamResponse,
    ChatMessage,
    DeltaMessage,
    UsageInfo,
)

__all__ = [
    "Backend",
    "BaseInferEngine",
    "BatchError",
    "Capabilities",
    "ChatCompletionResponse",
    "ChatCompletionResponseChoice",
    "ChatCompletionResponseStreamChoice",
    "ChatCompletionStreamResponse",
    "ChatMessage",
    "DeltaMessage",
    "EngineError",
    "EngineInfo",
    "EngineStats",
    "InferEngine",
    "InferError",
    "InferHandle",
    "InferRequest",
    "InferStats",
    "InvalidRequestError",
    "LoadError",
    "Metric",
    "RequestCancelledError",
    "RequestConfig",
    "ResultTimeoutError",
    "UnsupportedError",
    "UsageInfo",
    "hookimpl",
    "list_backends",
    "load_engine",
]
