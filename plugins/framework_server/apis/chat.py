"""/v1/chat/completions"""

from collections.abc import Iterable, Sequence
from typing import Any

from framework import (
    ChatCompletionResponse,
    ChatCompletionStreamResponse,
    ChatMessage,
    DeltaMessage,
    InferRequest,
    RequestConfig,
)
from framework.backend import TopLogprob
from framework.bodies import Fields, read_chat
from framework_server.apis.openai import OpenAIHandler, extra_fields, prompt_logprobs_body, usage_body
from framework_server.handler import EngineCall, RequestContext
from framework_server.parts import PartStream

_IN_PARTS = {"role", "content", "reasoning_content", "tool_calls"}


class ChatHandler(OpenAIHandler):
    id_prefix = "chatcmpl"

    def __init__(self, fields: Fields, context: RequestContext) -> None:
        super().__init__(fields, context.model)
        arguments = read_chat(fields, context.policy)
        fields.finish()
        config = RequestConfig(**arguments.config, stream=self._streams)
        request = InferRequest(**arguments.request, adapter=self._adapter, id=self._request_id)
        self.calls = [EngineCall(request, context.model.config_for(request, config))]
        self._finish_setup("chat.completion.chunk")
        self._begun: dict[int, PartStream] = {}

    def response_body(self, responses: Sequence[ChatCompletionResponse | None]) -> Any:
        (response,) = filter(None, responses)
        choices = [
            self._choice(
                choice, "message", {"role": "assistant", "refusal": None, **_message(PartStream(), choice.message)}
            )
            for choice in response.choices
        ]
        return {
            **self._header,
            "object": "chat.completion",
            "choices": choices,
            "usage": usage_body([response.usage]),
            **self._about_prompt(response.prompt_token_ids),
            **_scores(response),
            **extra_fields([response]),
        }

    def events(self, number: int, chunks: Sequence[ChatCompletionStreamResponse]) -> Iterable[Any]:
        for chunk in chunks:
            choices = []
            for choice in chunk.choices:
                if choice.index not in self._begun:
                    yield self._opening(choice.index)
                choices.append(self._choice(choice, "delta", _message(self._begun[choice.index], choice.delta)))
            body = self._chunk(number, chunk, choices)
            if chunk.prompt_logprobs is not None:
                body |= _scores(chunk)
            if choices or chunk.prompt_logprobs is not None or body.get("usage"):
                yield body

    def _opening(self, index: int) -> dict[str, Any]:
        """The role comes alone, as from OpenAI, whose client would count a first chunk's logprobs twice."""
        about = {} if self._begun else self._about_prompt(self._prompts[0] if self._prompts else None)
        self._begun[index] = PartStream()
        choice = {
            "index": index,
            "delta": {"role": "assistant", "content": ""},
            "logprobs": None,
            "finish_reason": None,
        }
        return self._event([choice]) | about

    def _about_prompt(self, token_ids: list[int] | None) -> dict[str, Any]:
        return {"seed": self.calls[0].config.seed, **({"prompt_token_ids": token_ids} if self._returns_ids else {})}

    def _choice(self, choice: Any, name: str, message: dict[str, Any]) -> dict[str, Any]:
        logprobs = None
        if choice.logprobs is not None:
            content = [
                {**self._token(entry), "top_logprobs": [self._token(each) for each in entry.top_logprobs]}
                for entry in choice.logprobs.content
            ]
            logprobs = {"content": content, "refusal": []}  # OpenAI requires it, and ms-swift takes only lists
        return {
            "index": choice.index,
            name: message,
            "logprobs": logprobs,
            "finish_reason": choice.finish_reason,
            **self._choice_extras(choice),
        }

    def _token(self, entry: TopLogprob) -> dict[str, Any]:
        name = f"token_id:{entry.token_id}" if self._names_by_id and entry.token_id is not None else entry.token
        return {"token": name, "token_id": entry.token_id, "logprob": entry.logprob, "bytes": entry.bytes}


def _message(parts: PartStream, message: ChatMessage | DeltaMessage) -> dict[str, Any]:
    """The parts' events for one delta, or for a whole message. This API does not mark where a part closes."""
    body: dict[str, Any] = {"content": ""}
    calls: dict[int, dict[str, Any]] = {}
    for action, part, delta in parts.push(message):
        if part.kind != "call":
            if delta:
                body["content" if part.kind == "text" else "reasoning_content"] = delta
        elif action == "open":
            function = {"name": part.name, "arguments": ""}
            opening = {"index": part.call_index, "id": part.call_id, "type": "function", "function": function}
            calls[part.index] = part.extras | opening
        elif delta:
            call = calls.setdefault(part.index, {"index": part.call_index, "function": {"arguments": ""}})
            call["function"]["arguments"] += delta
    if calls:
        body["tool_calls"] = list(calls.values())
    if others := message.model_fields_set - _IN_PARTS:  # the flags, and a server's own fields
        body |= message.model_dump(mode="json", include=others, exclude_none=True)
    return body


def _scores(reply: ChatCompletionResponse | ChatCompletionStreamResponse) -> dict[str, Any]:
    return {} if reply.prompt_logprobs is None else {"prompt_logprobs": prompt_logprobs_body(reply.prompt_logprobs)}
