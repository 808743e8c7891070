"""What a backend or another plugin is built from. docs/plugins.md says what each name is for."""

from framework.contract.capabilities import NEUTRAL_VALUES
from framework.contract.download import download
from framework.contract.errors import engine_error, missing_extra, one_line, unknown_name
from framework.contract.image_parts import with_image_parts
from framework.contract.options import EngineOptions, LocalOptions
from framework.contract.pooling import PoolingConfig, PoolingInput, PoolingMode
from framework.contract.responses import FinishReason, TokenLogprob, TopLogprob
from framework.contract.schema import StrictModel
from framework.contract.seeds import RepeatSeeds, fresh_seed
from framework.contract.tool_definitions import with_arguments_as
from framework.pipeline.background import Background
from framework.pipeline.constraints.grammars import arguments_schema, whole_grammar
from framework.pipeline.loading.adapter_weights import adapter_weights
from framework.pipeline.loading.checkpoint import Checkpoint, context_length
from framework.pipeline.loading.companions import load_companions
from framework.pipeline.loading.failures import explain_failures
from framework.pipeline.loading.gguf.tensor import GgufTensor, GgufWeights
from framework.pipeline.loading.lazy_weight import LazyWeight
from framework.pipeline.loading.machine import available_cores, available_memory, require_memory, torch_dtype
from framework.pipeline.loading.named_tensors import base_model, lazy_weights, named_tensors, unwrapped
from framework.pipeline.loading.opening import open_checkpoint
from framework.pipeline.loading.peft_loading import adapter_vocabulary, with_adapter
from framework.pipeline.loading.pretrained import load_pretrained
from framework.pipeline.loading.stored_weights import mapped_tensors
from framework.pipeline.loading.tokenizers import given_tokenizer
from framework.pipeline.output.answers import parse_answer
from framework.pipeline.output.choice import Token
from framework.pipeline.output.deltas import merge_delta
from framework.pipeline.output.generation import Generation
from framework.pipeline.output.thinking import ThoughtSplitter
from framework.pipeline.pooling.finishing import finish_pooling
from framework.pipeline.pooling.pooler import Pooler
from framework.pipeline.pooling.reading import read_pooler
from framework.pipeline.prepare.control_tokens import ControlTokens
from framework.pipeline.prepare.preparer import ModelText, PreparedRequest
from framework.pipeline.schemas.classes import schema_of
from framework.pipeline.schemas.enforceable import enforceable_schema
from framework.pipeline.schemas.validation import schema_problem
from framework.pipeline.tools.formats import ToolFormat, WrittenCall
from framework.pipeline.vision.prompts import ImagePrompts, PromptImage
from framework.pipeline.vocabulary import Vocabulary
from framework.plugins.discovery import registered
from framework.runtime.async_engine import AsyncEngine, LoopThread, Worker
from framework.runtime.bare import as_engine
from framework.runtime.changes import PauseMode, RunningRequests, SleepLevel, check_change
from framework.runtime.fingerprint import ModelOrigin, unidentified
from framework.runtime.lanes import SMALL_TASK, run_in_lane
from framework.runtime.step_loop import Stepper
from framework.runtime.stepping import SteppingEngine

__all__ = [
    "NEUTRAL_VALUES",
    "SMALL_TASK",
    "AsyncEngine",
    "Background",
    "Checkpoint",
    "ControlTokens",
    "EngineOptions",
    "FinishReason",
    "Generation",
    "GgufTensor",
    "GgufWeights",
    "ImagePrompts",
    "LazyWeight",
    "LocalOptions",
    "LoopThread",
    "ModelOrigin",
    "ModelText",
    "PauseMode",
    "Pooler",
    "PoolingConfig",
    "PoolingInput",
    "PoolingMode",
    "PreparedRequest",
    "PromptImage",
    "RepeatSeeds",
    "RunningRequests",
    "SleepLevel",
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
    "adapter_vocabulary",
    "adapter_weights",
    "arguments_schema",
    "as_engine",
    "available_cores",
    "available_memory",
    "base_model",
    "check_change",
    "context_length",
    "download",
    "enforceable_schema",
    "engine_error",
    "explain_failures",
    "finish_pooling",
    "fresh_seed",
    "given_tokenizer",
    "lazy_weights",
    "load_companions",
    "load_pretrained",
    "mapped_tensors",
    "merge_delta",
    "missing_extra",
    "named_tensors",
    "one_line",
    "open_checkpoint",
    "parse_answer",
    "read_pooler",
    "registered",
    "require_memory",
    "run_in_lane",
    "schema_of",
    "schema_problem",
    "torch_dtype",
    "unidentified",
    "unknown_name",
    "unwrapped",
    "whole_grammar",
    "with_adapter",
    "with_arguments_as",
    "with_image_parts",
]
