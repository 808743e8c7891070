"""Helpers for the backends and plugins that are released with the framework. Any release may change them."""

from framework.constraints.grammars import arguments_schema, whole_grammar
from framework.constraints.schemas import schema_of
from framework.errors import missing_extra
from framework.loading.companions import load_companions
from framework.loading.machine import torch_dtype
from framework.loading.named_tensors import named_tensors, unwrapped
from framework.output.choice import parse_answer
from framework.output.deltas import merge_delta
from framework.output.thinking import ThoughtSplitter
from framework.plugins import registered
from framework.running.background import Background
from framework.schema import StrictModel
from framework.seeds import RepeatSeeds, fresh_seed
from framework.tools.definitions import with_arguments_as
from framework.vision.prompts import ImagePrompts, PromptImage

__all__ = [
    "Background",
    "ImagePrompts",
    "PromptImage",
    "RepeatSeeds",
    "StrictModel",
    "ThoughtSplitter",
    "arguments_schema",
    "fresh_seed",
    "load_companions",
    "merge_delta",
    "missing_extra",
    "named_tensors",
    "parse_answer",
    "registered",
    "schema_of",
    "torch_dtype",
    "unwrapped",
    "whole_grammar",
    "with_arguments_as",
]
