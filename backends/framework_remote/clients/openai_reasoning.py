"""Thinking on Chat Completions. Each provider has its own field for it, and some refuse another's."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

from framework.backend import merge_delta

_Form: TypeAlias = Literal["reasoning_content", "reasoning", "parts", "none"]

_OTHER_APIS = ("reasoning_items", "phase", "thinking_blocks")  # what Responses and Messages need back


class ReasoningHistory:
    """Gives a server its thinking back in the form that it writes. Until that is known, a message goes as it is."""

    def __init__(self, kind: str) -> None:
        self._is_learnt = kind == "generic"
        self._form: _Form | None = "none" if kind == "openai" else None
        self.model_thinks = False

    def reader(self) -> "ReasoningReader":
        return ReasoningReader(self._saw)

    def _saw(self, form: _Form) -> None:
        self.model_thinks = True
        if self._is_learnt and self._form != "reasoning_content":
            self._form = form

    def learn(self, refusal: str) -> bool:
        """Whether the refusal is of the field itself. DeepSeek's is of its absence."""
        is_unwanted = "reasoning_content" in refusal and "passed back" not in refusal and self._is_learnt
        if is_unwanted:
            self._form = "none"
        return is_unwanted

    def as_sent(self, message: Mapping[str, Any]) -> dict[str, Any]:
        sent = {name: value for name, value in message.items() if name not in _OTHER_APIS}
        thought = sent.get("reasoning_content")
        is_copy = self._form is None and thought == sent.get("reasoning")
        if is_copy or self._form not in (None, "reasoning_content"):
            sent.pop("reasoning_content", None)
        if thought and self._form == "parts" and isinstance(text := sent["content"], str):
            thinking = {"type": "thinking", "thinking": [{"type": "text", "text": thought}]}
            sent["content"] = [thinking, *([{"type": "text", "text": text}] if text else [])]
        return sent


class ReasoningReader:
    """Reads the messages or deltas of one reply."""

    def __init__(self, saw: Callable[[_Form], None]) -> None:
        self._saw = saw
        self._details: list[dict[str, Any]] = []
        self._content: list[str] = []
        self._has_thought = False

    @property
    def is_thinking(self) -> bool:
        """Whether the reply so far is thinking, with no answer."""
        content = "".join(self._content).strip()
        return "</think>" not in content if content.startswith("<think>") else self._has_thought and not content

    def read(self, message: Mapping[str, Any], *, ends: bool) -> tuple[Any, dict[str, Any]]:
        """The content, and the other fields."""
        content = message.get("content")
        fields = {name: value for name, value in message.items() if value and name not in ("role", "content")}
        if "reasoning_content" in fields:
            self._saw("reasoning_content")
        elif isinstance(fields.get("reasoning"), str):  # vLLM's, Ollama's, Groq's and OpenRouter's name for it
            self._saw("reasoning")
            fields["reasoning_content"] = fields["reasoning"]
        if isinstance(content, list):  # Mistral's
            if thought := "".join(_text_of(part["thinking"]) for part in content if part["type"] == "thinking"):
                self._saw("parts")
                fields["reasoning_content"] = thought
            content = _text_of(content)
        self._content += [content] if isinstance(content, str) else []
        self._has_thought = (self._has_thought or "reasoning_content" in fields) and "tool_calls" not in fields
        if ends and "".join(self._content).lstrip().startswith("<think>"):  # so `reasoning_content` is of our making
            self._saw("none")
        for part in fields.pop("reasoning_details", ()):
            self._add_detail(part)
        if ends and self._details:
            # Numbered anew, since joining deltas would merge two that have one index.
            fields["reasoning_details"] = [
                {**each, "index": at} if "index" in each else each for at, each in enumerate(self._details)
            ]
            self._details = []
        return content, fields

    def _add_detail(self, part: Mapping[str, Any]) -> None:
        """OpenRouter streams a detail's text in parts, and repeats its other fields in each."""
        last = self._details[-1] if self._details else {}
        is_same = all(last.get(name) == part.get(name) for name in ("index", "type")) and "data" not in part
        if not (last and is_same) or (last.get("signature") and part.get("text")):
            return self._details.append(dict(part))
        grown = {name: part[name] for name in ("text", "summary") if name in part}
        last |= {name: value for name, value in part.items() if value and name not in grown}
        merge_delta(last, grown)


def _text_of(parts: Any) -> str:
    return parts if isinstance(parts, str) else "".join(part["text"] for part in parts if part["type"] == "text")
