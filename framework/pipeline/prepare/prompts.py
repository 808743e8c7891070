"""From a request to its token ids."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from framework.contract.errors import InvalidRequestError, UnsupportedError
from framework.contract.requests import InferRequest, RequestLike
from framework.pipeline.prepare.chat_template import ChatTemplate, Rendered
from framework.pipeline.vision.prompts import ImagePrompts, PromptImage

# Text longer than this is measured a slice at a time, since tokenising megabytes at once takes seconds and gigabytes.
_SLICE_LENGTH = 32_768
_TAIL_LENGTH = 256  # of a prompt, which is as much as bears on how the text after it is tokenised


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
    text: str | None = None  # what they stand for; tokenising it gives others where a message spells a control token
    images: tuple[PromptImage, ...] = ()
    reply_start: str = ""  # the end of a chat's text that is part of the reply: a tag that opens thinking, any prefill


class PromptEncoder:
    def __init__(
        self,
        tokenizer: Any,
        chat_template: str | None,
        images: ImagePrompts | None = None,
        end_ids: Collection[int | None] = (),
    ) -> None:
        """A prompt does not get those of `end_ids` that the tokenizer appends: the model is to continue it."""
        self._images = images
        self._tokenizer = tokenizer
        # The first call turns off any truncation saved with the tokenizer, which is not safe once threads share it.
        self._prefix, self._suffix = self._added_around(self.encode_text("a"))
        while self._suffix and self._suffix[-1] in end_ids:
            self._suffix.pop()
        self._template = ChatTemplate(tokenizer, chat_template, [images.image_token_id] if images else [])

    def template_for(self, *, tools: bool) -> str | None:
        return self._template.source(tools=tools)

    def first_token(self) -> int:
        """What stands for an empty context."""
        ids = [each for each in (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id) if each is not None]
        if not ids:
            raise InvalidRequestError("the context is empty, and the tokenizer has no BOS or EOS to stand for it")
        return int(ids[0])

    def to_request(self, value: RequestLike) -> InferRequest:
        return to_request(value, chat=self.template_for(tools=False) is not None)

    def encode(self, request: InferRequest, context: int | None = None) -> Encoded:
        """Text far beyond `context` is refused without tokenising it all."""
        if request.prompt_embeds is not None:
            raise InvalidRequestError("a request with prompt_embeds has no token ids")
        images = self._images if request.images else None
        if (ids := request.prompt_token_ids) is not None:
            ids, placed = (
                images.expand(ids, request.images, self.encode_text, request.cache_salt) if images else (ids, ())
            )
            return Encoded(ids, None, placed)
        if request.prompt is not None:
            source, text, start, encode = request.prompt, request.prompt, "", self.encode_text
        else:
            source, start = self._render(request, context)
            text, encode = self._template.controls.unescape(source), self._template.controls.encode
        require_unicode(text)
        if (ids := request.rendered_token_ids) is not None:  # the text still says how the reply starts
            as_ids = self.encode(request.model_copy(update={"prompt_token_ids": ids}))
            return as_ids._replace(text=text, reply_start=start)
        if context is not None:
            self.refuse_hopeless(text, context)
        if images is not None:
            ids, placed = images.expand(
                source, request.images, lambda whole: self._framed(encode(whole)), request.cache_salt
            )
            return Encoded(ids, text, placed, start)
        # An image-text model's template may leave the BOS to the tokenizer, since its processor adds one.
        if request.prompt is not None or self._images is not None:
            ids = self._framed(encode(source))
        elif self._template.frames_chats_itself:
            ids = list(self._template.own_framing(request, tokenize=True))
        else:
            ids = encode(source)
        return Encoded(ids, text, (), start)

    def encode_text(self, text: str) -> list[int]:
        """With no special token added."""
        require_unicode(text)
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def encode_sequel(self, text: str) -> list[int]:
        """Raw text in the middle of a prompt, where its first word gets no space that it lacks."""
        return self.encode_after("\n", text, special_tokens=True) or self.encode_text(text)

    def encode_turns(
        self, request: InferRequest, count: int, images: Sequence[str], last_id: int, eos_ids: Collection[int]
    ) -> list[int]:
        """The ids of a chat's last `count` messages, which hold `images`, to follow a reply that ended in `last_id`."""
        end_tokens = [*filter(None, self._tokenizer.convert_ids_to_tokens(sorted(eos_ids)))]
        closing, rest = self._template.after_reply(request, count, end_tokens)
        require_unicode(rest)
        encode = self._template.controls.encode
        # After other text, so that a first word is tokenised as it is in a whole chat.
        lead = next(iter(end_tokens), "")
        text = lead + ("" if last_id in eos_ids else closing) + rest
        if not images:
            return encode(text)[len(encode(lead)) :]
        if self._images is None:
            raise UnsupportedError("this engine does not place images among ids")
        return self._images.expand(text, images, encode, request.cache_salt)[0][len(encode(lead)) :]

    def reply_space(self, request: InferRequest) -> str:
        """The whitespace that the template writes between the request's prompt and a reply that is yet to begin."""
        last = request.messages[-1] if request.messages else None
        if last is None or (request.continue_final_message and (last["content"] or last["role"] != "assistant")):
            return ""
        header = self._template.reply_header(request)
        return header if header.isspace() else ""

    def encode_after(self, prompt: str, text: str, *, special_tokens: bool) -> list[int] | None:
        """The ids that `text` has in `prompt + text`. None if a token would span the two."""
        require_unicode(text)
        controls, tail = self._template.controls, prompt[-_TAIL_LENGTH:]
        encode, text = (self.encode_text, text) if special_tokens else (controls.encode, controls.escape(text))
        before, whole = encode(tail), encode(tail + text)
        return whole[len(before) :] if whole[: len(before)] == before else None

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

    def _render(self, request: InferRequest, context: int | None) -> Rendered:
        """A hopeless conversation is refused first, since a template takes seconds over a huge one."""
        messages = request.messages or []
        if context is not None:
            if len(messages) > context:
                raise InvalidRequestError(f"{len(messages)} messages cannot fit the context of {context} tokens")
            # A template may cut the thinking out of the assistant's.
            texts = [str(message["content"]) for message in messages if message["role"] != "assistant"]
            if sum(map(len, texts)) > 8 * context:
                self.refuse_hopeless("".join(texts), context)
        return self._template.render(request)

    def _added_around(self, bare: list[int]) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before and after a text. `bare` is "a" without them."""
        whole = list(self._tokenizer.encode("a", add_special_tokens=True, verbose=False))
        start = next((at for at in range(len(whole)) if whole[at : at + len(bare)] == bare), 0)
        return whole[:start], whole[start + len(bare) :]

    def _framed(self, ids: list[int]) -> list[int]:
        """A text that begins with the BOS that the tokenizer adds gets no second one."""
        has_bos = self._prefix == ids[:1] == [self._tokenizer.bos_token_id]
        return [*(() if has_bos else self._prefix), *ids, *self._suffix]


def require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"the prompt is not valid Unicode: it holds {text[error.start]!a}") from None
