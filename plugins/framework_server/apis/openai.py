"""What /v1/chat/completions and /v1/completions share."""

import time
import uuid
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from framework import UnsupportedError, UsageInfo
from framework.backend import TokenLogprob
from framework.bodies import Fields
from framework_server.handler import Handler, RequestName
from framework_server.model import ServedModel


def reasoning_tokens(usage: UsageInfo) -> int | None:
    return None if usage.completion_tokens_details is None else usage.completion_tokens_details.reasoning_tokens


def usage_body(usages: Sequence[UsageInfo]) -> dict[str, Any]:
    prompt, completion = sum(each.prompt_tokens for each in usages), sum(each.completion_tokens for each in usages)
    reasoning = [count for each in usages if (count := reasoning_tokens(each)) is not None]
    return {
        **_counts(prompt, completion),
        **({"completion_tokens_details": {"reasoning_tokens": sum(reasoning)}} if reasoning else {}),
        "prompt_tokens_details": {"cached_tokens": sum(each.prompt_tokens_details.cached_tokens for each in usages)},
    }


def _counts(prompt: int, completion: int) -> dict[str, int]:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def prompt_logprobs_body(entries: Sequence[TokenLogprob | None]) -> list[dict[str, Any] | None]:
    """vLLM's and ms-swift's shape."""

    def row(entry: TokenLogprob) -> dict[str, Any]:
        ranked = [(getattr(entry, "rank", None), entry), *enumerate(entry.top_logprobs, 1)]
        return {
            str(each.token_id): {"logprob": each.logprob, "rank": rank, "decoded_token": each.token}
            for rank, each in ranked
        }

    return [row(entry) if entry else None for entry in entries]


class OpenAIHandler(Handler):
    id_prefix: ClassVar[str]

    def __init__(self, fields: Fields, model: ServedModel) -> None:
        self._model = model
        self._adapter = model.adapter_for(fields.get("model", str), fields.get("adapter", str))
        self._request_id = fields.get("request_id", RequestName | int)
        self._returns_ids = True in [fields.get(name, bool) for name in ("return_token_ids", "return_details")]
        self._streams = fields.get("stream", bool, False)
        self._names_by_id = fields.get("return_tokens_as_token_ids", bool, False)
        options = fields.inner("stream_options")
        self._include_usage = options.get("include_usage", bool)
        self._running_usage = options.get("continuous_usage_stats", bool)
        options.allow("include_obfuscation")
        options.finish()
        self._header = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": self._adapter or model.name,
            **({} if self._request_id is None else {"request_id": self._request_id}),
        }
        self._usages: dict[int, UsageInfo] = {}
        self._open_choices = self._written = 0
        self._prompts: list[list[int] | None] = []

    def _finish_setup(self, stream_object: str) -> None:
        """Called once `calls` is set."""
        self._chunk_header = {**self._header, "object": stream_object}
        self._open_choices = sum(call.config.n for call in self.calls)
        if self.calls[0].config.stream and (self._returns_ids or self._running_usage):  # no chunk has the prompt
            self._prompts = [self._model.prompt_ids(call.request) for call in self.calls]
            if self._running_usage and not self._model.returns_ids:
                raise UnsupportedError("continuous_usage_stats needs an engine that returns token ids")

    def _choice_extras(self, choice: Any) -> dict[str, Any]:
        extras = {"token_ids": choice.token_ids} if self._returns_ids else {}
        if choice.finish_reason:
            extras["stop_reason"] = choice.stop_reason
        if choice.hidden_states is not None:
            extras["hidden_states"] = choice.hidden_states
        for name in ("sampling_mask", "weight_versions"):
            if values := getattr(choice, name, None):
                extras[name] = values
        return extras

    def _chunk(self, number: int, chunk: Any, choices: list[dict[str, Any]]) -> dict[str, Any]:
        if chunk.usage is not None:
            self._usages[number] = chunk.usage
        for choice in chunk.choices:
            self._open_choices -= choice.finish_reason is not None
            if self._running_usage:
                self._written += len(choice.token_ids or ())
        return self._event(choices) | (extra_fields([chunk]) if chunk.usage is not None else {})

    def _event(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        body: dict[str, Any] = {**self._chunk_header, "choices": choices}
        if self._running_usage:
            body["usage"] = _counts(sum(len(prompt or ()) for prompt in self._prompts), self._written)
        elif self._include_usage:
            body["usage"] = None
        elif self._include_usage is None and self._open_choices <= 0 and len(self._usages) == len(self.calls):
            body["usage"] = usage_body(list(self._usages.values()))  # ms-swift's client reads it without asking
        return body

    def last_events(self) -> Iterable[Any]:
        if self._include_usage and len(self._usages) == len(self.calls):
            yield {**self._chunk_header, "choices": [], "usage": usage_body(list(self._usages.values()))}


def extra_fields(responses: Sequence[Any]) -> dict[str, Any]:
    """The contract's `inexact` and `weight_version`, where they are set."""
    inexact = list(dict.fromkeys(name for response in responses for name in getattr(response, "inexact", None) or ()))
    versions = {getattr(response, "weight_version", None) for response in responses} - {None}
    return {
        **({"inexact": inexact} if inexact else {}),
        **({"weight_version": versions.pop()} if len(versions) == 1 else {}),
    }
