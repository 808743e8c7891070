"""What the routes need to know of the engine. One that only subclasses BaseInferEngine may report none of it."""

import time
from collections.abc import Sequence
from typing import Any

from framework import InferEngine, InferRequest, InvalidRequestError, RequestConfig, UnsupportedError
from framework.backend import RepeatSeeds, Vocabulary, fresh_seed, unknown_name
from framework_server.failures import HttpError
from framework_server.options import ServerOptions

_NO_NAME = (None, "", "default", "tgi", "dummy")  # what SGLang's, TGI's and the hub's clients send for "whichever"
_LEAST_TEXT_LIMIT = 1 << 20  # characters; tokenising takes about a second and 200 MB for each million
_CHARACTERS_PER_TOKEN = 8  # generous
_MOST_MESSAGES = 1 << 15


class ServedModel:
    def __init__(self, engine: InferEngine, options: ServerOptions, default_name: str) -> None:
        self.options = options
        self.info = engine.info
        self.created = int(time.time())
        self._engine = engine
        self._capabilities = engine.capabilities
        self.checkpoint = engine.info.model or options.served_model_name or default_name
        self.name = options.served_model_name or self.checkpoint
        self.context = engine.info.max_model_len or None
        self._text = engine.model_text
        self.vocabulary = Vocabulary(self._text.tokenizer, self._text.vocab_size) if self._text else None
        self.adapters = options.adapters  # the training routes add and remove them
        for name in self.adapters:
            self.require_adapter_name(name)
        if options.logprobs_mode != "raw" and self.declines("logprobs_mode"):
            raise InvalidRequestError(f"this engine has only raw logprobs, not {options.logprobs_mode} ones")
        if engine.steered:  # a server's adapters are known only to it
            for name in sorted(set(options.adapters) - engine.adapters.keys()):
                raise InvalidRequestError(f"the engine has no adapter {name!r}; load it with load_adapter")

    def require_adapter_name(self, name: str) -> None:
        if name in (self.name, self.checkpoint):
            raise InvalidRequestError(f"an adapter cannot have the model's name, {name!r}")

    def info_field(self, name: str) -> Any:
        """For those that only some backends' `info` has."""
        return getattr(self.info, name, None)

    def honours(self, option: str) -> bool:
        return self._capabilities.honours(option)

    def declines(self, option: str) -> bool:
        """Whether it is known to refuse the option."""
        return not (self.honours(option) or option in self._capabilities.inexact)

    @property
    def max_messages(self) -> int:
        """Each message takes at least a token."""
        return min(self.context or _MOST_MESSAGES, _MOST_MESSAGES)

    def may_fit(self, request: InferRequest) -> bool:
        """False where it is so long that tokenising it would most likely be wasted."""
        return _request_characters(request) <= _CHARACTERS_PER_TOKEN * (self.context or 0)

    @property
    def repeats_seeds(self) -> bool:
        return self.honours("seed") and all(caveat.option != "seed" for caveat in self._capabilities.caveats)

    @property
    def returns_ids(self) -> bool:
        return self._text is not None and self._text.answers_in_ids

    def adapter_for(self, model: str | None, adapter: str | None = None) -> str | None:
        """A request can only pick one that the operator named."""
        adapters = self.adapters
        if adapter is not None and adapter not in adapters:
            raise InvalidRequestError(unknown_name("adapter", adapter[:200], adapters))
        if model in adapters:
            if adapter not in (None, model):
                raise InvalidRequestError("model and adapter name two different adapters")
            return model
        if model is None or model in (*_NO_NAME, self.name, self.checkpoint):
            return adapter
        raise HttpError(404, unknown_name("model", model[:200], [self.name, *adapters]), "model_not_found")

    def configs_for(self, requests: Sequence[InferRequest], config: RequestConfig) -> list[RequestConfig]:
        """One config serving a list, as in `infer`. An unset seed is drawn here, so that a stream can report it."""
        if (choices := max(config.n, config.best_of or 0, config.num_beams)) > self.options.max_n:
            raise InvalidRequestError(f"a prompt may have {self.options.max_n} choices (--max-n), not {choices}")
        mode, has_logprobs = self.options.logprobs_mode, config.logprobs or config.top_logprobs
        if mode != "raw" and has_logprobs and "logprobs_mode" not in config.model_fields_set:
            config = config.model_copy(update={"logprobs_mode": mode})
        if config.seed is None:
            seeds = [fresh_seed() if self.repeats_seeds else None for _ in requests]
        elif len(requests) == 1:
            return [config]
        else:
            repeats = RepeatSeeds()
            seeds = [repeats.next(config.seed, self._identity(request)) for request in requests]
        return [config.model_copy(update={"seed": seed}) for seed in seeds]

    def config_for(self, request: InferRequest, config: RequestConfig) -> RequestConfig:
        return self.configs_for([request], config)[0]

    def prompt_ids(self, request: InferRequest) -> list[int] | None:
        """Of a request that is to run. One that cannot fit is refused, so that a list stops at its first."""
        if request.prompt_token_ids or self._text is None:
            return request.prompt_token_ids or None
        context, text = self._text.context, request.prompt or ""
        start = text[: 2 * _CHARACTERS_PER_TOKEN * context]
        if len(start) < len(text) <= self._text_limit and len(self._engine.tokenize(start)) > 2 * context:
            raise InvalidRequestError(f"the prompt has {len(text)} characters, far more than the context of {context}")
        if len(token_ids := self.tokenize(request)) > context:
            raise InvalidRequestError(f"the prompt has {len(token_ids)} tokens, more than the context of {context}")
        return token_ids

    def tokenize(self, value: InferRequest | str) -> list[int]:
        """A bare text gets no special token."""
        self.check_text_size(value)
        return list(self._tokenizing_engine().tokenize(value))

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        if len(token_ids) > (limit := self._text_limit // 4):
            raise InvalidRequestError(f"there are {len(token_ids)} ids, and the limit is {limit}")
        return str(self._tokenizing_engine().detokenize(token_ids, skip_special_tokens=skip_special_tokens))

    @property
    def tokenizer(self) -> Any:
        return self._tokenizing_engine().model_text.tokenizer

    def check_text_size(self, value: InferRequest | str) -> None:
        """`tokenize` takes any length, where `infer` refuses a hopeless one."""
        size = len(value) if isinstance(value, str) else _request_characters(value)
        if size > self._text_limit:
            raise InvalidRequestError(f"the text has {size} characters, and the limit is {self._text_limit}")

    @property
    def _text_limit(self) -> int:
        return max(_LEAST_TEXT_LIMIT, _CHARACTERS_PER_TOKEN * (self.context or 0))

    def _tokenizing_engine(self) -> Any:
        if self._text is None:
            raise UnsupportedError("the engine behind this server has no tokenizer")
        return self._engine

    def _identity(self, request: InferRequest) -> Sequence[int]:
        return self.prompt_ids(request) or (request.prompt or "").encode()


def _request_characters(request: InferRequest) -> int:
    return _characters([request.messages, request.prompt, request.tools, request.chat_template_kwargs])


def _characters(value: Any) -> int:
    """Of all that a template may write."""
    if isinstance(value, dict):
        return sum(len(name) + _characters(each) for name, each in value.items())
    if isinstance(value, list):
        return sum(_characters(each) + 1 for each in value)
    return len(value) if isinstance(value, str) else 1
