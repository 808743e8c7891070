"""This project's own server. It has vLLM's API, and gives every field the contract's meaning."""

import dataclasses
import json
import re
from typing import Any

from framework.backend import PreparedRequest, whole_grammar
from framework_remote import capabilities
from framework_remote.clients.vllm import VLLMClient
from framework_remote.relay.types import ChildRequest

_LITERAL_OR_PART = re.compile(r'"(?:\\.|[^"\\])*"|@(part\d+)')


class FrameworkInferClient(VLLMClient):
    capabilities = capabilities.OWN
    follows_contract = True

    def body(self, child: ChildRequest) -> dict[str, Any]:
        request, config = child.request, child.request.config
        own: dict[str, Any] = {
            "seed": child.seed(None),
            "logprobs_mode": config.logprobs_mode,
            "return_sampling_mask": config.return_sampling_mask or None,
            "thinking_token_budget": config.thinking_token_budget,
        }
        if request.reply.constrained and request.reply.thinking is not None:
            own["split_reasoning"] = True
        if request.reply.constrained and request.reply.calling is not None:
            own["structured_outputs"] = {"grammar": self._calls_grammar(request)}
        return super().body(child) | {name: value for name, value in own.items() if value is not None}

    def _calls_grammar(self, request: PreparedRequest) -> str:
        """The very grammar that a local engine would use, as one Lark text. The server adds the thinking."""
        reply = dataclasses.replace(request.reply, thinking=None)
        top, *parts = json.loads(whole_grammar(request.source, request.config, reply, self.vocabulary.special_id))[
            "grammars"
        ]
        inline = {
            part["name"]: f"%json {json.dumps(part['json_schema'])}"
            if "json_schema" in part
            else f"%lark {{\n{part['lark_grammar']}\n}}"
            for part in parts
        }
        return _LITERAL_OR_PART.sub(lambda found: inline[found[1]] if found[1] else found[0], top["lark_grammar"])
