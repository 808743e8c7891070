"""For a backend in front of another engine that takes and gives token ids. docs/plugins.md describes these names."""

from framework_remote.relay.constraints import Constraint
from framework_remote.relay.structured import adapt_request
from framework_remote.relay.types import ChildRequest, OutputDelta, finish_reason, scored_token
from framework_remote.relay.vllm_params import vllm_sampling_params, vllm_structured_outputs, vllm_tokens
from framework_remote.relay.writer import relay_choice

__all__ = [
    "ChildRequest",
    "Constraint",
    "OutputDelta",
    "adapt_request",
    "finish_reason",
    "relay_choice",
    "scored_token",
    "vllm_sampling_params",
    "vllm_structured_outputs",
    "vllm_tokens",
]
