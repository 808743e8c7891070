"""The three coroutines of GraphGen's BaseLLMWrapper."""

import asyncio
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeAlias

from framework import (
    BaseInferEngine,
    EngineError,
    InferEngine,
    InferRequest,
    InvalidRequestError,
    RequestConfig,
    load_engine,
)
from framework.backend import as_engine
from framework_graphgen.tokens import EngineTokenizer, Token, to_token

History: TypeAlias = Sequence[Mapping[str, Any] | str] | None

# GraphGen's defaults. Its own clients leave them out for servers that lack them, and so does this.
_WHERE_HONOURED = {"repetition_penalty": 1.05, "top_k": 50}
_SETTINGS = ("temperature", "max_tokens", "repetition_penalty", "top_p", "top_k", "seed")


class FrameworkWrapper:
    """`model` is an engine, which stays the caller's to close, or what `load_engine` takes with `options`."""

    def __init__(
        self,
        model: Any,
        *,
        system_prompt: str = "",
        temperature: float = 0.0,
        max_tokens: int = 4096,
        repetition_penalty: float | None = None,
        top_p: float = 0.95,
        top_k: int | None = None,
        topk_per_token: int = 5,
        seed: int | None = None,
        tokenizer: Any = None,
        **options: Any,
    ) -> None:
        config = RequestConfig(  # GraphGen's settings come from the environment, as text
            temperature=temperature,
            max_tokens=max_tokens,
            repetition_penalty=repetition_penalty,
            top_p=top_p,
            top_k=top_k,
            seed=seed,
            top_logprobs=topk_per_token,
        )
        if not config.top_logprobs:
            raise InvalidRequestError("topk_per_token must be at least 1")
        is_engine = isinstance(model, BaseInferEngine)
        if is_engine and options:
            raise InvalidRequestError(f"{min(options)} is no argument of the wrapper, and the engine is already loaded")
        self._load = None if is_engine else functools.partial(load_engine, model, **options)
        self.engine: InferEngine = as_engine(model if self._load is None else self._load())
        for name, default in _WHERE_HONOURED.items():
            if getattr(config, name) is None and self.engine.capabilities.honours(name):
                setattr(config, name, default)
        self.system_prompt = system_prompt
        self.temperature, self.max_tokens, self.seed = config.temperature, config.max_tokens, config.seed
        self.repetition_penalty, self.top_p, self.top_k = config.repetition_penalty, config.top_p, config.top_k
        self.topk_per_token = config.top_logprobs
        self.tokenizer = EngineTokenizer(self.engine) if tokenizer is None else tokenizer

    async def generate_answer(self, text: str, history: History = None, **extra: Any) -> str:
        """`extra` takes fields of a RequestConfig, `max_new_tokens` and `chat_template_kwargs`."""
        response = await self._generate(text, history, {name: getattr(self, name) for name in _SETTINGS}, extra)
        return self.filter_think_tags(response.text)

    async def generate_topk_per_token(self, text: str, history: History = None, **extra: Any) -> list[Token]:
        """The answer's likeliest first token, with the model's raw probabilities and no space around any text."""
        settings = {"temperature": 0, "max_tokens": 1, "repetition_penalty": 1, "top_logprobs": self.topk_per_token}
        logprobs = (await self._generate(text, history, settings, extra)).choices[0].logprobs
        if not (logprobs and logprobs.content and logprobs.content[0].top_logprobs):
            raise EngineError("the backend did not return the candidates that were asked of it")
        return [to_token(entry, strip=True) for entry in logprobs.content]

    async def generate_inputs_prob(self, text: str, history: History = None, **extra: Any) -> list[Token]:
        """How likely each token of `text` is after those before it. `extra` takes `top_logprobs`."""
        for name in extra.keys() - {"top_logprobs"}:
            raise InvalidRequestError(f"generate_inputs_prob takes only top_logprobs, not {name}")
        pairs = await asyncio.to_thread(self._input_pairs, text, self._messages(text, history)[:-1])
        scores = await self.engine.score_async(pairs, **extra)
        return [to_token(entry, strip=False) for score in scores for entry in score.tokens]

    @staticmethod
    def filter_think_tags(text: str, think_tag: str = "think") -> str:
        """Drops reasoning, even where the prompt held its opening tag, unless nothing else is left."""
        opening, closing = f"<{think_tag}>", f"</{think_tag}>"
        *ended, rest = text.split(closing)
        kept = ""
        for part in ended:
            kept = kept + part.partition(opening)[0] if opening in part else ""
        return (kept + rest).strip() or text.strip()

    def shutdown(self) -> None:
        """Frees a model that the wrapper loaded, until `restart`."""
        if self._load is not None:
            self.engine.close()

    def restart(self) -> None:
        if self._load is not None:
            self.engine.close()
            self.engine = self._load()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    async def _generate(self, text: str, history: History, settings: dict[str, Any], extra: dict[str, Any]) -> Any:
        if "max_new_tokens" in extra:
            extra["max_tokens"] = extra.pop("max_new_tokens")
        messages, template = self._messages(text, history), extra.pop("chat_template_kwargs", None)
        config = RequestConfig(**settings | extra)
        if config.stream or config.n != 1:
            raise InvalidRequestError("the wrapper gives one whole answer, so it takes neither stream nor n")
        # A bare string also suits a model that has no chat template.
        request = InferRequest(messages, chat_template_kwargs=template) if template or len(messages) > 1 else text
        return await self.engine.infer_async(request, config)

    def _messages(self, text: str, history: History) -> list[Any]:
        if not isinstance(text, str) or not text:
            raise InvalidRequestError(f"text must be a string that is not empty, not {text!r:.60}")
        if isinstance(history, str | Mapping):
            raise InvalidRequestError("history is a list of messages, or of texts that alternate from the user's on")
        turns = [
            {"role": "assistant" if index % 2 else "user", "content": turn} if isinstance(turn, str) else turn
            for index, turn in enumerate(history or ())
        ]
        system = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        return [*system, *turns, {"role": "user", "content": text}]

    def _input_pairs(self, text: str, before: list[Any]) -> list[tuple[Any, Any]]:
        if before:
            return [(InferRequest([*before, {"role": "user", "content": ""}], continue_final_message=True), text)]
        own, framed = self.engine.tokenize(text), self.engine.tokenize(InferRequest(prompt=text))
        if framed[:1] != own[:1]:
            return [(framed[:1], own)]
        # With no BOS, the model predicts nothing for the first token. It alone is scored as the start of a document.
        return [("", own[:1]), (own[:1], own[1:])][: len(own)]
