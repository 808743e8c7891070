"""/v1/chat/completions"""

from collections.abc import Iterable, Sequence
from typing import Any

from framework import ChatCompletionResponse, ChatCompletionStreamResponse, ChatMessage, DeltaMessage, RequestConfig
from framework.backend import TopLogprob
from framework_server.bodies import Fields
from framework_server.dialects.conversation import read_conversation
from framework_server.dialects.openai import OpenAIPlan, prompt_logprobs_body, read_config, remarks, usage_body
from framework_server.model import ServedModel
from framework_server.plan import Job

_ROLE = {"role"}


class ChatPlan(OpenAIPlan):
    id_prefix = "chatcmpl"

    def __init__(self, fields: Fields, model: ServedModel) -> None:
        super().__init__(fields, model)
        config = RequestConfig(**read_config(fields), **fields.pick(("logprobs", "top_logprobs")))
        fields.refuse_unless({"echo": (False,)})
        request = read_conversation(fields, model, adapter=self._adapter, id=self._request_id)
        fields.finish()
        self.jobs = [Job(request, model.config_for(request, config))]
        self._settle("chat.completion.chunk")
        self._begun: set[int] = set()

    def whole(self, responses: Sequence[ChatCompletionResponse | None]) -> Any:
        (response,) = filter(None, responses)
        choices = [
            self._choice(choice, "message", {"role": "assistant", "refusal": None, **_message(choice.message)})
            for choice in response.choices
        ]
        return {
            **self._header,
            "object": "chat.completion",
            "choices": choices,
            "usage": usage_body([response.usage]),
            **self._about_prompt(response.prompt_token_ids),
            **_scores(response),
            **remarks([response]),
        }

    def events(self, number: int, chunks: Sequence[ChatCompletionStreamResponse]) -> Iterable[Any]:
        for chunk in chunks:
            choices = []
            for choice in chunk.choices:
                if choice.index not in self._begun:
                    yield self._opening(choice.index)
                choices.append(self._choice(choice, "delta", _message(choice.delta)))
            body = self._chunk(number, chunk, choices)
            if chunk.prompt_logprobs is not None:
                body |= _scores(chunk)
            if choices or chunk.prompt_logprobs is not None or body.get("usage"):
                yield body

    def _opening(self, index: int) -> dict[str, Any]:
        """The role comes alone, as from OpenAI, whose client would count a first chunk's logprobs twice."""
        about = {} if self._begun else self._about_prompt(self._prompts[0] if self._prompts else None)
        self._begun.add(index)
        choice = {
            "index": index,
            "delta": {"role": "assistant", "content": ""},
            "logprobs": None,
            "finish_reason": None,
        }
        return self._event([choice]) | about

    def _about_prompt(self, token_ids: list[int] | None) -> dict[str, Any]:
        return {"seed": self.jobs[0].config.seed, **({"prompt_token_ids": token_ids} if self._returns_ids else {})}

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


def _message(message: ChatMessage | DeltaMessage) -> dict[str, Any]:
    return {"content": "", **message.model_dump(mode="json", exclude_none=True, exclude=_ROLE)}


def _scores(reply: ChatCompletionResponse | ChatCompletionStreamResponse) -> dict[str, Any]:
    return {} if reply.prompt_logprobs is None else {"prompt_logprobs": prompt_logprobs_body(reply.prompt_logprobs)}
