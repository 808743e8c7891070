"""/v1/embeddings as OpenAI has it, and /v1/rerank and /classify as vLLM has them."""

import base64
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from framework import InferRequest, InvalidRequestError, Pooled, UnsupportedError
from framework.bodies import Fields, checked, read_cache_salt, read_conversation
from framework_server.handler import RequestContext

_FLOAT_BYTES = 20
_ITEM_BYTES = 128
_USUAL_WIDTH = 4096  # for an engine that does not report it
_TokenIds = Annotated[list[int], Field(fail_fast=True)]
_Pair = Annotated[list[str], Field(min_length=2, max_length=2, fail_fast=True)]
_Count = Annotated[int, Field(ge=1)]
_TopN = Annotated[int, Field(ge=0)]


class PoolingHandler(ABC):
    """For one request, which is one call of the engine's `pool`. It is built off the event loop."""

    task: ClassVar[Literal["embed", "classify", "rerank"]]

    def __init__(self, fields: Fields, context: RequestContext) -> None:
        self._model = model = context.model
        self._adapter = model.adapter_for(fields.get("model", str))
        fields.allow("user")
        fields.refuse_unless({"truncate_prompt_tokens": (-1, model.context), "priority": (0,)})
        self.options: dict[str, Any] = {"truncate": "truncate_prompt_tokens" in fields, **read_cache_salt(fields)}
        self.inputs = self._read(fields, context)
        fields.finish()
        if self.reply_bytes > (limit := model.options.max_reply_bytes):
            raise InvalidRequestError(
                f"the reply could have {self.reply_bytes} bytes, and --max-reply-bytes is {limit}; send fewer inputs"
            )

    @property
    def reply_bytes(self) -> int:
        info = self._model.info
        width = info.embedding_size or len(info.labels or ()) or _USUAL_WIDTH
        rows = (self._model.context or _USUAL_WIDTH) if info.task == "token_classify" else 1
        return len(self.inputs) * (_ITEM_BYTES + _FLOAT_BYTES * rows * (self.options.get("dimensions") or width))

    def response_body(self, results: Sequence[Pooled]) -> dict[str, Any]:
        tokens = sum(each.prompt_tokens for each in results)
        return {
            "id": f"{self.task}-{uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": self._adapter or self._model.name,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            **self._results(results),
        }

    @abstractmethod
    def _read(self, fields: Fields, context: RequestContext) -> list[Any]: ...

    @abstractmethod
    def _results(self, results: Sequence[Pooled]) -> dict[str, Any]: ...

    def _read_inputs(self, fields: Fields, context: RequestContext) -> list[Any]:
        if "messages" in fields:
            request = InferRequest(**read_conversation(fields, context.policy), adapter=self._adapter)
            self._model.check_text_size(request)
            return [request]
        fields.refuse_unless({"add_special_tokens": (True,)})
        given = fields.require("input", str | list[Any])
        items = self._counted(
            "input", [given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given
        )
        return [self._input(f"input.{index}", each) for index, each in enumerate(items)]

    def _input(self, name: str, value: Any) -> Any:
        if isinstance(value, str):
            self._model.check_text_size(value)
            return InferRequest(prompt=value, adapter=self._adapter) if self._adapter and value else value
        if isinstance(value, list) and value and isinstance(value[0], str):
            return self._pair(*checked(name, value, _Pair))
        return InferRequest(prompt_token_ids=checked(name, value, _TokenIds), adapter=self._adapter)

    def _pair(self, first: str, second: str) -> tuple[str, str]:
        if self._adapter:
            raise UnsupportedError("a pair of texts cannot go with an adapter")
        self._model.check_text_size(first)
        self._model.check_text_size(second)
        return first, second

    def _counted(self, name: str, items: list[Any]) -> list[Any]:
        limit = self._model.options.max_queue
        if not 0 < len(items) <= limit:
            raise InvalidRequestError(f"{name} must have from 1 to {limit} items (--max-queue), not {len(items)}")
        return items


class EmbeddingsHandler(PoolingHandler):
    task = "embed"

    def _read(self, fields: Fields, context: RequestContext) -> list[Any]:
        self._in_base64 = fields.get("encoding_format", Literal["float", "base64"]) == "base64"
        self.options["dimensions"] = fields.get("dimensions", _Count)
        self.options["normalize"] = fields.get("use_activation", bool)  # vLLM's name
        self.options |= {name: fields.get(name, str) for name in ("prompt_name", "prompt")}
        inputs = self._read_inputs(fields, context)
        _limit_repeats("prompt", self.options["prompt"] or "", len(inputs), context)
        return inputs

    def _results(self, results: Sequence[Pooled]) -> dict[str, Any]:
        def written(values: Any) -> Any:
            return base64.b64encode(values.astype("<f4").tobytes()).decode() if self._in_base64 else values.tolist()

        return {
            "data": [
                {"object": "embedding", "index": index, "embedding": written(values), "prompt_tokens": tokens}
                for index, (values, tokens, _) in enumerate(results)
            ]
        }


class ClassifyHandler(PoolingHandler):
    task = "classify"

    def _read(self, fields: Fields, context: RequestContext) -> list[Any]:
        self._as_probabilities = fields.get("use_activation", bool, True)
        return self._read_inputs(fields, context)

    def _results(self, results: Sequence[Pooled]) -> dict[str, Any]:
        return {"data": [{"index": index, **self._result(each)} for index, each in enumerate(results)]}

    def _result(self, result: Pooled) -> dict[str, Any]:
        import numpy as np

        logits, labels = result.values.astype(np.float64), self._model.info.labels
        values = logits
        if self._as_probabilities:
            is_alone = logits.shape[-1] == 1 or self._model.info.multi_label  # so a sigmoid, and not a softmax
            total = np.logaddexp(logits, 0) if is_alone else np.logaddexp.reduce(logits, axis=-1, keepdims=True)
            values = np.exp(logits - total)
        return {
            "label": np.array(labels)[logits.argmax(-1)].tolist() if labels else None,
            "probs": values.tolist(),
            "num_classes": logits.shape[-1],
            "prompt_tokens": result.prompt_tokens,
        }


class RerankHandler(PoolingHandler):
    task = "rerank"

    def _read(self, fields: Fields, context: RequestContext) -> list[Any]:
        query, documents = fields.require("query", str), self._counted("documents", fields.require("documents", list))
        self._top_n = fields.get("top_n", _TopN) or None  # vLLM's 0 is all
        self._returns_documents = fields.get("return_documents", bool, True)
        _limit_repeats("query", query, len(documents), context)
        texts = (each["text"] if isinstance(each, dict) and each.keys() == {"text"} else each for each in documents)
        return [self._pair(query, checked(f"documents.{index}", text, str)) for index, text in enumerate(texts)]

    @property
    def reply_bytes(self) -> int:
        return sum(_ITEM_BYTES + self._returns_documents * len(document) for _, document in self.inputs)

    def _results(self, results: Sequence[Pooled]) -> dict[str, Any]:
        ranked = sorted(enumerate(results), key=lambda each: -each[1].values[0])[: self._top_n]
        return {
            "results": [
                {"index": index, "relevance_score": float(values[0]), "prompt_tokens": tokens}
                | ({"document": {"text": self.inputs[index][1]}} if self._returns_documents else {})
                for index, (values, tokens, _) in ranked
            ]
        }


def _limit_repeats(name: str, text: str, count: int, context: RequestContext) -> None:
    """It is tokenised with each input, so a small body could stand for a huge one."""
    context.model.check_text_size(text)
    if len(text) * count > (limit := context.model.options.max_body_bytes):
        raise InvalidRequestError(f"the {name}, once for each of {count} inputs, is above the body's limit of {limit}")
