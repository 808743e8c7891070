"""Everything that is settled about a request before any backend sees it."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from framework import defaults, registry
from framework.capabilities import NEUTRAL_VALUES, Capabilities
from framework.errors import InvalidRequestError, UnsupportedError
from framework.options import EngineOptions
from framework.prompts import PromptEncoder
from framework.requests import ConfigLike, RequestConfig, RequestLike
from framework.seeds import RepeatSeeds, fresh_seed
from framework.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ModelText:
    """What the framework must know about a model to prepare its requests and decode its tokens."""

    tokenizer: Any
    generation_config: Mapping[str, Any]
    vocab_size: int  # the number of logits
    context: int  # the most tokens in a prompt and its output together
    context_option: str = "max_model_len"  # the option that set `context`, named in errors and stop reasons


@dataclass(frozen=True, kw_only=True, slots=True)
class PreparedRequest:
    id: str | int | None
    prompt_token_ids: list[int]
    continues_prompt: bool  # rather than starting a message, whose first word needs no space
    config: RequestConfig  # no field is None
    max_tokens: int
    stream: bool
    stop_ids: frozenset[int]  # the request's own, and the EOS ids unless it ignores them
    ids_without_token: tuple[int, ...]
    length_reason: str | None  # the option to blame, if `max_tokens` is all that the context has room for
    inexact: tuple[str, ...]


class Preparer:
    def __init__(self, text: ModelText, options: EngineOptions, backend: str, capabilities: Capabilities) -> None:
        self.encoder = PromptEncoder(text.tokenizer, options.chat_template)
        self.vocabulary = Vocabulary(text.tokenizer, text.vocab_size)
        self._text = text
        self._backend = backend
        self._capabilities = capabilities
        self._refuse_inexact = options.on_inexact == "error"
        self._warned: set[str] = set()
        eos_ids = defaults.eos_ids(text.generation_config, text.tokenizer)
        self._eos_ids = frozenset(token_id for token_id in eos_ids if 0 <= token_id < text.vocab_size)
        self._defaults = defaults.sampling_defaults(
            text.generation_config if options.generation_config == "auto" else {}
        )

    def prepare(self, value: RequestLike, given: ConfigLike, repeats: RepeatSeeds | None = None) -> PreparedRequest:
        request = self.encoder.to_request(value)
        config = RequestConfig.snapshot({} if given is None else given)
        fields = self._defaults | {name: field for name, field in config if field is not None}
        fields["top_k"] = max(fields["top_k"], 0)
        fields["top_logprobs"] = config.top_logprobs or 0
        fields["logprobs"] = config.logprobs or bool(config.top_logprobs)
        inexact = self._check_support(fields)

        prompt = self.encoder.encode(request, self._text.context)
        room = self._room_after(prompt)
        self.check_ids("the prompt", prompt)
        self.check_ids("stop_token_ids", config.stop_token_ids)
        self.check_ids("logit_bias", config.logit_bias)
        if tokenless := [token_id for token_id in config.logit_bias if not self.vocabulary.has_token(token_id)]:
            raise InvalidRequestError(f"logit_bias holds id {tokenless[0]}, which has no token and is never sampled")

        max_tokens = min(config.max_tokens or room, room)
        if config.seed is None:
            fields["seed"] = fresh_seed()
        elif repeats is not None:
            fields["seed"] = repeats.next(config.seed, prompt)
        # Not streaming, so that passing a response's config back returns a response.
        fields.update(max_tokens=max_tokens, min_tokens=min(config.min_tokens, max_tokens), stream=False)
        return PreparedRequest(
            id=request.id,
            prompt_token_ids=prompt,
            continues_prompt=request.messages is None or request.continue_final_message,
            config=RequestConfig(**fields),
            max_tokens=max_tokens,
            stream=config.stream,
            stop_ids=frozenset(config.stop_token_ids) | (frozenset() if config.ignore_eos else self._eos_ids),
            ids_without_token=self.vocabulary.ids_without_token,
            length_reason=self._text.context_option if max_tokens == room else None,
            inexact=inexact,
        )

    def check_ids(self, where: str, token_ids: Iterable[int]) -> None:
        size = self.vocabulary.size
        for token_id in token_ids:
            if not 0 <= token_id < size:
                raise InvalidRequestError(f"{where} holds id {token_id}, but the model's ids run from 0 to {size - 1}")

    def _room_after(self, prompt: list[int]) -> int:
        if not prompt:
            raise InvalidRequestError("the prompt is empty")
        if len(prompt) >= self._text.context:
            raise InvalidRequestError(
                f"the prompt has {len(prompt)} tokens, which leaves no room for an answer in the context of "
                f"{self._text.context} (set by {self._text.context_option})"
            )
        return self._text.context - len(prompt)

    def _check_support(self, fields: Mapping[str, Any]) -> tuple[str, ...]:
        """Returns the options in use that the backend only comes near."""
        exact, near = self._capabilities.exact, self._capabilities.inexact
        wanting = [
            name for name, neutral in NEUTRAL_VALUES.items() if fields.get(name) != neutral and name not in exact
        ]
        for name in wanting:
            if name not in near or self._refuse_inexact:
                why = f" as written ({near[name]})" if name in near else ""
                able = ", ".join(registry.backends_honouring(name)) or "none installed"
                raise UnsupportedError(f"the {self._backend} backend cannot do {name}{why}; backends that can: {able}")
            if name not in self._warned:
                self._warned.add(name)
                logger.warning("%s is inexact on the %s backend: %s", name, self._backend, near[name])
        return tuple(wanting)
