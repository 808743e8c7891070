"""A sequence classifier as a reward model."""

import math
import os
from typing import Any

from framework import InferEngine, InferRequest, InvalidRequestError, LoadError, Pooled, UnsupportedError, load_engine
from framework.backend import StrictModel, unknown_name


class _Options(StrictModel):
    label: str | None = None
    sigmoid: bool = False
    truncate: bool = False


class RewardModel:
    """The reward is the logit where there is one label, and otherwise the probability of `label`, by default the last.

    `model` is an engine, or what `load_engine` takes, which then also gets the other options.
    """

    def __init__(self, model: str | os.PathLike[str] | InferEngine, /, **given: Any) -> None:
        options = self._options = _Options(**{name: given.pop(name, None) for name in _Options.model_fields})
        self._owns_engine = not isinstance(model, InferEngine)
        if given and not self._owns_engine:
            raise InvalidRequestError(unknown_name("reward model option", min(given), _Options.model_fields))
        self._engine = model if isinstance(model, InferEngine) else load_engine(model, **given)
        info, labels = self._engine.info, self._engine.info.labels or []
        if info.task not in ("classify", None):
            self.close()
            raise LoadError(f"cannot load {info.model} as a reward model: it is not a sequence classifier")
        if options.label is not None and options.label not in labels:
            self.close()
            raise InvalidRequestError(unknown_name("label", options.label, labels))
        self._label = -1 if options.label is None else labels.index(options.label)

    def __call__(self, request: InferRequest | str, text: str) -> float:
        return self.measure(InferRequest([_said("user", request)]) if isinstance(request, str) else request, text)[0]

    def fingerprint(self) -> dict[str, Any]:
        """All that decides its rewards, as an engine's does."""
        return self._engine.fingerprint() | self._options.model_dump()

    def measure(self, request: InferRequest, text: str) -> tuple[float, int]:
        """The reward, and how many tokens were read."""
        return self._reward(*self._engine.pool("classify", **self._arguments(request, text)))

    async def measure_async(self, request: InferRequest, text: str) -> tuple[float, int]:
        return self._reward(*await self._engine.pool_async("classify", **self._arguments(request, text)))

    def close(self) -> None:
        """An engine that it was given stays open."""
        if self._owns_engine:
            self._engine.close()

    def _arguments(self, request: InferRequest, text: str) -> dict[str, Any]:
        if request.images:
            name = self._engine.info.model
            raise UnsupportedError(f"the reward model {name} reads no images; score with a judge or a function")
        messages, text = conversation(request, text)
        whole: Any = [*messages, _said("assistant", text)]
        if self._engine.model_text is not None and not self._engine.preparer.chat_template:
            whole = "\n\n".join(message["content"] for message in messages), text
        options = {"truncate": self._options.truncate, "cache_salt": request.cache_salt}
        return {"inputs": [whole], "return_exceptions": True, **options}

    def _reward(self, result: Pooled | Exception) -> tuple[float, int]:
        if isinstance(result, Exception):
            raise result
        logits, label = result.values.tolist(), self._label
        if len(logits) == 1:
            if not self._options.sigmoid:
                return logits[0], result.prompt_tokens
            logits, label = [0.0, *logits], 1
        weights = [math.exp(logit - max(logits)) for logit in logits]
        return weights[label] / math.fsum(weights), result.prompt_tokens


def conversation(request: InferRequest, text: str) -> tuple[list[dict[str, Any]], str]:
    """What was asked, and the whole answer, of which the request may hold the start."""
    if request.prompt_token_ids is not None:
        raise InvalidRequestError("scoring an answer needs the prompt as text or messages, not as ids")
    if request.messages is None:
        return [_said("user", request.prompt or "")], text
    messages = [{**message, "content": _text_of(message["content"])} for message in request.messages]
    return (messages[:-1], messages[-1]["content"] + text) if request.continue_final_message else (messages, text)


def _text_of(content: str | list[dict[str, str]]) -> str:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)


def _said(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}
