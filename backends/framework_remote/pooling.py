"""Embeddings, classifiers and rerankers on a server. The server tokenises and pools, so inputs go as they are."""

import asyncio
import base64
import concurrent.futures
import contextlib
import functools
import hashlib
import itertools
import json
import math
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from framework import EngineError, InferError, InferRequest, InvalidRequestError, Pooled, UnsupportedError
from framework.backend import LoopThread, PoolingConfig, PoolingInput
from framework_remote.adapters import Adapters
from framework_remote.endpoint import Endpoint
from framework_remote.inexact import InexactOptions
from framework_remote.server_info import OWN_KIND, ServerInfo
from framework_remote.transport import Transport

_BATCH_INPUTS = 32
_BATCH_CHARACTERS = 200_000
_CHARACTERS_PER_TOKEN = 4  # for the rate limit
_LIKE_VLLM = (OWN_KIND, "vllm")
_REFUSALS = {
    "anthropic": "it has no such route",
    "tgi": "it has no such route",
    "ollama": "it cuts an overlong input without a word",
}

_Results: TypeAlias = list[Pooled | InferError]


class _Input(NamedTuple):
    number: int
    shared: dict[str, Any]  # the fields of its body; inputs go together only where these are equal
    item: Any  # its entry in the body's list; None for a conversation, which goes alone
    size: int


class RemotePooling:
    def __init__(
        self, loop: LoopThread, transport: Transport, server: ServerInfo, adapters: Adapters, inexact: InexactOptions
    ) -> None:
        self._loop = loop
        self._transport = transport
        self._server = server
        self._adapters = adapters
        self._inexact = inexact

    def start(
        self, values: Sequence[PoolingInput], config: PoolingConfig, return_exceptions: bool
    ) -> concurrent.futures.Future[_Results]:
        """Cancelling the future hangs up."""
        options, inputs = self._options(config), []
        results: dict[int, Pooled | InferError] = {}
        for number, value in enumerate(values):
            try:
                inputs.append(self._input(number, value, config, options))
            except (InvalidRequestError, UnsupportedError) as error:
                if not return_exceptions:
                    raise type(error)(f"input {number}: {error}") from None
                results[number] = error

        async def run() -> _Results:
            async with asyncio.TaskGroup() as group:
                for batch in _batches(inputs):
                    group.create_task(self._send(batch, config, results))
            ordered = [results[number] for number in range(len(values))]
            for number, each in enumerate(ordered):
                if isinstance(each, InvalidRequestError | UnsupportedError) and not return_exceptions:
                    raise type(each)(f"input {number}: {each}")
            return ordered

        return _on_loop(self._loop, run)

    def _options(self, config: PoolingConfig) -> dict[str, Any]:
        kind = self._server.kind
        if kind in _REFUSALS:
            raise UnsupportedError(f"a {kind} server cannot {config.task} here: {_REFUSALS[kind]}")
        lacks = {
            "classify": config.task == "classify" and kind not in _LIKE_VLLM,
            "truncate": config.truncate and kind not in _LIKE_VLLM,
            "take normalize": config.normalize is not None and kind not in _LIKE_VLLM,
            "take prompt_name; give its text as prompt": config.prompt_name is not None and kind != OWN_KIND,
        }
        for what in itertools.compress(lacks, lacks.values()):
            raise UnsupportedError(f"a {kind} server cannot {what}")
        return {
            "encoding_format": ("base64" if kind in (*_LIKE_VLLM, "openai") else "float")
            if config.task == "embed"
            else None,
            "dimensions": config.dimensions,
            "use_activation": False if config.task == "classify" else config.normalize,
            "truncate_prompt_tokens": -1 if config.truncate else None,
            "return_documents": False if config.task == "rerank" and kind == OWN_KIND else None,
            **({"prompt_name": config.prompt_name, "prompt": config.prompt} if kind == OWN_KIND else {}),
        }

    def _input(self, number: int, value: Any, config: PoolingConfig, options: dict[str, Any]) -> _Input:
        kind, shared, salt = self._server.kind, {"model": self._server.model, **options}, config.cache_salt
        item: Any = None
        if isinstance(value, list | tuple) and len(value) == 2 and all(isinstance(each, str) for each in value):
            if config.task == "rerank":
                shared["query"], item = value
            elif kind == OWN_KIND:
                item = list(value)
            else:
                raise UnsupportedError(f"a {kind} server takes pairs only to rerank")
        elif config.task == "rerank":
            raise InvalidRequestError("a reranker reads pairs of texts: a query and a document")
        else:
            request = _as_request(value)
            item, salt = request.prompt or request.prompt_token_ids, request.cache_salt or salt
            shared["model"] = self._adapters.served_name(request.adapter) or shared["model"]
            if request.messages is not None:
                if kind not in _LIKE_VLLM:
                    raise UnsupportedError(f"a {kind} server cannot {config.task} a conversation")
                fields = {"messages", "tools", "continue_final_message", "chat_template_kwargs", "reasoning_effort"}
                shared |= request.model_dump(include=fields, exclude_defaults=True)
            elif not item:
                raise InvalidRequestError("the input is empty")
            if config.prompt and kind != OWN_KIND:
                if not isinstance(item, str):
                    raise InvalidRequestError("prompt applies only to single texts")
                item = config.prompt + item
        if salt and kind in _LIKE_VLLM:
            shared["cache_salt"] = hashlib.sha256(salt.encode(errors="surrogatepass")).hexdigest()
        elif salt:
            self._inexact.report("cache_salt", "the server has no way to keep its prefix cache apart")
        try:
            size = len(json.dumps([shared, item], ensure_ascii=False, allow_nan=False).encode())
        except (TypeError, ValueError) as error:
            raise InvalidRequestError(f"the input cannot be sent as JSON: {error}") from None
        return _Input(number, {name: each for name, each in shared.items() if each is not None}, item, size)

    async def _send(self, batch: list[_Input], config: PoolingConfig, results: dict[int, Pooled | InferError]) -> None:
        tokens = sum(each.size for each in batch) // _CHARACTERS_PER_TOKEN
        outcomes: Sequence[Pooled | InferError]
        try:
            outcomes = await self._transport.run(functools.partial(_ask, batch, config), tokens)
        except InferError as error:
            if isinstance(error, InvalidRequestError) and len(batch) > 1:  # halves, until the bad ones stand alone
                await self._send(batch[: len(batch) // 2], config, results)
                return await self._send(batch[len(batch) // 2 :], config, results)
            outcomes = [error] * len(batch)
        results.update(zip((each.number for each in batch), outcomes, strict=True))


def _as_request(value: Any) -> InferRequest:
    if isinstance(value, str):
        return InferRequest(prompt=value)
    request = InferRequest(value) if isinstance(value, list | tuple) else InferRequest.snapshot(value)
    if request.images or request.prompt_embeds is not None:
        raise UnsupportedError("embedding models and classifiers read no images or prompt_embeds here")
    return request


def _batches(inputs: Sequence[_Input]) -> Iterator[list[_Input]]:
    batch: list[_Input] = []
    for each in inputs:
        is_alike = (
            batch and each.item is not None and (each.shared, type(each.item)) == (batch[0].shared, type(batch[0].item))
        )
        is_full = len(batch) == _BATCH_INPUTS or each.size + sum(other.size for other in batch) > _BATCH_CHARACTERS
        if batch and (is_full or not is_alike):
            yield batch
            batch = []
        batch.append(each)
    if batch:
        yield batch


async def _ask(batch: list[_Input], config: PoolingConfig, endpoint: Endpoint) -> list[Pooled]:
    import numpy as np

    url, items, entries, field = {
        "embed": (f"{endpoint.api}/embeddings", "input", "data", "embedding"),
        "classify": (f"{endpoint.root}/classify", "input", "data", "probs"),
        "rerank": (f"{endpoint.api}/rerank", "documents", "results", "relevance_score"),
    }[config.task]
    body = batch[0].shared | ({} if batch[0].item is None else {items: [each.item for each in batch]})
    async with contextlib.aclosing(endpoint.replies(url, body, stream=False)) as replies:
        reply = await anext(replies)
    if isinstance(reply, list):  # SGLang's reranker
        reply, field = {entries: reply}, "score"
    ordered = sorted(reply[entries], key=lambda entry: entry["index"])
    if [entry["index"] for entry in ordered] != list(range(len(batch))):
        raise EngineError(f"{endpoint.url} did not give one result for each of {len(batch)} inputs")
    usage, results = reply.get("usage") or {}, []
    total = int(usage.get("prompt_tokens") or usage.get("total_tokens") or 0)
    for index, entry in enumerate(ordered):
        given = np.frombuffer(base64.b64decode(entry[field]), "<f4") if isinstance(entry[field], str) else entry[field]
        values = np.array(given, np.float32, ndmin=1)
        if not (values.size and np.isfinite(values).all()):
            raise EngineError(f"{endpoint.url} gave values that are missing, NaN or infinite")
        if config.dimensions not in (None, len(values)):
            raise UnsupportedError(f"{endpoint.url} ignored dimensions, and gave {len(values)} numbers")
        is_shares = len(values) > 1 and values.min() >= 0 and math.isclose(values.sum(), 1, abs_tol=1e-6)
        if config.task == "classify" and is_shares and "prompt_tokens" not in entry:
            raise UnsupportedError(f"{endpoint.url} gave probabilities for logits; it is too old for use_activation")
        # Most servers count only the whole request's tokens, which are then shared out.
        results.append(Pooled(values, int(entry.get("prompt_tokens", (total + index) // len(batch)))))
    return results


def _on_loop(
    loop: LoopThread, work: Callable[[], Coroutine[Any, Any, _Results]]
) -> concurrent.futures.Future[_Results]:
    future: concurrent.futures.Future[_Results] = concurrent.futures.Future()

    def settle(task: asyncio.Task[_Results]) -> None:
        error = EngineError("the engine is closed") if task.cancelled() else task.exception()
        if future.set_running_or_notify_cancel():
            future.set_exception(error) if error else future.set_result(task.result())

    def begin() -> None:
        def cancel(_: object) -> None:
            with contextlib.suppress(EngineError):  # closing cancels it too
                loop.soon(task.cancel)

        (task := loop.spawn(work())).add_done_callback(settle)
        future.add_done_callback(cancel)

    loop.refuse_own_thread()
    loop.soon(begin)
    return future
