"""One interface to LLM inference engines. Importing this imports neither torch nor transformers."""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "AccessError",
    "Activations",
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
    "Pooled",
    "RankedDocument",
    "RequestCancelledError",
    "RequestConfig",
    "ResultTimeoutError",
    "Score",
    "Steering",
    "ToolCall",
    "UnsupportedError",
    "UsageInfo",
    "compare",
    "hookimpl",
    "list_backends",
    "load_engine",
    "read_output",
    "run_batch",
]

# Names load on first use, lightest module first, so that `--help` and plugins' entry points need no request models.
_MODULES = (
    "contract.errors",
    "contract.capabilities",
    "plugins.hooks",
    "plugins.registry",
    "runtime.load",
    "contract.activations",
    "contract.requests",
    "contract.responses",
    "contract.pooling",
    "contract.reports",
    "contract.metrics",
    "contract.base",
    "runtime.handle",
    "runtime.engine",
    "apps.comparison",
    "apps.jobs.batch",
    "apps.jobs.frames",
)

if TYPE_CHECKING:
    from framework.apps.comparison import Comparison, compare
    from framework.apps.jobs.batch import run_batch
    from framework.apps.jobs.frames import read_output
    from framework.contract.activations import Activations, Steering
    from framework.contract.base import BaseInferEngine
    from framework.contract.capabilities import Capabilities
    from framework.contract.errors import (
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
    from framework.contract.metrics import InferStats, Metric
    from framework.contract.pooling import Pooled, RankedDocument
    from framework.contract.reports import EngineInfo, EngineStats
    from framework.contract.requests import InferRequest, RequestConfig
    from framework.contract.responses import (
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
    from framework.plugins.hooks import Backend, hookimpl
    from framework.plugins.registry import list_backends
    from framework.runtime.engine import InferEngine
    from framework.runtime.handle import InferHandle
    from framework.runtime.load import load_engine
else:

    def __getattr__(name: str) -> object:
        for module in _MODULES if name in __all__ else ():
            if (value := getattr(importlib.import_module(f"{__name__}.{module}"), name, None)) is not None:
                globals()[name] = value
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__all__)
