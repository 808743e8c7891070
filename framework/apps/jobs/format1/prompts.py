"""Prompts as format 1 tokenised them. Where today's ids differ, the engine is given the old ones."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Any, cast

from framework.contract.errors import InvalidRequestError, UnsupportedError, one_line
from framework.contract.requests import InferRequest, RequestConfig
from framework.contract.responses import ChatCompletionResponse
from framework.contract.tool_definitions import with_arguments_as
from framework.runtime.engine import InferEngine


def with_parts_glued(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A message's text parts were joined with nothing between them."""

    def glued(message: Any) -> Any:
        match message:
            case {"content": [*parts]} if all(_is_text(part) for part in parts):
                return {**message, "content": "".join(part["text"] for part in parts)}
        return message

    messages = fields.get("messages")
    return {**fields, "messages": list(map(glued, messages))} if isinstance(messages, list) else dict(fields)


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


async def infer(
    engine: InferEngine, fields: Mapping[str, Any], request: InferRequest, config: RequestConfig
) -> ChatCompletionResponse:
    vocabulary = engine.preparer.vocabulary
    if vocabulary and config.skip_special_tokens:  # a special token was out of a stop string's reach
        config = config.model_copy(
            update={"stop": [each for each in config.stop if vocabulary.special_id(each) is None]}
        )
    if (ids := await asyncio.to_thread(_changed_ids, engine, fields, request)) is None:
        return cast("ChatCompletionResponse", await engine.infer_async(request, config))
    if request.tools:
        raise UnsupportedError("this row's prompt is tokenised differently since its job began; run it in a new job")
    if request.messages and config.split_reasoning is None:
        config = config.model_copy(update={"split_reasoning": True})
    as_ids = InferRequest(prompt_token_ids=ids, adapter=request.adapter)
    response: ChatCompletionResponse = await engine.infer_async(as_ids, config)
    if request.messages and not request.continue_final_message and vocabulary and vocabulary.hides_first_space:
        for choice in response.choices:  # a reply is decoded on its own
            choice.message.content = choice.message.content.removeprefix(" ")
    return response


def pair(
    engine: InferEngine, fields: Mapping[str, Any], context: InferRequest, continuation: str | list[int]
) -> tuple[InferRequest, str | list[int]]:
    text, vocabulary = engine.model_text, engine.preparer.vocabulary
    if text is None or vocabulary is None or text.encoder_decoder or not continuation:
        return context, continuation
    if isinstance(continuation, str) and context.prompt is not None and not context.images:
        whole, alone = (
            _raw_ids(text.tokenizer, each) for each in (context.prompt + continuation, context.prompt.rstrip())
        )
        differences = (at for at, (one, other) in enumerate(zip(alone, whole, strict=False)) if one != other)
        shared = next(differences, min(len(alone), len(whole) - 1))
        return InferRequest(prompt_token_ids=whole[:shared], adapter=context.adapter), whole[shared:]
    if isinstance(continuation, str):
        starts_reply = context.messages and not context.continue_final_message
        continuation = engine.tokenize(continuation) if starts_reply else vocabulary.spell(continuation, True)
    ids = None if context.prompt == "" else _changed_ids(engine, fields, context)
    return context if ids is None else InferRequest(prompt_token_ids=ids, adapter=context.adapter), continuation


def _changed_ids(engine: InferEngine, fields: Mapping[str, Any], request: InferRequest) -> list[int] | None:
    """None where they are today's, or where a server or an image processor makes them."""
    text = engine.model_text
    if text is None or request.images or request.prompt_token_ids is not None:
        return None
    if request.prompt is not None:
        ids = _raw_ids(text.tokenizer, request.prompt)
    elif text.images is None and engine.preparer.chat_template is not None:
        ids = _chat_ids(text.tokenizer, engine.preparer.chat_template, fields["messages"], request)
    else:
        return None
    with contextlib.suppress(InvalidRequestError):  # such as for a message that the template drops
        if ids == engine.tokenize(request):
            return None
    return ids


def _raw_ids(tokenizer: Any, prompt: str) -> list[int]:
    ids, bos = list(tokenizer.encode(prompt, verbose=False)), tokenizer.bos_token_id
    return ids[1:] if ids[:2] == [bos, bos] and tokenizer.encode("a")[:1] == [bos] else ids


def _chat_ids(tokenizer: Any, template: str, written: list[dict[str, Any]], request: InferRequest) -> list[int]:
    if request.tools and isinstance(shipped := tokenizer.chat_template, dict) and shipped.get("default") == template:
        template = shipped.get("tool_use", template)
    # A `developer` message kept its role.
    messages = [each | {"role": own["role"]} for each, own in zip(request.messages or (), written, strict=True)]

    def render(kind: Any) -> list[int]:
        return list(
            tokenizer.apply_chat_template(
                [with_arguments_as(kind, message) for message in messages],
                chat_template=template,
                tools=request.tools or None,
                add_generation_prompt=not request.continue_final_message,
                continue_final_message=request.continue_final_message,
                return_dict=False,
                tokenizer_kwargs={"verbose": False},
                **request.chat_template_kwargs,
            )
        )

    try:
        try:
            return render(dict)
        except TypeError:  # a few templates join a call's arguments as text
            return render(str)
    except Exception as error:  # a template may raise anything
        raise InvalidRequestError(f"the chat template refused the messages: {one_line(error)}") from error
