"""What a caller gets back: OpenAI's shapes, with token ids, the resolved config and timings added."""

import time
import uuid
from typing import Any, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field

from framework.contract import ms_swift
from framework.contract.activations import FloatArray
from framework.contract.requests import RequestConfig

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls", "content_filter"]


def new_response_id() -> str:
    return f"chatcmpl-{uuid.uuid4().hex}"


class _Response(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True)


class _Keyed(_Response, ms_swift.DictAccess):
    """Also readable as a dict."""


class TopLogprob(_Keyed):
    token: str
    token_id: int | None  # None from a server that tells no ids
    bytes: list[int]
    logprob: float


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob] = Field(default_factory=list)


class PromptLogprob(TokenLogprob):
    rank: int | None = None  # 1 for the likeliest token; None from a server that does not tell


class ChoiceLogprobs(_Keyed):
    content: list[TokenLogprob]


class Function(_Keyed):
    name: str | None = None  # a server may stream a call in parts
    arguments: str | None = None  # JSON


class ToolCall(_Keyed):
    index: int | None = None
    id: str | None = None
    type: str | None = "function"
    function: Function | None = None


class _Message(_Response):
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    malformed_tool_call: bool | None = None  # true where `content` holds a call that could not be read


class ChatMessage(_Message):
    role: str = "assistant"
    content: str
    parsed: Any = Field(default=None, exclude=True)  # with json_schema: the object, if the choice completed it
    parse_error: str | None = None  # why a choice that ended by itself has no `parsed`


class DeltaMessage(_Message):
    role: str | None = None
    content: str | None = None


class PromptTokensDetails(_Response):
    cached_tokens: int = 0


class CompletionTokensDetails(_Response):
    reasoning_tokens: int = 0


class UsageInfo(_Response):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails = Field(default_factory=PromptTokensDetails)
    completion_tokens_details: CompletionTokensDetails | None = None  # where a server tells them


class Timings(_Response):
    """Seconds, counted from when the request reached the backend."""

    time_to_first_token: float
    time_between_tokens: float | None  # the mean; None where no choice has two tokens, or they came all at once
    total_time: float


class _Choice(_Response):
    index: int = 0
    token_ids: list[int] | None = Field(default_factory=list)  # None from a server that tells no ids
    logprobs: ChoiceLogprobs | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    hidden_states: list[list[float]] | None = None  # for each token, the last layer's state that predicted it
    sampling_mask: list[list[int]] | None = None  # for each token, the ids that it was drawn from
    routed_experts: list[list[list[int]]] | None = None  # [position, layer, chosen], from the prompt's first token on
    weight_versions: list[int] | None = None  # for each token, where the weights changed while it was written


class ChatCompletionResponseChoice(_Choice):
    message: ChatMessage
    activations: dict[int, FloatArray] | None = Field(default=None, repr=False)  # by layer: positions by hidden size
    activation_positions: list[int] | None = Field(default=None, repr=False)


class ChatCompletionResponseStreamChoice(_Choice):
    delta: DeltaMessage


class _Completion(_Response):
    id: str = Field(default_factory=new_response_id)
    created: int = Field(default_factory=lambda: int(time.time()))
    model: str
    request_id: str | int | None = None
    prompt_logprobs: list[PromptLogprob | None] | None = None  # in a stream, on the last chunk


class ChatCompletionResponse(_Completion):
    object: Literal["chat.completion"] = "chat.completion"
    choices: list[ChatCompletionResponseChoice]
    usage: UsageInfo
    prompt_token_ids: list[int] | None = Field(default=None, repr=False)
    config: RequestConfig | None = Field(default=None, repr=False)
    inexact: list[str] = Field(default_factory=list)
    timings: Timings | None = None
    weight_version: int | str | None = None  # how many updates the weights had had; a server's may be text

    @property
    def text(self) -> str:
        return self.choices[0].message.content

    @property
    def parsed(self) -> Any:
        return self.choices[0].message.parsed

    @property
    def activations(self) -> dict[int, Any] | None:
        return self.choices[0].activations


class ChatCompletionStreamResponse(_Completion):
    object: Literal["chat.completion.chunk"] = "chat.completion.chunk"
    choices: list[ChatCompletionResponseStreamChoice]
    usage: UsageInfo | None = None  # on the last chunk, as the next two are
    inexact: list[str] | None = None
    weight_version: int | str | None = None

    @property
    def text(self) -> str:
        return self.choices[0].delta.content or ""


class Score(_Response):
    """How likely a continuation is."""

    logprob: float  # the sum over `tokens`
    tokens: list[TokenLogprob]
    is_greedy: bool | None  # whether every token was the likeliest; None from a server that tells no candidates
    weight_version: int | str | None = None
