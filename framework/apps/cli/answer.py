"""Printing an answer as it is written. Uses only `infer`, so that any BaseInferEngine will do."""

from __future__ import annotations

import sys
from typing import Any

import framework
from framework.contract.errors import escape_controls


def show(text: str, is_answer: bool = True) -> None:
    stream = sys.stdout if is_answer else sys.stderr
    if stream.isatty():  # a model's text must not become commands to the terminal
        text = escape_controls(text)
    print(text, end="", file=stream, flush=True)


def stream_answer(
    engine: framework.BaseInferEngine, request: str | framework.InferRequest, config: framework.RequestConfig
) -> str:
    (answer,) = engine.infer([request], config.model_copy(update={"stream": True}))
    text, finish_reason, is_thinking = "", None, False
    try:
        for part in [answer] if isinstance(answer, framework.ChatCompletionResponse) else answer:
            choice: Any = part.choices[0]
            thought = (getattr(choice, "delta", None) or choice.message).reasoning_content or ""
            was_thinking, is_thinking = is_thinking or bool(thought), (is_thinking or bool(thought)) and not part.text
            show(thought + "\n\n" * (was_thinking and not is_thinking), is_answer=False)
            show(part.text)
            text, finish_reason = text + part.text, part.choices[0].finish_reason
    finally:
        if hasattr(answer, "close"):
            answer.close()
        print(flush=True)
    explain_cut(finish_reason, config, is_thinking)
    return text


def show_choices(response: framework.ChatCompletionResponse, config: framework.RequestConfig) -> None:
    for choice in response.choices:
        if thought := choice.message.reasoning_content:
            show(f"[{choice.index}] {thought}\n", is_answer=False)
        show(f"[{choice.index}] {choice.message.content}\n")
        explain_cut(choice.finish_reason, config, is_thinking=bool(thought) and not choice.message.content)


def explain_cut(finish_reason: str | None, config: framework.RequestConfig, is_thinking: bool) -> None:
    if finish_reason != "length":
        return
    if is_thinking:
        print("[cut off while thinking, so there is no answer]", file=sys.stderr)
    elif any(each is not None for each in (config.json_schema, config.regex, config.choices, config.grammar)):
        print("[cut off, so it may not fit its constraint]", file=sys.stderr)
    elif config.max_tokens is None:
        print("[cut off: the context is full]", file=sys.stderr)
