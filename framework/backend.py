"""What a backend or a tool format is built from. docs/architecture.md lists the other public modules."""

from framework.capabilities import NEUTRAL_VALUES
from framework.errors import engine_error, one_line, unknown_name
from framework.loading.checkpoint import Checkpoint, context_length, given_tokenizer
from framework.loading.failures import explain_failures
from framework.loading.machine import available_cores, available_memory, require_memory
from framework.options import EngineOptions, LocalOptions
from framework.output.choice import Token
from framework.output.generation import Generation
from framework.prepare.preparer import ModelText, PreparedRequest
from framework.responses import FinishReason, TokenLogprob, TopLogprob
from framework.running.async_engine import AsyncEngine, LoopThread, Worker
from framework.running.step_loop import Stepper
from framework.running.stepping import SteppingEngine
from framework.tools.formats import ToolFormat, WrittenCall
from framework.vision.urls import with_image_parts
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
    "ToolFormat",
    "TopLogprob",
    "Vocabulary",
    "Worker",
    "WrittenCall",
    "available_cores",
    "available_memory",
    "context_length",
    "engine_error",
    "explain_failures",
    "given_tokenizer",
    "one_line",
    "require_memory",
    "unknown_name",
    "with_image_parts",
]
