"""Everything that is settled about a request before any backend sees it."""

import hashlib
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from framework.contract import ms_swift
from framework.contract.capabilities import Capabilities
from framework.contract.errors import InvalidRequestError, UnsupportedError
from framework.contract.options import EngineOptions
from framework.contract.requests import ConfigLike, InferRequest, RequestConfig, RequestLike
from framework.contract.seeds import RepeatSeeds, fresh_seed
from framework.pipeline.constraints.guide import Guidance
from framework.pipeline.output.message_reader import Reply
from framework.pipeline.pooling.pooler import Pooler, PoolingRequest, wrong_task
from framework.pipeline.prepare import defaults
from framework.pipeline.prepare.prompts import Encoded, PromptEncoder, require_unicode, to_request
from framework.pipeline.prepare.reply_planning import ReplyPlanner, plain_reply
from framework.pipeline.prepare.search_rules import greedy_if_beams
from framework.pipeline.prepare.support import Support
from framework.pipeline.residual import ResidualHooks, ResidualShape, residual_hooks
from framework.pipeline.vision.pixels import upright
from framework.pipeline.vision.prompts import ImagePrompts, PromptImage
from framework.pipeline.vocabulary import Vocabulary

MAX_UNTOKENISED_CHARACTERS = 32 << 20


@dataclass(frozen=True, kw_only=True)
class ModelText:
    """What the framework must know about a model to prepare its requests and decode its tokens."""

    tokenizer: Any
    generation_config: Mapping[str, Any]
    vocab_size: int  # the number of logits
    context: int  # the most tokens in a prompt and its output together
    context_option: str = "max_model_len"  # the option that set `context`, named in errors and stop reasons
    answers_in_ids: bool = True  # false for a server that takes ids but answers only in text
    encoder_decoder: bool = False  # so an output is a text of its own, and does not continue the prompt
    images: ImagePrompts | None = None  # where the backend runs the vision tower itself
    no_images: str = "this model takes no images"  # what such a backend says where it has none
    pooler: Pooler | None = None  # of a model that embeds or classifies, and so does not generate
    residual_shape: tuple[int, int] | None = None  # layers and hidden size, where the backend can reach the stream
    takes_embeds: bool = False  # false where its layers look at the token ids themselves


def for_model(capabilities: Capabilities, text: ModelText, steered: bool) -> Capabilities:
    """A backend's capabilities, less those that this model lacks."""
    lacking = dict(capabilities.lacking)
    if text.encoder_decoder:
        lacking["num_beams"] = "num_beams needs a decoder-only model"
    if steered and text.images is None:
        lacking["images"] = text.no_images
    if steered and text.residual_shape is None:
        lacking |= dict.fromkeys(("activations", "steering"), "this backend cannot reach this model's residual stream")
    if steered and not text.takes_embeds:
        lacking["prompt_embeds"] = "this backend cannot give this model prompt_embeds"
    return replace(capabilities, exact=capabilities.exact - lacking.keys(), lacking=lacking)


@dataclass(frozen=True, kw_only=True, slots=True)
class PreparedRequest:
    id: str | int | None
    prompt_token_ids: list[int]  # empty where there is no tokenizer
    continues_prompt: bool  # rather than starting a message, whose first word needs no space
    config: RequestConfig  # a sampling field is None only where it is left to a server
    stream: bool
    stop_ids: frozenset[int]  # the request's own, and the EOS ids unless it ignores them
    stop_specials: Mapping[int, str] = field(default_factory=dict)  # the special tokens that stop strings hold
    ids_without_token: tuple[int, ...]
    length_reason: str | None  # the option to blame, if `max_tokens` is all that the context has room for
    inexact: tuple[str, ...]
    source: InferRequest = field(default_factory=lambda: InferRequest(prompt_token_ids=[]))  # as it was written
    prompt_text: str | None = None  # what `prompt_token_ids` stand for; tokenising it need not give them
    live: bool = False  # whether the caller can see tokens as they come
    answers_in_ids: bool = True
    reply: Reply = field(default_factory=Reply)
    # The rest is only for a backend that writes through `framework.decoding`.
    images: Sequence[PromptImage] = ()
    guidance: Guidance | None = None
    continuations: Sequence[list[int]] = ()  # each choice's tokens, where they are scored and not drawn
    pooling: PoolingRequest | None = None  # it then ends with `finish_pooling`
    hooks: ResidualHooks | None = None
    embeds_digest: bytes = b""  # of `source.prompt_embeds`, for which the ids are then placeholders

    @property
    def cache_salt(self) -> str | None:
        """Requests may share cached work only where this is equal."""
        return self.source.cache_salt

    @property
    def max_tokens(self) -> int:
        """How many tokens to produce. For `config.max_tokens` 0 it is 1, and that token is dropped as it arrives."""
        limit = self.config.max_tokens
        return sys.maxsize if limit is None else limit or 1


class Preparer(Protocol):
    """`text` and `vocabulary` are None where there is no tokenizer."""

    @property
    def text(self) -> ModelText | None: ...

    @property
    def vocabulary(self) -> Vocabulary | None: ...

    @property
    def chat_template(self) -> str | None: ...

    def prepare(self, value: RequestLike, given: ConfigLike, repeats: RepeatSeeds | None = None) -> PreparedRequest: ...


def _with_defaults(config: RequestConfig, unset: Mapping[str, Any]) -> RequestConfig:
    fields = {**unset, **{name: value for name, value in config if value is not None}}
    for alias, name in ms_swift.CONFIG_ALIASES.items():
        if alias in fields:
            fields.update({name: fields[alias], alias: None})
    if "top_k" in fields:
        fields["top_k"] = max(fields["top_k"], 0)
    fields.update(top_logprobs=config.top_logprobs or 0, logprobs=config.logprobs or bool(config.top_logprobs))
    # Not streaming, so that passing a response's config back returns a response.
    return config.model_copy(update=fields | {"stream": False})


class TextPreparer:
    """For a server that keeps the tokenizer, the template and the defaults to itself."""

    text = vocabulary = chat_template = None

    def __init__(self, options: EngineOptions, support: Support) -> None:
        for name in ("chat_template", "tool_format"):
            if getattr(options, name) is not None:
                raise InvalidRequestError(f"{name} needs a tokenizer; load the engine with tokenizer=")
        self._support = support
        self._defaults = defaults.sampling_defaults({}) if options.generation_config == "neutral" else {}

    def prepare(self, value: RequestLike, given: ConfigLike, repeats: RepeatSeeds | None = None) -> PreparedRequest:
        request = to_request(value, chat=True)
        asked = RequestConfig.snapshot({} if given is None else given)
        config = _with_defaults(greedy_if_beams(asked), self._defaults)
        if config.max_tokens == 0:
            raise UnsupportedError("max_tokens=0 needs a server that tells token ids, and a tokenizer")
        for name in ("prompt_token_ids", "rendered_token_ids"):
            if getattr(request, name) is not None:
                raise UnsupportedError(f"{name} need a tokenizer; load the engine with tokenizer=")
        inexact = self._support.check(request, config)
        if request.prompt_embeds is not None or config.activations is not None:
            raise UnsupportedError("prompt_embeds and activations need an engine that runs the model itself")
        text = _checked_text(request)
        if config.seed is not None and repeats is not None:
            config.seed = repeats.next(config.seed, text.encode())
        return PreparedRequest(
            id=request.id,
            prompt_token_ids=[],
            continues_prompt=request.messages is None or request.continue_final_message,
            config=config,
            stream=asked.stream,
            stop_ids=frozenset(),
            ids_without_token=(),
            length_reason=None,
            inexact=inexact,
            source=_with_upright_images(request),
            live=asked.stream,
            answers_in_ids=False,
            reply=plain_reply(request, config),
        )


def _with_upright_images(request: InferRequest) -> InferRequest:
    return request.model_copy(update={"images": [*map(upright, request.images)]}) if request.images else request


def _checked_text(request: InferRequest) -> str:
    try:
        text = json.dumps(request.messages, ensure_ascii=False, allow_nan=False) if request.messages else request.prompt
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"the messages cannot be sent as JSON: {error}") from None
    if not text:
        raise InvalidRequestError("the prompt is empty")
    if len(text) > MAX_UNTOKENISED_CHARACTERS:
        raise InvalidRequestError(f"the prompt has {len(text)} characters; the limit is {MAX_UNTOKENISED_CHARACTERS}")
    require_unicode(text)
    return text


class TokenPreparer:
    def __init__(self, text: ModelText, options: EngineOptions, support: Support, steered: bool = False) -> None:
        self.steered = steered
        eos_ids = defaults.eos_ids(text.generation_config, text.tokenizer)
        end_ids = () if text.encoder_decoder else (*eos_ids, text.tokenizer.sep_token_id)
        self.encoder = PromptEncoder(text.tokenizer, options.chat_template, text.images, end_ids)
        self.chat_template = self.encoder.template_for(tools=False)
        self.vocabulary = Vocabulary(text.tokenizer, text.vocab_size)
        self.text = text
        self._support = support
        self.eos_ids = frozenset(token_id for token_id in eos_ids if 0 <= token_id < text.vocab_size)
        self._defaults = defaults.sampling_defaults(
            text.generation_config if options.generation_config == "auto" else {}
        )
        self._replies = ReplyPlanner(
            text.tokenizer, self.encoder, self.vocabulary, self.eos_ids, options.tool_format, support, steered
        )

    def prepare(self, value: RequestLike, given: ConfigLike, repeats: RepeatSeeds | None = None) -> PreparedRequest:
        if self.text.pooler is not None:
            raise wrong_task(self.text.pooler.task, "generate or score text")
        request = self.encoder.to_request(value)
        asked = RequestConfig.snapshot({} if given is None else given)
        config = _with_defaults(greedy_if_beams(asked), self._defaults)
        inexact = self._support.check(request, config, emulated=["tools"] if self.text.answers_in_ids else [])
        if config.max_tokens == 0 and not self.text.answers_in_ids:
            raise UnsupportedError("max_tokens=0 needs a server that tells token ids")
        sends_ids = self.steered or (self.text.answers_in_ids and not request.images)
        if request.rendered_token_ids is not None and not sends_ids:
            raise UnsupportedError("rendered_token_ids need a backend that takes this request as ids, such as native")

        if config.activations is not None and asked.stream:
            raise InvalidRequestError("activations come with the whole response, so they cannot go with stream=True")

        if (embeds := request.prompt_embeds) is None:
            encoded, embeds_digest = self.encoder.encode(request, self.text.context), b""
        else:
            encoded, embeds_digest = self._placeholders(embeds, config), hashlib.sha256(embeds).digest()
        prompt, images = encoded.ids, encoded.images
        room = self._room_after(prompt, needed=0 if config.max_tokens == 0 else 1)
        self.check_ids("the prompt", prompt)
        if self.text.images is not None and not images and self.text.images.image_token_id in prompt:
            raise InvalidRequestError("the prompt has image tokens but no images; give them as InferRequest's images")
        self.check_ids("stop_token_ids", config.stop_token_ids)
        self.check_ids("logit_bias", config.logit_bias)
        if tokenless := [token_id for token_id in config.logit_bias if not self.vocabulary.has_token(token_id)]:
            raise InvalidRequestError(f"logit_bias holds id {tokenless[0]}, which has no token and is never sampled")
        if config.prompt_logprobs_start >= len(prompt):
            raise InvalidRequestError(
                f"prompt_logprobs_start is {config.prompt_logprobs_start}, but the prompt has {len(prompt)} tokens"
            )

        max_tokens, seed = room if config.max_tokens is None else min(config.max_tokens, room), config.seed
        if seed is None:
            seed = fresh_seed() if self._support.takes_seed(config) else None
        elif repeats is not None:
            seed = repeats.next(seed, embeds_digest or prompt)
        settled = {"seed": seed, "max_tokens": max_tokens, "min_tokens": min(config.min_tokens, max_tokens)}
        config = config.model_copy(update=settled)
        hooks = None
        if (config.steering or config.activations) and self.text.residual_shape:
            hooks = residual_hooks(config, ResidualShape(*self.text.residual_shape), len(prompt))
        is_open = request.messages is None or request.continue_final_message
        continues_prompt = is_open and not self.text.encoder_decoder
        reply, guidance, near = self._replies.plan(request, config, encoded, starts_text=not continues_prompt)
        stop_specials = self.vocabulary.special_tokens_in(config.stop)
        if stop_specials and not self.text.answers_in_ids and config.skip_special_tokens:
            reason = "it holds a special token, which a server that answers only in text may leave out"
            near = [*near, self._support.comes_near("stop", reason)]
        return PreparedRequest(
            id=request.id,
            prompt_token_ids=prompt,
            continues_prompt=continues_prompt,
            config=config,
            stream=asked.stream,
            stop_ids=frozenset(config.stop_token_ids) | (frozenset() if config.ignore_eos else self.eos_ids),
            stop_specials=stop_specials,
            ids_without_token=self.vocabulary.ids_without_token,
            length_reason=self.text.context_option if 0 < max_tokens == room else None,
            inexact=(*inexact, *near),
            source=request if images else _with_upright_images(request),
            prompt_text=encoded.text,
            images=images,
            live=asked.stream,
            answers_in_ids=self.text.answers_in_ids,
            reply=reply,
            guidance=guidance,
            hooks=hooks,
            embeds_digest=embeds_digest,
        )

    def check_ids(self, where: str, token_ids: Iterable[int]) -> None:
        size = self.vocabulary.size
        for token_id in token_ids:
            if not 0 <= token_id < size:
                raise InvalidRequestError(f"{where} holds id {token_id}, but the model's ids run from 0 to {size - 1}")

    def _placeholders(self, embeds: Any, config: RequestConfig) -> Encoded:
        """An id with no token is never sampled, so no penalty on it can show."""
        if self.text.residual_shape and embeds.shape[1] != (width := self.text.residual_shape[1]):
            raise InvalidRequestError(f"prompt_embeds has rows of {embeds.shape[1]}, and the hidden size is {width}")
        if config.prompt_logprobs is not None:
            raise InvalidRequestError("prompt_embeds has no tokens to give prompt_logprobs for")
        if not (unused := self.vocabulary.ids_without_token) and config.repetition_penalty != 1:
            raise UnsupportedError("on this model, prompt_embeds cannot go with repetition_penalty; set it to 1")
        return Encoded([unused[0] if unused else 0] * len(embeds))

    def _room_after(self, prompt: list[int], needed: int) -> int:
        if not prompt:
            raise InvalidRequestError("the prompt is empty")
        if len(prompt) + needed > self.text.context:
            raise InvalidRequestError(
                f"the prompt has {len(prompt)} tokens, which leaves no room for an answer in the context of "
                f"{self.text.context} (set by {self.text.context_option})"
            )
        return self.text.context - (1 if self.text.encoder_decoder else len(prompt))
