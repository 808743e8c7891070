"""What a controller yields, and what it gets back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

from pydantic import Field

from framework import ChatCompletionResponseChoice, ChatMessage, InferRequest, InvalidRequestError, RequestConfig
from framework.backend import TokenLogprob

GENERATION = "generation"


class Output(ChatCompletionResponseChoice):
    """One answer: a response's choice, with what a controller needs besides."""

    details: dict[str, Any] = Field(default_factory=dict)  # why it was chosen; it goes into the response
    prompt_token_ids: list[int] | None = Field(default=None, exclude=True, repr=False)
    cancelled: bool = Field(default=False, exclude=True)  # by its task's `until`

    @property
    def text(self) -> str:
        return self.message.content

    def with_details(self, **details: Any) -> Self:
        return self.model_copy(update={"details": details})


def as_output(value: object) -> Output:
    if isinstance(value, str):
        return Output(message=ChatMessage(content=value), token_ids=None, finish_reason="stop")
    if not isinstance(value, Output):
        raise InvalidRequestError(f"a controller must return an Output or text, not {value!r:.60}")
    return value


@dataclass(init=False)
class Generate:
    """Gives an Output. `changes` are fields of the config. With no seed, it gets one from its place in the run.

    `until` is called after each token with all of them so far, and cancels the rest by returning true.
    """

    request: Any
    config: RequestConfig
    role: str
    until: Callable[[Sequence[TokenLogprob]], object] | None = field(compare=False, repr=False)

    def __init__(
        self,
        request: Any,
        config: RequestConfig | Mapping[str, Any] | None = None,
        *,
        role: str = GENERATION,
        until: Callable[[Sequence[TokenLogprob]], object] | None = None,
        **changes: Any,
    ) -> None:
        self.request, self.role, self.until = request, role, until
        needed = {"stream": False} if until is None else {"stream": False, "logprobs": True}
        self.config = RequestConfig(**{**dict(config or {}), **changes, **needed})
        if self.config.n != 1:
            raise InvalidRequestError("a Generate task gives one answer; for several, yield a list of tasks")


@dataclass(frozen=True)
class Likelihood:
    """Gives what `engine.score` gives for one pair."""

    context: Any
    continuation: str | Sequence[int]
    role: str = GENERATION


@dataclass(frozen=True)
class Reward:
    """Gives a reward model's number for an answer."""

    request: InferRequest
    text: str
    role: str = "reward"


@dataclass(init=False)
class Call:
    """Gives `function(*arguments, **keywords)`. A coroutine function is awaited, and any other gets a thread."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    role = "call"

    def __init__(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> None:
        self.function, self.arguments, self.keywords = function, arguments, keywords


@dataclass(frozen=True)
class Detokenize:
    """Gives the text of some ids, without special tokens."""

    token_ids: Sequence[int]
    role: str = GENERATION


Task: TypeAlias = Generate | Likelihood | Reward | Call | Detokenize
