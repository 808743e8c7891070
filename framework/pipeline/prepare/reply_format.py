"""How one model marks its thinking and its tool calls, from its chat template and any response template."""

import contextlib
import functools
import json
import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from framework.contract.errors import InferError, one_line
from framework.contract.requests import InferRequest
from framework.pipeline.output.channels import KNOWN_CHANNELS, Channels
from framework.pipeline.output.response_template import ResponseTemplate
from framework.pipeline.output.thinking import KNOWN_TAGS, Tags
from framework.pipeline.prepare.histories import THOUGHT_KEYS
from framework.pipeline.prepare.prompts import PromptEncoder
from framework.pipeline.tools.bundled import LAYOUTS, find_format
from framework.pipeline.tools.formats import ToolFormat
from framework.pipeline.tools.inferred import inferred_layout
from framework.pipeline.tools.layouts import CallLayout
from framework.pipeline.tools.marks import split_at_marks
from framework.pipeline.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_QUESTION = {"role": "user", "content": "Hello"}
_THOUGHT, _ANSWER = "probethought", "probeanswer"
_CALL = ("probe", {"key": "value"})
_EMPTY_THOUGHT = re.compile(r"\s*<think>\s*</think>")


class ReplyFormat:
    """A checkpoint's response template has the last word. Where it agrees with a bundled format, that one is used,
    since it can also stream arguments and hold a call by a grammar."""

    def __init__(
        self,
        tokenizer: Any,
        encoder: PromptEncoder,
        vocabulary: Vocabulary,
        eos_ids: Collection[int],
        tool_format: str | None,
    ) -> None:
        self._encoder, self._vocabulary, self._eos_ids = encoder, vocabulary, eos_ids
        self._source = encoder.template_for(tools=False) or ""
        self._suited = find_format(tool_format, encoder.template_for(tools=True) or "")
        self._is_chosen = tool_format is not None or isinstance(self._suited, ToolFormat)
        self._template = _response_template(tokenizer)
        self.mark_ids = functools.cache(self._mark_ids)
        name = self._suited.name if self._suited else None
        self.channels: Channels | None = next((each for each in KNOWN_CHANNELS if each.name == name), None)

    @property
    def template_reads_calls(self) -> bool:
        return self._template is not None and "tool_calls" in self._template.fields and not self._is_chosen

    @functools.cached_property
    def calls(self) -> ToolFormat | CallLayout | None:
        if not self.template_reads_calls:
            return self._suited or self._inferred
        layouts = (each for each in (self._suited, self._inferred, *LAYOUTS) if isinstance(each, CallLayout))
        return next(filter(self._template_reads, layouts), None)

    @functools.cached_property
    def tags(self) -> Tags | None:
        """None for a model that is not known to think."""
        if self.channels:
            return self.channels.tags
        own = self._template.tags if self._template else None
        if own:
            return next((each for each in KNOWN_TAGS if each.close == own.close), own)
        shown = (each for each in KNOWN_TAGS if each.close in self._source or self._vocabulary.is_added(each.close))
        return next(shown, None)

    @functools.cached_property
    def written_tags(self) -> Tags:
        """With the spacing that the template gives them, which is what a grammar makes the model write."""
        tags = self.tags or KNOWN_TAGS[0]
        if self.channels or not self.tags:
            return tags
        text = self._render({"content": _ANSWER, **dict.fromkeys(THOUGHT_KEYS, _THOUGHT)}) or ""
        if gap := re.search(rf"{re.escape(tags.close)}(\n*){_ANSWER}", text):
            tags = tags._replace(gap=gap[1])
        lead = re.match(rf"(\n+){re.escape(tags.open)}", text.removeprefix(self._render(None) or ""))
        return tags._replace(lead=lead[1]) if lead else tags

    def template_for(self, *, calls: bool) -> ResponseTemplate | None:
        """The response template, if only it can read such a reply."""
        if self._template is None or (calls and self._is_chosen):
            return None
        is_needed = calls and self.template_reads_calls and self.calls is None
        return self._template if is_needed or not self._template_reads_text else None

    def _mark_ids(self, texts: tuple[str, ...]) -> frozenset[int]:
        pieces = (piece for text in texts for piece in split_at_marks(text, self._vocabulary.special_id))
        return frozenset(piece for piece in pieces if isinstance(piece, int))

    def _template_reads(self, layout: CallLayout) -> bool:
        for message in self._parsed(layout.write([_CALL])):
            with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
                calls = message["tool_calls"]
                (call,) = calls if isinstance(calls, list) else [calls]
                function = call.get("function", call)
                arguments = function["arguments"]
                if (function["name"], json.loads(arguments) if isinstance(arguments, str) else arguments) == _CALL:
                    return True
        return False

    @functools.cached_property
    def _template_reads_text(self) -> bool:
        """Whether it finds the thought and the answer where our own readers do."""
        assert self._template is not None
        field, tags = self._template.thought_field, self.tags
        if "content" not in self._template.fields:
            return True  # it describes something other than a chat
        closed = f"{_THOUGHT}\n{tags.close}{tags.gap}" if field and tags else ""
        # Where the prompt opens the thought, the template's anchor may cover the tag.
        thoughts = (f"{tags.lead}{tags.open}\n{closed}", closed) if field and tags else ("",)
        answer = (self.channels.answer if self.channels else "") + _ANSWER
        expected = {"content": _ANSWER} | ({field: _THOUGHT} if field else {})
        messages = (message for thought in thoughts for message in self._parsed(thought + answer))
        return any(all(str(each.get(name)).strip() == text for name, text in expected.items()) for each in messages)

    def _parsed(self, text: str) -> Iterator[Mapping[str, Any]]:
        """By the response template, which may want to see one of the tokens that end a turn."""
        if self._template is not None:
            yield from (self._template.parse(text + end) for end in ("", *self._end_texts))

    @functools.cached_property
    def _end_texts(self) -> list[str]:
        texts = (self._vocabulary.decode([token], skip_special_tokens=False) for token in sorted(self._eos_ids))
        return list(filter(None, texts))

    @functools.cached_property
    def _inferred(self) -> CallLayout | None:
        return inferred_layout(self._render_calls)

    def _render_calls(self, names: Sequence[str], arguments: dict[str, int]) -> str | None:
        schema = {"type": "object", "properties": {key: {"type": "integer", "description": key} for key in arguments}}
        tools = [{"name": name, "description": name, "parameters": schema} for name in names]
        calls = [
            {"id": f"probe_id{at}", "type": "function", "function": {"name": name, "arguments": arguments}}
            for at, name in enumerate(names)
        ]
        fresh, plain, text = (self._render(each, tools) for each in (None, {"content": _ANSWER}, {"tool_calls": calls}))
        if not (fresh and plain and text and text.startswith(fresh)):
            return None
        text = text[len(fresh) :].removesuffix(plain.partition(_ANSWER)[2])
        for end in self._end_texts:
            text = text.partition(end)[0]
        return text[empty.end() :] if (empty := _EMPTY_THOUGHT.match(text)) else text

    def _render(self, reply: dict[str, Any] | None, tools: Sequence[dict[str, Any]] = ()) -> str | None:
        messages = [_QUESTION] if reply is None else [_QUESTION, {"role": "assistant", **reply}]
        try:
            return self._encoder.encode(InferRequest(messages, tools=tools)).text
        except InferError:
            return None


def _response_template(tokenizer: Any) -> ResponseTemplate | None:
    if not getattr(tokenizer, "response_template", None):
        return None
    try:
        return ResponseTemplate(tokenizer)
    except Exception as error:  # it may need a later transformers
        logger.warning("the checkpoint's response_template cannot be loaded, and is not used: %s", one_line(error))
        return None
