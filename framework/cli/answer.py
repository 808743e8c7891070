"""Printing an answer as it is written. Uses only `infer`, so that any BaseInferEngine will do."""

from __future__ import annotations

import re
import sys

import framework

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show(text: str) -> None:
    if sys.stdout.isatty():  # a model's text must not become commands to the terminal
        text = _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)
    print(text, end="", flush=True)


def stream_answer(
    engine: framework.BaseInferEngine, request: str | framework.InferRequest, config: framework.RequestConfig
) -> str:
    (answer,) = engine.infer([request], config.model_copy(update={"stream": True}))
    text, finish_reason = "", None
    try:
        for part in [answer] if isinstance(answer, framework.ChatCompletionResponse) else answer:
            show(part.text)
            text, finish_reason = text + part.text, part.choices[0].finish_reason
    finally:
        if hasattr(answer, "close"):
            answer.close()
        print(flush=True)
    if finish_reason == "length" and config.max_tokens is None:
        print("[cut off: the context is full]", file=sys.stderr)
    return text
