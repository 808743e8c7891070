"""A transformers sequence classifier as a reward model."""

import os
import threading
from typing import Any

from framework import InferRequest, InvalidRequestError, UnsupportedError
from framework.backend import (
    Checkpoint,
    ControlTokens,
    EngineOptions,
    LocalOptions,
    ModelOrigin,
    explain_failures,
    load_pretrained,
    unknown_name,
)


class _Options(LocalOptions):
    label: str | None = None
    sigmoid: bool = False
    truncate: bool = False


_NAMES = _Options.model_fields.keys() - EngineOptions.model_fields.keys()  # it does not generate


class RewardModel:
    """The reward is the logit where there is one label, and otherwise the probability of `label`, by default the last.

    Answers are scored one at a time, so that a reward does not depend on its neighbours.
    """

    def __init__(self, model: str | os.PathLike[str], /, **given: Any) -> None:
        import torch
        from transformers import AutoModelForSequenceClassification

        for name in given.keys() - _NAMES:
            raise InvalidRequestError(unknown_name("reward model option", name, _NAMES))
        options = self._options = _Options(**given)
        self._origin = ModelOrigin(model)
        checkpoint = Checkpoint(model, options)
        device = options.device if options.device != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
        dtype = "float32" if options.dtype == "auto" and device == "cpu" else options.dtype
        with explain_failures(checkpoint.name):
            loaded = load_pretrained(checkpoint, AutoModelForSequenceClassification, dtype=dtype)
            self._model = loaded.to(device).eval()
        self._tokenizer = checkpoint.tokenizer()
        self._controls = ControlTokens(self._tokenizer, [str(self._tokenizer.chat_template)])
        labels = {str(name): index for index, name in sorted(loaded.config.id2label.items())}
        if options.label is not None and options.label not in labels:
            raise InvalidRequestError(unknown_name("label", options.label, labels))
        self._label = -1 if options.label is None else labels[options.label]
        positions = getattr(loaded.config, "max_position_embeddings", None) or self._tokenizer.model_max_length
        self._limit = options.max_model_len or min(positions, self._tokenizer.model_max_length)
        self._name, self._revision = checkpoint.name, checkpoint.revision
        self._lock = threading.Lock()

    def __call__(self, request: InferRequest | str, text: str) -> float:
        return self.measure(InferRequest([_said("user", request)]) if isinstance(request, str) else request, text)[0]

    def fingerprint(self) -> dict[str, Any]:
        """All that decides its rewards, as an engine's does."""
        settings = self._options.model_dump(include={"label", "sigmoid", "truncate", "max_model_len"})
        weights = self._origin.weights() or f"{self._name}@{self._revision}"
        return {"weights": weights, "dtype": str(self._model.dtype), **settings}

    def measure(self, request: InferRequest, text: str) -> tuple[float, int]:
        """The reward, and how many tokens were read."""
        import torch

        if request.images:
            raise UnsupportedError(f"the reward model {self._name} reads no images; score with a judge or a function")
        with self._lock, torch.inference_mode():
            inputs = self._encode(request, text)
            if (length := inputs["input_ids"].shape[1]) > self._limit:
                raise InvalidRequestError(
                    f"the prompt and answer have {length} tokens, but {self._name} reads {self._limit}; "
                    "its option truncate cuts them"
                )
            logits = self._model(**inputs.to(self._model.device)).logits[0].double()
        if len(logits) > 1:
            return float(logits.softmax(0)[self._label]), length
        return float(logits.sigmoid() if self._options.sigmoid else logits), length

    def _encode(self, request: InferRequest, text: str) -> Any:
        cut = {"truncation": True, "max_length": self._limit} if self._options.truncate else {"verbose": False}
        messages, text = conversation(request, text)
        if self._tokenizer.chat_template:
            return self._encode_chat([*messages, _said("assistant", text)])
        question = "\n\n".join(message["content"] for message in messages)
        return self._tokenizer([question], [text], return_tensors="pt", split_special_tokens=True, **cut)

    def _encode_chat(self, messages: list[dict[str, Any]]) -> Any:
        """The answer is under judgement, so it may no more write a turn than a user may."""
        from transformers import BatchEncoding

        escaped = [self._controls.escape(each, keep_tags=each["role"] in ("system", "assistant")) for each in messages]
        ids = self._controls.encode(self._tokenizer.apply_chat_template(escaped, tokenize=False))
        if self._options.truncate:
            ids = ids[-self._limit :] if self._tokenizer.truncation_side == "left" else ids[: self._limit]
        return BatchEncoding({"input_ids": [ids], "attention_mask": [[1] * len(ids)]}, tensor_type="pt")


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
