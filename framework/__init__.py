"""One interface to LLM inference engines. Importing this imports neither torch nor transformers."""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "AccessError",
    "Backend",
    "BaseInferEngine",
    "BatchError",
    "Capabilities",
    "ChatCompletionResponse",
    "ChatCompletionResponseChoice",
    "ChatCompletionResponseStreamChoice",
    "ChatCompletionStreamResponse",
    "ChatMessage",
    "Comparison",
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
    "Score",
    "ToolCall",
    "UnsupportedError",
    "UsageInfo",
    "compare",
    "hookimpl",
    "list_backends",
    "load_engine",
    "run_batch",
]

# Names load on first use, lightest module first, so that `--help` and plugins' entry points need no request models.
_MODULES = (
    "errors",
    "capabilities",
    "hooks",
    "registry",
    "requests",
    "responses",
    "reports",
    "metrics",
    "base",
    "handle",
    "engine",
    "comparison",
    "jobs.batch",
)

if TYPE_CHECKING:
    from framework.base import BaseInferEngine
    from framework.capabilities import Capabilities
    from framework.comparison import Comparison, compare
    from framework.engine import InferEngine
    from framework.errors import (
        AccessError,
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
    from framework.jobs.batch import run_batch
    from framework.metrics import InferStats, Metric
    from framework.registry import list_backends, load_engine
    from framework.reports import EngineInfo, EngineStats
    from framework.requests import InferRequest, RequestConfig
    from framework.responses import (
        ChatCompletionResponse,
        ChatCompletionResponseChoice,
        ChatCompletionResponseStreamChoice,
        ChatCompletionStreamResponse,
        ChatMessage,
        DeltaMessage,
        Score,
        ToolCall,
        UsageInfo,
    )
else:

    def __getattr__(name: str) -> object:
        for module in _MODULES if name in __all__ else ():
            if (value := getattr(importlib.import_module(f"{__name__}.{module}"), name, None)) is not None:
                globals()[name] = value
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__all__)
