"""From a conversation to the text of its prompt, with nothing lost, and no control token but the template's."""

import functools
import inspect
import os
import re
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from framework.contract.errors import InvalidRequestError, LoadError, UnsupportedError, one_line
from framework.contract.image_parts import IMAGE_PART, with_image_parts
from framework.contract.requests import InferRequest
from framework.contract.tool_definitions import with_arguments_as
from framework.pipeline.output.thinking import KNOWN_TAGS
from framework.pipeline.prepare.control_tokens import ControlTokens
from framework.pipeline.prepare.effort import effort_for, effort_variables
from framework.pipeline.prepare.histories import THOUGHT_KEYS, Histories, Message

_MARK = f"q{secrets.token_hex(6)}z"  # put into a message, to see where the template writes it
_MARKS = re.compile(rf"{_MARK}(\d+)x")
_QUESTION = {"role": "user", "content": "Seven quick foxes"}
_KEPT_SHAPES = 4096


class Rendered(NamedTuple):
    text: str  # with the escapes of ControlTokens
    reply_start: str = ""  # the end of `text` that is part of the reply: a tag that opens thinking, and any prefill


class ChatTemplate:
    def __init__(self, tokenizer: Any, given: str | None, control_ids: Collection[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._source: str | None = None
        self._tools_source: str | None = None
        if given is not None:
            self._source = _read_template(given)
        elif isinstance(tokenizer.chat_template, dict):
            self._source = tokenizer.chat_template.get("default")
            self._tools_source = tokenizer.chat_template.get("tool_use")
            if self._source is None:
                raise LoadError("the tokenizer has several chat templates and no default; pass one as chat_template")
        else:
            self._source = tokenizer.chat_template or None
        self.controls = ControlTokens(tokenizer, filter(None, [self._source, self._tools_source]), control_ids)
        self._shown_shapes: set[int] = set()
        self._histories = {
            source: Histories(
                source or "",
                functools.partial(self._shows_calls, source),
                functools.partial(self._shows_systems, source),
            )
            for source in (self._source, self._tools_source)
        }

    def source(self, *, tools: bool) -> str | None:
        return (tools and self._tools_source) or self._source

    def render(self, request: InferRequest) -> Rendered:
        self._check_variables(request)
        _require_fields_read(request.messages or (), self.source(tools=bool(request.tools)) or "")
        if self.frames_chats_itself:
            rendered = Rendered(self.own_framing(request, tokenize=False))
        else:
            rendered = self._render(*self._escaped(request))
        if request.images and repr(IMAGE_PART) in rendered.text:
            raise InvalidRequestError("the chat template has no place for images")
        return rendered

    @functools.cached_property
    def frames_chats_itself(self) -> bool:
        """The ids of a tokenizer with an `apply_chat_template` of its own need not be those of the rendered text."""
        from transformers import PreTrainedTokenizerBase

        method = getattr(self._tokenizer.apply_chat_template, "__func__", None)
        if method is PreTrainedTokenizerBase.apply_chat_template:
            return False
        text, ids = (self.own_framing(InferRequest([_QUESTION]), tokenize=each) for each in (False, True))
        return self.controls.encode(text) != list(ids)

    def own_framing(self, request: InferRequest, *, tokenize: bool) -> Any:
        """Such a tokenizer encodes each message apart, as text."""
        return self._apply(
            request,
            _with_image_places(request),
            add_generation_prompt=not request.continue_final_message,
            continue_final_message=request.continue_final_message,
            tokenize=tokenize,
            tokenizer_kwargs={"verbose": False},
        )

    def reply_header(self, request: InferRequest) -> str:
        """What the template writes between the generation prompt and an answer. Mostly it is nothing, or a space."""
        bare = request.model_copy(update={"tools": []})
        try:
            fresh = self._apply(bare, [_QUESTION], add_generation_prompt=True)
            head = self._up_to_end(bare, [_QUESTION, {"role": "assistant", "content": ""}])
        except InvalidRequestError:  # it takes only conversations of some other form
            return ""
        return head[len(fresh) :] if head.startswith(fresh) else ""

    def after_reply(self, request: InferRequest, count: int, end_tokens: Collection[str]) -> tuple[str, str]:
        """What the template writes after the reply that comes before the last `count` messages, up to the next reply.

        It is in two parts: as far as the end token that closes that reply, if one does, and the rest.
        """
        if self.frames_chats_itself:
            raise UnsupportedError("this tokenizer frames a chat only as a whole, so turns cannot be appended as ids")
        request, messages = self._escaped(request)
        self._require_shown(request, messages, add_generation_prompt=True)
        reply = messages[index := len(messages) - count - 1]
        if calls := reply.get("tool_calls"):  # not in its name, which a result may repeat
            call = {**calls[-1], "function": {**calls[-1]["function"], "arguments": {"end": _MARK}}}
            messages[index] = {**reply, "tool_calls": [*calls[:-1], call]}
        else:
            messages[index] = {**reply, "content": _MARK}
        _, found, tail = self._apply(request, messages, add_generation_prompt=True).rpartition(_MARK)
        if not found:
            raise _left_out(index, reply)
        closing = self._apply(request, messages[: index + 1], add_generation_prompt=False).rpartition(_MARK)[2]
        # Beyond what the reply alone gets, an end token may be a later message's.
        own = os.path.commonprefix([tail, closing])  # noqa: RUF071 (these are not paths)
        ends = [
            (at, token) for token in end_tokens if (at := tail.find(token)) >= 0 and not tail[len(own) : at].strip()
        ]
        if ends:
            at, token = min(ends)
            return tail[at if calls else 0 : at + len(token)], tail[at + len(token) :]
        if calls:
            raise UnsupportedError("the chat template ends a turn of tool calls with none of the model's EOS tokens")
        return "", tail

    def _check_variables(self, request: InferRequest) -> None:
        if (source := self.source(tools=bool(request.tools))) is None:
            raise InvalidRequestError("this model has no chat template; send a prompt, or load it with chat_template")
        for name, value in request.chat_template_kwargs.items():
            if name == "messages" or name in inspect.signature(self._tokenizer.apply_chat_template).parameters:
                raise InvalidRequestError(f"chat_template_kwargs cannot set {name!r}")
            is_effort = name == "enable_thinking" and value is False
            if not (is_effort or re.search(rf"\b{re.escape(name)}\b", source)):
                raise InvalidRequestError(f"chat_template_kwargs sets {name!r}, which the chat template does not use")

    def _escaped(self, request: InferRequest) -> tuple[InferRequest, list[Message]]:
        """The assistant's turns, and variables that rename the tokenizer's tokens, are the caller's to write."""
        escape = self.controls.escape
        try:
            messages = [
                message if message["role"] == "assistant" else escape(message, keep_tags=message["role"] == "system")
                for message in _with_image_places(request)
            ]
            if request.tools or request.chat_template_kwargs:
                variables = {
                    name: value if name.endswith("_token") else escape(value, keep_tags=True)
                    for name, value in request.chat_template_kwargs.items()
                }
                request = request.model_copy(update={"tools": escape(request.tools), "chat_template_kwargs": variables})
        except RecursionError:
            raise InvalidRequestError("a message, a tool or a template variable is nested too deeply") from None
        return request, messages

    def _render(self, request: InferRequest, messages: list[Message]) -> Rendered:
        last = messages[-1]
        if request.continue_final_message and last.get("tool_calls"):
            raise InvalidRequestError("continue_final_message cannot continue a message that has tool_calls")
        is_prefill = last["role"] == "assistant" and isinstance(last["content"], str) and len(messages) > 1
        if request.continue_final_message and not is_prefill:
            self._require_shown(request, messages, add_generation_prompt=False)
            text = self._up_to_end(request, messages)
            return Rendered(text, last["content"] if isinstance(last["content"], str) else "")
        history = messages[:-1] if request.continue_final_message else messages
        fresh = self._apply(request, history, add_generation_prompt=True)
        self._require_shown(request, history, add_generation_prompt=True)
        opened = next((tags.open for tags in KNOWN_TAGS if fresh.rstrip().endswith(tags.open)), None)
        start = fresh[fresh.rindex(opened) :] if opened else ""
        prefill = self._prefill(request, messages, fresh, start) if request.continue_final_message else ""
        return Rendered(fresh + prefill, start + prefill)

    def _prefill(self, request: InferRequest, messages: Sequence[Message], fresh: str, opened: str) -> str:
        """What follows the prompt of a fresh reply. Templates write a finished turn otherwise, and trim it."""
        content: str = messages[-1]["content"]
        if reasoning := next(filter(None, map(messages[-1].get, THOUGHT_KEYS)), None):
            whole = self._up_to_end(request, messages)
            if whole.startswith(fresh) and str(reasoning).strip() in whole[len(fresh) :]:
                return whole[len(fresh) :]
            if tags := next((tags for tags in KNOWN_TAGS if opened.startswith(tags.open)), None):
                return f"{reasoning}{tags.ending}{content}"
        if opened:  # the tag is there already
            return content.removeprefix(opened if content.startswith(opened) else opened.rstrip())
        header = self.reply_header(request)
        is_thinking = any(tags.open in header for tags in KNOWN_TAGS)  # an empty thought, which the model did not write
        has_own = content[:1].isspace() if header.isspace() else self.controls.begins(content)
        return content if is_thinking or has_own or not content else header + content

    def _up_to_end(self, request: InferRequest, messages: Sequence[Message]) -> str:
        """The conversation as far as the end of its last message's text."""
        *earlier, last = messages
        if isinstance(content := last["content"], str):
            content += _MARK
        elif content[-1] == IMAGE_PART:
            content = [*content, {"type": "text", "text": _MARK}]
        else:
            content = [*content[:-1], {"type": "text", "text": content[-1]["text"] + _MARK}]
        text: str = self._apply(request, [*earlier, {**last, "content": content}], add_generation_prompt=False)
        if _MARK not in text:
            raise _left_out(len(earlier), last)
        return text[: text.rindex(_MARK)]

    def _require_shown(self, request: InferRequest, messages: Sequence[Message], add_generation_prompt: bool) -> None:
        """A template passes over what it does not know. That depends on a conversation's shape, and not its words."""
        tools, variables = bool(request.tools), repr(request.chat_template_kwargs)
        if (shape := hash((*map(_shape, messages), tools, variables, add_generation_prompt))) in self._shown_shapes:
            return
        owners: list[int] = []  # the message that each mark is in

        def mark(index: int) -> str:
            owners.append(index)
            return f"{_MARK}{len(owners) - 1}x"

        marked = [_marked(message, functools.partial(mark, index)) for index, message in enumerate(messages)]
        text = self._apply(request, marked, add_generation_prompt=add_generation_prompt)
        if lost := set(range(len(owners))).difference(map(int, _MARKS.findall(text))):
            raise _left_out(owners[min(lost)], messages[owners[min(lost)]])
        if tools:
            bare = request.model_copy(update={"tools": []})
            source = self.source(tools=True)
            if text == self._apply(bare, marked, add_generation_prompt=add_generation_prompt, chat_template=source):
                raise InvalidRequestError("the chat template ignores tools; load the engine with one that takes them")
        if len(self._shown_shapes) >= _KEPT_SHAPES:
            self._shown_shapes.clear()
        self._shown_shapes.add(shape)

    @functools.cached_property
    def _wants_parts(self) -> bool:
        """Some image-text models' templates drop content that is a plain string."""

        def shows(message: Message) -> bool:
            try:
                text = self._tokenizer.apply_chat_template([message], chat_template=self._source, tokenize=False)
            except Exception:  # a template may raise anything
                return False
            return _QUESTION["content"] in text

        return not shows(_QUESTION) and shows(_in_parts(_QUESTION))

    def _shows_calls(self, source: str | None) -> bool:
        call = {"id": "call00000", "type": "function", "function": {"name": _MARK, "arguments": {_MARK: _MARK}}}
        messages: list[Message] = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]
        try:
            return _MARK in self._render_form(messages, chat_template=source, tokenize=False)
        except Exception:  # then it is for the template to say what it wants
            return True

    def _shows_systems(self, source: str | None) -> bool:
        """Whether it takes two system messages in a row."""
        messages: list[Message] = [*({"role": "system", "content": f"{_MARK}{at}x"} for at in (0, 1)), _QUESTION]
        try:
            return len({*_MARKS.findall(self._render_form(messages, chat_template=source, tokenize=False))}) == 2
        except Exception:  # a template may raise anything
            return False

    def _apply(self, request: InferRequest, messages: Sequence[Message], **arguments: Any) -> Any:
        arguments = {"chat_template": self.source(tools=bool(request.tools)), "tokenize": False, **arguments}
        source = arguments["chat_template"]
        effort = effort_for(request, source or "")
        variables = effort_variables(effort, source or "").values | request.chat_template_kwargs
        errors: list[Exception] = []
        try:
            for form, tools in self._histories[source].forms(messages, request.tools):
                try:
                    return self._render_form(form, tools=tools or None, **arguments, **variables)
                except Exception as error:  # a template may raise anything
                    errors.append(error)
        except (TypeError, ValueError, RecursionError) as error:  # a call's arguments are not JSON
            errors.append(error)
        reason = self.controls.unescape(_MARKS.sub("", one_line(errors[-1])))
        raise InvalidRequestError(f"the chat template refused the messages: {reason}") from errors[-1]

    def _render_form(self, messages: Sequence[Message], /, **arguments: Any) -> Any:
        render = functools.partial(self._tokenizer.apply_chat_template, return_dict=False, **arguments)
        if self._wants_parts:
            messages = [_in_parts(message) for message in messages]
        try:
            return render([with_arguments_as(dict, message) for message in messages])
        except TypeError:  # a few templates join a call's arguments as text
            return render([with_arguments_as(str, message) for message in messages])


def _read_template(template: str) -> str:
    if "{{" in template or "{%" in template:
        return template
    try:
        return Path(template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise InvalidRequestError(f"chat_template is neither Jinja nor a readable file ({one_line(error)})") from None


def _require_fields_read(messages: Sequence[Message], source: str) -> None:
    """Ollama's place for images, and OpenAI's former one for a call."""
    for index, message in enumerate(messages):
        if isinstance(images := message.get("images"), list | tuple) and images:
            raise InvalidRequestError(f"message {index} has images; give them as parts of its content, or as images=")
        if message.get("function_call") and not (message.get("tool_calls") or re.search(r"\bfunction_call\b", source)):
            raise InvalidRequestError(f"the chat template leaves out message {index}'s function_call; use tool_calls")


def _with_image_places(request: InferRequest) -> list[Message]:
    return with_image_parts(request.messages or [], [IMAGE_PART] * len(request.images))


def _in_parts(message: Message) -> Message:
    content = message["content"]
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _texts(message: Message) -> Iterator[str]:
    content = message["content"]
    return iter([content]) if isinstance(content, str) else (part.get("text", "") for part in content)


def _shape(message: Message) -> tuple[Any, ...]:
    calls = message.get("tool_calls")
    count = len(calls) if isinstance(calls, list | tuple) else 0
    return message["role"], count, *(bool(text.strip()) for text in _texts(message))


def _marked(message: Message, mark: Callable[[], str]) -> Message:
    """With a mark on all that must show. Of a turn that calls tools that is the calls, as many formats have no text."""
    if isinstance(calls := with_arguments_as(dict, message).get("tool_calls"), list):
        return {**message, "tool_calls": [_marked_call(call, mark) for call in calls]}
    if isinstance(content := message["content"], str):
        return {**message, "content": content + mark()} if content.strip() else message
    parts = [{**part, "text": part["text"] + mark()} if part.get("text", "").strip() else part for part in content]
    return {**message, "content": parts}


def _marked_call(call: Any, mark: Callable[[], str]) -> Any:
    if not (isinstance(call, Mapping) and isinstance(function := call.get("function"), Mapping)):
        return call
    own, arguments = mark(), function.get("arguments")
    arguments = dict.fromkeys([*arguments, own], own) if isinstance(arguments, Mapping) else arguments
    return {**call, "function": {**function, "name": f"{function.get('name')}{own}", "arguments": arguments}}


def _left_out(index: int, message: Message) -> InvalidRequestError:
    what = "the tool calls of message" if message.get("tool_calls") else "message"
    return InvalidRequestError(
        f"the chat template leaves out {what} {index}, whose role is {message['role']!r:.40}; "
        "use a role and a place that it knows, or load the engine with another chat_template"
    )
