"""What OpenAI's two routes share. They also take the contract's fields by their own names, and vLLM's."""

import time
import uuid
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from framework import UnsupportedError, UsageInfo
from framework.backend import TokenLogprob
from framework_server.bodies import Fields, set_once
from framework_server.dialects.constraints import with_constraint
from framework_server.model import ServedModel
from framework_server.plan import Plan, RequestName

# Listed, not derived, so that a new field of RequestConfig is never open to clients by accident.
_CONFIG_FIELDS = (
    *("max_tokens", "min_tokens", "temperature", "top_k", "top_p", "min_p", "logit_bias", "seed", "n"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "logprobs_mode"),
    *("stop", "stop_token_ids", "ignore_eos", "include_stop_str_in_output", "skip_special_tokens"),
    *("prompt_logprobs", "prompt_logprobs_start", "return_hidden_states", "thinking_token_budget", "split_reasoning"),
    *("json_schema", "regex", "choices", "grammar", "structured_outputs_regex"),
    *("num_beams", "length_penalty", "best_of"),
)
_HARMLESS = (
    *("user", "metadata", "safety_identifier", "service_tier", "prediction", "spaces_between_special_tokens"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)
_REFUSED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("reasoning_effort", "audio", "web_search_options", "moderation", "function_call"), ()),
    **dict.fromkeys(("truncate_prompt_tokens", "cache_salt", "allowed_token_ids", "logprob_token_ids"), ()),
    **dict.fromkeys(("functions", "bad_words", "logits_processors"), ([],)),
    **dict.fromkeys(("store", "use_beam_search"), (False,)),
    "extra_body": ({},),
    "priority": (0,),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}


def read_config(fields: Fields) -> dict[str, Any]:
    """All but the logprobs, which the two routes ask for differently."""
    fields.allow(*_HARMLESS)
    fields.refuse_unless(_REFUSED)
    config = fields.pick(_CONFIG_FIELDS) | {"stream": fields.get("stream", bool, False)}
    set_once(config, "max_tokens", fields.get("max_completion_tokens"), "max_completion_tokens")
    return with_constraint(config, fields)


def usage_body(usages: Sequence[UsageInfo]) -> dict[str, Any]:
    prompt, completion = sum(each.prompt_tokens for each in usages), sum(each.completion_tokens for each in usages)
    return {
        **_counts(prompt, completion),
        "prompt_tokens_details": {"cached_tokens": sum(each.prompt_tokens_details.cached_tokens for each in usages)},
    }


def _counts(prompt: int, completion: int) -> dict[str, int]:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def prompt_logprobs_body(entries: Sequence[TokenLogprob | None]) -> list[dict[str, Any] | None]:
    """vLLM's and ms-swift's shape. A token that is not among the candidates has no rank."""

    def row(entry: TokenLogprob) -> dict[str, Any]:
        ranked = [(None, entry), *enumerate(entry.top_logprobs, 1)]
        return {
            str(each.token_id): {"logprob": each.logprob, "rank": rank, "decoded_token": each.token}
            for rank, each in ranked
        }

    return [row(entry) if entry else None for entry in entries]


class OpenAIPlan(Plan):
    id_prefix: ClassVar[str]

    def __init__(self, fields: Fields, model: ServedModel) -> None:
        self._model = model
        self._adapter = model.adapter_for(fields.get("model", str), fields.get("adapter", str))
        self._request_id = fields.get("request_id", RequestName | int)
        wishes = [fields.get(name, bool) for name in ("return_token_ids", "return_details")]
        self._returns_ids = any(wishes)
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

    def _settle(self, stream_object: str) -> None:
        """Called once `jobs` is set."""
        self._chunk_header = {**self._header, "object": stream_object}
        self._open_choices = sum(job.config.n for job in self.jobs)
        if self.jobs[0].config.stream and (self._returns_ids or self._running_usage):  # no chunk tells the prompt
            self._prompts = [self._model.prompt_ids(job.request) for job in self.jobs]
            if self._running_usage and not self._model.tells_ids:
                raise UnsupportedError("continuous_usage_stats needs an engine that tells token ids")

    def _choice_extras(self, choice: Any) -> dict[str, Any]:
        extras = {"token_ids": choice.token_ids} if self._returns_ids else {}
        if choice.finish_reason:
            extras["stop_reason"] = choice.stop_reason
        if choice.hidden_states is not None:
            extras["hidden_states"] = choice.hidden_states
        return extras

    def _chunk(self, number: int, chunk: Any, choices: list[dict[str, Any]]) -> dict[str, Any]:
        if chunk.usage is not None:
            self._usages[number] = chunk.usage
        for choice in chunk.choices:
            self._open_choices -= choice.finish_reason is not None
            if self._running_usage:
                self._written += len(choice.token_ids or ())
        return self._event(choices) | (remarks([chunk]) if chunk.usage is not None else {})

    def _event(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        body: dict[str, Any] = {**self._chunk_header, "choices": choices}
        if self._running_usage:
            body["usage"] = _counts(sum(len(prompt or ()) for prompt in self._prompts), self._written)
        elif self._include_usage:
            body["usage"] = None
        elif self._include_usage is None and self._open_choices <= 0 and len(self._usages) == len(self.jobs):
            body["usage"] = usage_body(list(self._usages.values()))  # ms-swift's client reads it without asking
        return body

    def last_events(self) -> Iterable[Any]:
        if self._include_usage and len(self._usages) == len(self.jobs):
            yield {**self._chunk_header, "choices": [], "usage": usage_body(list(self._usages.values()))}


def remarks(responses: Sequence[Any]) -> dict[str, Any]:
    """What the contract tells beside an answer, where there is something to tell."""
    inexact = list(dict.fromkeys(name for response in responses for name in getattr(response, "inexact", None) or ()))
    versions = {getattr(response, "weight_version", None) for response in responses} - {None}
    return {
        **({"inexact": inexact} if inexact else {}),
        **({"weight_version": versions.pop()} if len(versions) == 1 else {}),
    }
