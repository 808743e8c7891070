"""From a request to its token ids."""

import functools
import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from framework.contract.errors import InvalidRequestError, LoadError, one_line
from framework.contract.image_data import IMAGE_PART, with_image_parts
from framework.contract.requests import InferRequest, RequestLike
from framework.contract.tool_definitions import with_arguments_as
from framework.pipeline.vision.prompts import ImagePrompts, PromptImage

# Text longer than this is measured a slice at a time, since tokenising megabytes at once takes seconds and gigabytes.
_SLICE_LENGTH = 32_768
_PROBE = "Seven quick foxes"


def _read_template(template: str) -> str:
    if "{{" in template or "{%" in template:
        return template
    try:
        return Path(template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise InvalidRequestError(f"chat_template is neither Jinja nor a readable file ({one_line(error)})") from None


def to_request(value: RequestLike, *, chat: bool) -> InferRequest:
    """`chat` says whether a bare string is a user's message, rather than raw text."""
    if isinstance(value, str):
        if not value:
            raise InvalidRequestError("the prompt is empty")
        return InferRequest([{"role": "user", "content": value}]) if chat else InferRequest(prompt=value)
    if isinstance(value, list | tuple):
        return InferRequest(value)
    if isinstance(value, Mapping) and "role" in value:
        raise InvalidRequestError("this is a message, not a request; a conversation is a list of messages")
    return InferRequest.snapshot(value)


class Encoded(NamedTuple):
    ids: list[int]
    text: str | None = None  # what they were made from
    images: tuple[PromptImage, ...] = ()


class PromptEncoder:
    def __init__(self, tokenizer: Any, chat_template: str | None, images: ImagePrompts | None = None) -> None:
        self._images = images
        self._tokenizer = tokenizer
        self._template: str | None = None
        self._tools_template: str | None = None
        if chat_template is not None:
            self._template = _read_template(chat_template)
        elif isinstance(tokenizer.chat_template, dict):
            self._template = tokenizer.chat_template.get("default")
            self._tools_template = tokenizer.chat_template.get("tool_use")
            if self._template is None:
                raise LoadError("the tokenizer has several chat templates and no default; pass one as chat_template")
        else:
            self._template = tokenizer.chat_template or None
        # The first call turns off any truncation saved with the tokenizer, which is not safe once threads share it.
        self.encode_text("a")

    def template_for(self, *, tools: bool) -> str | None:
        return (tools and self._tools_template) or self._template

    def first_token(self) -> int:
        """What stands for an empty context."""
        ids = [each for each in (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id) if each is not None]
        if not ids:
            raise InvalidRequestError("the context is empty, and the tokenizer has no BOS or EOS to stand for it")
        return int(ids[0])

    def to_request(self, value: RequestLike) -> InferRequest:
        return to_request(value, chat=self._template is not None)

    def encode(self, request: InferRequest, context: int | None = None) -> Encoded:
        """Text far beyond `context` is refused without tokenising it all."""
        images = self._images if request.images else None
        if (ids := request.prompt_token_ids) is not None:
            ids, placed = images.expand(ids, request.images, self.encode_text) if images else (ids, ())
            return Encoded(ids, None, placed)
        text = request.prompt if request.prompt is not None else self._render(request)
        if context is not None:
            self.refuse_hopeless(text, context)
        if images is not None:
            ids, placed = images.expand(text, request.images, self._encode_whole)
            return Encoded(ids, text, placed)
        # An image-text model's template may leave the BOS to the tokenizer, since its processor adds one.
        if request.prompt is not None or self._images is not None:
            return Encoded(self._encode_whole(text), text)
        if self._frames_chats_itself:
            ids = self._apply_template(request, tokenize=True, tokenizer_kwargs={"verbose": False})
        else:
            ids = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return Encoded(list(ids), text)

    @functools.cached_property
    def _frames_chats_itself(self) -> bool:
        """The ids of a tokenizer with an `apply_chat_template` of its own need not be those of the rendered text."""
        from transformers import PreTrainedTokenizerBase

        method = getattr(self._tokenizer.apply_chat_template, "__func__", None)
        return method is not PreTrainedTokenizerBase.apply_chat_template

    def _render(self, request: InferRequest) -> str:
        text: str = self._apply_template(request, tokenize=False)
        require_unicode(text)
        if request.images and repr(IMAGE_PART) in text:
            raise InvalidRequestError("the chat template has no place for images")
        if request.tools and text == self._apply_template(request, with_tools=False, tokenize=False):
            raise InvalidRequestError("the chat template ignores tools; load the engine with one that takes them")
        return text

    def _encode_whole(self, text: str) -> list[int]:
        ids, bos = self.encode_text(text, add_special_tokens=True), self._tokenizer.bos_token_id
        if ids[:2] == [bos, bos] and self.encode_text("a", add_special_tokens=True)[:1] == [bos]:
            return ids[1:]  # the text began with the BOS that the tokenizer adds
        return ids

    def encode_text(self, text: str, add_special_tokens: bool = False) -> list[int]:
        require_unicode(text)
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def refuse_hopeless(self, text: str, context: int) -> None:
        if len(text) <= _SLICE_LENGTH:
            return
        tokens = 0
        for start in range(0, len(text), _SLICE_LENGTH):
            tokens += len(self.encode_text(text[start : start + _SLICE_LENGTH]))
            if tokens > 2 * context:  # a margin far above what cutting words at the slices' ends can add
                raise InvalidRequestError(
                    f"the prompt has {len(text)} characters, far more than fit the context of {context} tokens"
                )

    @functools.cached_property
    def _wants_parts(self) -> bool:
        """Some image-text models' templates drop content that is a plain string."""

        def shows(message: Mapping[str, Any]) -> bool:
            try:
                return _PROBE in self._tokenizer.apply_chat_template(
                    [message], chat_template=self._template, tokenize=False
                )
            except Exception:  # a template may raise anything
                return False

        message = {"role": "user", "content": _PROBE}
        return not shows(message) and shows(_in_parts(message))

    def _apply_template(self, request: InferRequest, with_tools: bool = True, **arguments: Any) -> Any:
        if (template := self.template_for(tools=bool(request.tools))) is None:
            raise InvalidRequestError("this model has no chat template; send a prompt, or load it with chat_template")
        for name in request.chat_template_kwargs:
            if name == "messages" or name in inspect.signature(self._tokenizer.apply_chat_template).parameters:
                raise InvalidRequestError(f"chat_template_kwargs cannot set {name!r}")
            if not re.search(rf"\b{re.escape(name)}\b", template):
                raise InvalidRequestError(f"chat_template_kwargs sets {name!r}, which the chat template does not use")
        render = functools.partial(
            self._tokenizer.apply_chat_template,
            chat_template=template,
            tools=request.tools if with_tools and request.tools else None,
            add_generation_prompt=not request.continue_final_message,
            continue_final_message=request.continue_final_message,
            return_dict=False,
            **arguments,
            **request.chat_template_kwargs,
        )
        messages = with_image_parts(request.messages or [], [IMAGE_PART] * len(request.images))
        if self._wants_parts:
            messages = [_in_parts(message) for message in messages]
        try:
            try:
                return render([with_arguments_as(dict, message) for message in messages])
            except TypeError:  # a few templates join a call's arguments as text
                return render([with_arguments_as(str, message) for message in messages])
        except Exception as error:  # a template may raise anything
            raise InvalidRequestError(f"the chat template refused the messages: {one_line(error)}") from error


def _in_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    content = message["content"]
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"the prompt is not valid Unicode: it holds {text[error.start]!a}") from None
