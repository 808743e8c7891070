"""What a backend is built from. The other public modules are `framework`, `framework.sampling` and `.testing`."""

from framework.async_engine import AsyncEngine, LoopThread, Worker
from framework.capabilities import NEUTRAL_VALUES
from framework.checkpoint import Checkpoint, context_length, given_tokenizer
from framework.choice import Token
from framework.errors import engine_error, missing_extra, one_line, unknown_name
from framework.generation import Generation
from framework.images import with_image_parts
from framework.load_failures import explain_failures
from framework.machine import available_cores, available_memory, require_memory
from framework.options import EngineOptions, LocalOptions
from framework.plugins import registered
from framework.preparation import ModelText, PreparedRequest
from framework.responses import FinishReason, TokenLogprob, TopLogprob
from framework.stepping import Stepper, SteppingEngine
from framework.vocabulary import Vocabulary

__all__ = [
    "NEUTRAL_VALUES",
    "AsyncEngine",
    "Checkpoint",
    "EngineOptions",
    "FinishReason",
    "Generation",
    "LocalOptions",
    "LoopThread",
    "ModelText",
    "PreparedRequest",
    "Stepper",
    "SteppingEngine",
    "Token",
    "TokenLogprob",
    "TopLogprob",
    "Vocabulary",
    "Worker",
    "available_cores",
    "available_memory",
    "context_length",
    "engine_error",
    "explain_failures",
    "given_tokenizer",
    "missing_extra",
    "one_line",
    "registered",
    "require_memory",
    "unknown_name",
    "with_image_parts",
]
