"""Reads OpenAI's four shapes of reply: chat or completion, whole or streamed."""

import re
from collections.abc import Mapping
from typing import Any

from framework.backend import FinishReason, TokenLogprob, TopLogprob
from framework_remote.clients.openai_reasoning import ReasoningReader
from framework_remote.relay.types import LOWEST_LOGPROB, OutputDelta, checked_logprob, finish_reason, well_formed

_FINISHES: Mapping[str, FinishReason] = {
    **dict.fromkeys(("stop", "eos", "eos_token", "stop_sequence"), "stop"),
    **dict.fromkeys(("length", "model_length"), "length"),
    **dict.fromkeys(("tool_calls", "function_call"), "tool_calls"),
    "content_filter": "content_filter",
}
_SPELT_BYTES = re.compile(r"bytes:((?:\\x[0-9a-f]{2})+)")  # a token that is part of a character
_STANDARD = ("id", "object", "created", "model", "choices", "usage", "obfuscation", "inexact")


def read_envelope(reply: Mapping[str, Any]) -> OutputDelta:
    """All but the output itself."""
    choice, usage = only_choice(reply), reply.get("usage") or _usage_in(reply.get("timings") or {})
    matched = choice.get("stop_reason") or choice.get("matched_stop")
    return OutputDelta(
        finish=finish_reason(choice.get("finish_reason"), _FINISHES),
        stop_reason=matched if isinstance(matched, str) else None,
        prompt_tokens=_count(usage, "prompt_tokens"),
        completion_tokens=_count(usage, "completion_tokens"),
        cached_tokens=_count(usage.get("prompt_tokens_details") or {}, "cached_tokens"),
        reasoning_tokens=_count(usage.get("completion_tokens_details") or {}, "reasoning_tokens"),
        model=reply.get("model"),
        inexact=inexact_in(reply),
        extra={name: value for name, value in reply.items() if name not in _STANDARD and value is not None},
    )


def inexact_in(reply: Mapping[str, Any]) -> dict[str, str]:
    """This project's server lists them."""
    return {name: "the server says so" for name in reply.get("inexact") or () if isinstance(name, str)}


def only_choice(reply: Mapping[str, Any]) -> Mapping[str, Any]:
    """Empty for an event that holds only the usage."""
    choices = reply.get("choices") or [{}]
    if len(choices) > 1 or (not choices[0] and "choices" not in reply and "usage" not in reply):
        raise ValueError("expected one choice")
    return dict(choices[0])


def read_reply(reply: Mapping[str, Any], top_count: int, reader: ReasoningReader) -> OutputDelta:
    delta, choice = read_envelope(reply), only_choice(reply)
    content, delta.fields = reader.read(choice.get("delta") or choice.get("message") or {}, ends=bool(delta.finish))
    delta.text = content or choice.get("text") or ""
    if not isinstance(delta.text, str):
        raise TypeError("the content is not text")
    delta.logprobs = [token_logprob(entry, top_count) for entry in _entries(choice.get("logprobs") or {})]
    return delta


def _usage_in(timings: Mapping[str, Any]) -> Mapping[str, Any]:
    """llama.cpp's running counts."""
    if "predicted_n" not in timings:
        return {}
    return {
        "prompt_tokens": timings["prompt_n"] + timings.get("cache_n", 0),
        "completion_tokens": timings["predicted_n"],
    }


def _count(usage: Mapping[str, Any], name: str) -> int | None:
    return None if usage.get(name) is None else int(usage[name])


def _entries(logprobs: Mapping[str, Any]) -> list[Any]:
    """The completions route has parallel lists where chat has one list of entries."""
    if not (tokens := logprobs.get("tokens")):
        return list(logprobs.get("content") or ())
    tops = logprobs.get("top_logprobs") or [{}] * len(tokens)
    return [
        {
            "token": token,
            "logprob": logprob,
            "top_logprobs": [{"token": text, "logprob": value} for text, value in (top or {}).items()],
        }
        for token, logprob, top in zip(tokens, logprobs["token_logprobs"], tops, strict=True)
    ]


def token_logprob(entry: Mapping[str, Any], top_count: int) -> TokenLogprob:
    def fields(each: Mapping[str, Any]) -> dict[str, Any]:
        spelt = _SPELT_BYTES.fullmatch(token := well_formed(each["token"]))
        data = bytes.fromhex(spelt[1].replace("\\x", "")) if spelt else token.encode()
        return {
            "token": data.decode(errors="replace") if spelt else token,
            "token_id": each.get("id", each.get("token_id")),
            "bytes": each.get("bytes") or [*data],
            "logprob": checked_logprob(each["logprob"]),
        }

    kept = [each for each in entry.get("top_logprobs") or () if each["logprob"] is not None]
    top = sorted((TopLogprob(**fields(each)) for each in kept), key=lambda each: -each.logprob)
    return TokenLogprob(
        **fields(entry), top_logprobs=[each for each in top if each.logprob > LOWEST_LOGPROB][:top_count]
    )
