"""What a caller asks for. docs/contract.md gives each field's meaning."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import BaseModel, BeforeValidator, Field, JsonValue, field_serializer, field_validator, model_validator

from framework.contract import ms_swift
from framework.contract.activations import MAX_STEERING, Activations, Embeddings, Steering
from framework.contract.errors import InvalidRequestError
from framework.contract.image_data import MAX_IMAGES, as_data_url
from framework.contract.image_parts import IMAGE_PART, gather_images, image_of
from framework.contract.schema import StrictModel
from framework.contract.tool_definitions import MAX_TOOLS, Tool, ToolChoice, check_tool_choice

MAX_CHOICES = 1024
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_TOP_LOGPROBS = 256
MAX_BEAMS = 64
MAX_SALT_LENGTH = 1024
MAX_GRAMMAR_LENGTH = 1 << 20
MAX_REGEX_LENGTH = 1 << 15
CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")

ReasoningEffort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
LogprobsMode: TypeAlias = Literal["raw", "tempered", "processed"]


def _plain_list(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


TokenIds: TypeAlias = Annotated[list[int], Field(fail_fast=True), BeforeValidator(_plain_list)]


def _content(content: object) -> str | list[dict[str, str]]:
    """Most chat templates want a string, so text parts that no image separates become the lines of one."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise ValueError(f"content must be text or a list of parts, not {type(content).__name__}")
    parts: list[Any] = []
    for part in content:
        if image_of(part) is not None:
            parts.append(dict(IMAGE_PART))
        elif isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str):
            parts.append(str(part["text"]))
        else:
            raise ValueError(f"only text and image parts are supported, not {part!r:.60}")
    if IMAGE_PART not in parts:
        return "\n".join(filter(None, parts))
    joined: list[dict[str, str]] = []
    for kind, group in itertools.groupby(parts, type):
        run = list(filter(None, group))
        joined += [{"type": "text", "text": "\n".join(run)}] if kind is str else run
    return joined


def _message(value: object) -> dict[str, Any]:
    if isinstance(value, BaseModel):
        value = value.model_dump(exclude_none=True)
    if not isinstance(value, Mapping) or not isinstance(value.get("role"), str):
        raise ValueError(f"a message is a dict with a role and content, not {value!r:.60}")
    content = value.get("content")
    if content is None and value["role"] != "assistant":
        raise ValueError(f"the {value['role']} message has no content")
    kept = {name: field for name, field in value.items() if name not in ("malformed_tool_call", "parse_error")}
    if not kept.get("tool_calls"):  # templates take the key alone for a call
        kept.pop("tool_calls", None)
    role = "system" if value["role"] == "developer" else value["role"]  # OpenAI's new name, which templates lack
    return {**kept, "role": role, "content": _content("" if content is None else content)}


_Message: TypeAlias = Annotated[dict[str, Any], BeforeValidator(_message)]


class InferRequest(StrictModel, ms_swift.RequestNames):
    """One prompt: a conversation, raw text, token ids, or embeddings."""

    messages: list[_Message] | None = Field(default=None, min_length=1, fail_fast=True)
    prompt: str | None = None
    prompt_token_ids: TokenIds | None = None
    rendered_token_ids: TokenIds | None = Field(default=None, repr=False)  # what the model sees for `messages`
    prompt_embeds: Embeddings | None = Field(default=None, repr=False)  # tokens by hidden size
    images: list[Annotated[str, BeforeValidator(as_data_url)]] = Field(default_factory=list, max_length=MAX_IMAGES)
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: ReasoningEffort | None = None  # how long the model is asked to think
    id: str | int | None = None
    tools: list[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    adapter: str | None = Field(default=None, min_length=1)  # a name given to `load_adapter`
    cache_salt: str | None = Field(default=None, min_length=1, max_length=MAX_SALT_LENGTH, repr=False)

    def __init__(self, messages: Sequence[Any] | None = None, **fields: Any) -> None:
        super().__init__(messages=messages, **ms_swift.without_media(fields))

    @model_validator(mode="before")
    @classmethod
    def _images_out_of_messages(cls, fields: Any) -> Any:
        """Also counts them before any is read."""
        messages, listed = (
            fields.get(name) or () if isinstance(fields, dict) else () for name in ("messages", "images")
        )
        if not (isinstance(messages, list | tuple) and isinstance(listed, list | tuple)):
            return fields
        if len(images := gather_images(messages, listed)) > MAX_IMAGES:
            raise ValueError(f"a request may have at most {MAX_IMAGES} images, not {len(images)}")
        return {**fields, "images": images} if images else fields

    @model_validator(mode="after")
    def _has_one_prompt(self) -> Self:
        if (
            sum(form is not None for form in (self.messages, self.prompt, self.prompt_token_ids, self.prompt_embeds))
            != 1
        ):
            raise ValueError("give exactly one of messages, prompt and prompt_token_ids, or else prompt_embeds")
        if self.images and self.prompt_embeds is not None:
            raise ValueError("images cannot go with prompt_embeds")
        if self.messages is None and (self.continue_final_message or self.chat_template_kwargs):
            raise ValueError("continue_final_message and chat_template_kwargs apply only to messages")
        if self.messages is None and self.rendered_token_ids is not None:
            raise ValueError("rendered_token_ids apply only to messages; ids alone are prompt_token_ids")
        if self.messages is None and self.reasoning_effort:
            raise ValueError("reasoning_effort applies only to messages")
        if self.images and self.messages and all(message["role"] != "user" for message in self.messages):
            raise ValueError("images go with the last user message, and there is none")
        gather_images(self.messages or (), self.images)  # for a field that was assigned later
        if self.tools and self.messages is None:
            raise ValueError("tools apply only to messages")
        check_tool_choice(self.tool_choice, self.tools)
        return self


class RequestConfig(StrictModel):
    """How to generate. A field left as None takes the checkpoint's value, or else the neutral one."""

    max_tokens: int | None = Field(default=None, ge=0)
    min_tokens: int = Field(default=0, ge=0)
    temperature: float | None = Field(default=None, ge=0, le=1e6)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    top_p: float | None = Field(default=None, gt=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=1e-3, le=1e3)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-1e9, le=1e9)]] = Field(default_factory=dict)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    stop: list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]] = Field(
        default_factory=list, max_length=MAX_STOP_STRINGS, fail_fast=True
    )
    stop_token_ids: TokenIds = Field(default_factory=list)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: bool = False
    top_logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    logprobs_mode: LogprobsMode = "raw"
    prompt_logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    prompt_logprobs_start: int = Field(default=0, ge=0)
    extra_body: dict[str, JsonValue] = Field(default_factory=dict)
    json_schema: dict[str, Any] | type[BaseModel] | None = None
    regex: str | None = Field(default=None, min_length=1, max_length=MAX_REGEX_LENGTH)
    choices: list[str] | None = Field(default=None, min_length=1, fail_fast=True)
    grammar: str | None = Field(default=None, min_length=1, max_length=MAX_GRAMMAR_LENGTH)
    structured_outputs_regex: str | None = Field(default=None, min_length=1, max_length=MAX_REGEX_LENGTH)  # ms-swift's
    logits_processors: list[Callable[..., Any]] = Field(default_factory=list)
    split_reasoning: bool | None = None  # unset: for messages, and not for a raw prompt
    thinking_token_budget: int | None = Field(default=None, ge=0)
    num_beams: int = Field(default=1, ge=1, le=MAX_BEAMS)
    length_penalty: float = Field(default=1.0, ge=-100, le=100)
    best_of: int | None = Field(default=None, ge=1, le=MAX_CHOICES)
    return_hidden_states: bool = False
    return_sampling_mask: bool = False
    return_routed_experts: bool = False
    activations: Activations | None = None
    steering: list[Steering] = Field(default_factory=list, max_length=MAX_STEERING, fail_fast=True)
    stream: bool = False
    return_details: bool = False  # ms-swift's switch for token ids, which responses always have

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop_as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("steering", mode="before")
    @classmethod
    def _one_steering_as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, Steering | Mapping) else value

    @field_validator("logit_bias", mode="wrap")
    @classmethod
    def _bias_in_slices(cls, value: Any, check: Callable[[Any], dict[int, float]]) -> dict[int, float]:
        """pydantic makes an error of every bad entry, which for a huge dict takes seconds and gigabytes."""
        if not isinstance(value, dict):
            return check(value)
        items, checked = iter(value.items()), dict[int, float]()
        while entries := dict(itertools.islice(items, 1024)):
            checked.update(check(entries))
        return checked

    @field_serializer("json_schema", when_used="json")
    def _class_as_schema(self, value: Any) -> Any:
        return value.model_json_schema() if hasattr(value, "model_json_schema") else value

    @field_serializer("logits_processors", when_used="json")
    def _processors_as_names(self, value: list[Any]) -> list[str]:
        return [getattr(each, "__qualname__", type(each).__qualname__) for each in value]

    @model_validator(mode="after")
    def _one_constraint(self) -> Self:
        given = [name for name in (*CONSTRAINTS, *ms_swift.CONFIG_ALIASES) if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"give at most one of {' and '.join(given)}")
        return self

    @model_validator(mode="after")
    def _lengths_agree(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens})")
        if self.prompt_logprobs_start and self.prompt_logprobs is None:
            raise ValueError("prompt_logprobs_start applies only with prompt_logprobs")
        return self


RequestLike: TypeAlias = InferRequest | str | Mapping[str, Any] | Sequence[Any]
ConfigLike: TypeAlias = RequestConfig | Mapping[str, Any] | None


def require_list(value: object, of: str = "requests") -> None:
    """Refuses what would be iterated as something other than its items, as a table is by its column names."""
    kind = type(value).__name__
    if hasattr(value, "columns"):
        raise InvalidRequestError(f"expected a list of {of}, not a {kind}; pass one of its columns, or a list of rows")
    if isinstance(value, str | bytes | Mapping | BaseModel) or not isinstance(value, Iterable):
        raise InvalidRequestError(f"expected a list of {of}, not {kind}; put a single one in [ ]")
