"""This project's own server. It speaks vLLM's dialect, and gives every field the contract's meaning."""

from typing import Any

from framework_remote import capabilities
from framework_remote.dialect import Call
from framework_remote.dialects.vllm import VLLMDialect


class OwnDialect(VLLMDialect):
    capabilities = capabilities.OWN

    def body(self, call: Call) -> dict[str, Any]:
        return super().body(call) | {"seed": call.seed(None), "logprobs_mode": call.request.config.logprobs_mode}
