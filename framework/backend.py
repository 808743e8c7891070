"""What a backend is built from. With `framework` and `framework.sampling`, this is the whole public API."""

from framework.checkpoint import Checkpoint, context_length, given_tokenizer
from framework.choice import Token
from framework.errors import engine_error, one_line
from framework.generation import Generation
from framework.load_failures import explain_failures
from framework.machine import available_cores, available_memory, require_memory
from framework.options import EngineOptions, LocalOptions
from framework.preparation import ModelText, PreparedRequest
from framework.stepping import Stepper, SteppingEngine

__all__ = [
    "Checkpoint",
    "EngineOptions",
    "Generation",
    "LocalOptions",
    "ModelText",
    "PreparedRequest",
    "Stepper",
    "SteppingEngine",
    "Token",
    "available_cores",
    "available_memory",
    "context_length",
    "engine_error",
    "explain_failures",
    "given_tokenizer",
    "one_line",
    "require_memory",
]
