"""What a backend is built from. The other public modules are `framework` and its `sampling`, `decoding`,
`commands` and `testing`.
"""

from framework.capabilities import NEUTRAL_VALUES
from framework.constraints.grammars import arguments_schema, whole_grammar
from framework.constraints.schemas import schema_of
from framework.errors import AccessError, engine_error, missing_extra, one_line, unknown_name
from framework.loading.checkpoint import Checkpoint, context_length, given_tokenizer
from framework.loading.companions import load_companions
from framework.loading.failures import explain_failures
from framework.loading.machine import available_cores, available_memory, require_memory, torch_dtype
from framework.loading.named_tensors import named_tensors
from framework.options import EngineOptions, LocalOptions
from framework.output.choice import Token, parse_answer
from framework.output.deltas import merge_delta
from framework.output.generation import Generation
from framework.output.thinking import ThoughtSplitter
from framework.plugins import registered
from framework.prepare.preparer import ModelText, PreparedRequest
from framework.responses import FinishReason, TokenLogprob, TopLogprob
from framework.running.async_engine import AsyncEngine, LoopThread, Worker
from framework.running.background import Background
from framework.running.step_loop import Stepper
from framework.running.stepping import SteppingEngine
from framework.schema import StrictModel
from framework.seeds import RepeatSeeds, fresh_seed
from framework.tools.definitions import with_arguments_as
from framework.tools.formats import ToolFormat, WrittenCall
from framework.vision.prompts import ImagePrompts, PromptImage
from framework.vision.urls import with_image_parts
from framework.vocabulary import Vocabulary

__all__ = [
    "NEUTRAL_VALUES",
    "AccessError",
    "AsyncEngine",
    "Background",
    "Checkpoint",
    "EngineOptions",
    "FinishReason",
    "Generation",
    "ImagePrompts",
    "LocalOptions",
    "LoopThread",
    "ModelText",
    "PreparedRequest",
    "PromptImage",
    "RepeatSeeds",
    "Stepper",
    "SteppingEngine",
    "StrictModel",
    "ThoughtSplitter",
    "Token",
    "TokenLogprob",
    "ToolFormat",
    "TopLogprob",
    "Vocabulary",
    "Worker",
    "WrittenCall",
    "arguments_schema",
    "available_cores",
    "available_memory",
    "context_length",
    "engine_error",
    "explain_failures",
    "fresh_seed",
    "given_tokenizer",
    "load_companions",
    "merge_delta",
    "missing_extra",
    "named_tensors",
    "one_line",
    "parse_answer",
    "registered",
    "require_memory",
    "schema_of",
    "torch_dtype",
    "unknown_name",
    "whole_grammar",
    "with_arguments_as",
    "with_image_parts",
]
