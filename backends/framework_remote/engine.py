"""Puts a backend together from the transport and a client."""

import asyncio
import contextlib
import dataclasses
import functools
import json
import logging
import os
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, TypeVar

from framework import EngineError, EngineInfo, InvalidRequestError, LoadError, UnsupportedError
from framework.backend import (
    AsyncEngine,
    LoopThread,
    ModelText,
    PauseMode,
    PoolingConfig,
    PoolingInput,
    PreparedRequest,
    RunningRequests,
    SleepLevel,
    adapter_weights,
    check_change,
)
from framework_remote.adapters import Adapters
from framework_remote.clients import (
    anthropic,
    discovery,
    framework_infer,
    llama_cpp,
    openai_chat,
    openai_responses,
    sglang,
    tgi,
    vllm,
)
from framework_remote.clients.base import ServerClient
from framework_remote.endpoint import Endpoint
from framework_remote.inexact import InexactOptions
from framework_remote.model_names import ANY_MODEL, require_model
from framework_remote.model_text import find_model_text
from framework_remote.options import AnthropicOptions, OpenAIOptions, RemoteOptions
from framework_remote.pooling import RemotePooling
from framework_remote.relay.structured import adapt_request
from framework_remote.server_info import OWN_KIND, ServerInfo
from framework_remote.training_routes import TrainingRoutes
from framework_remote.transport import Transport
from framework_remote.uploads import staged
from framework_remote.worker import RemoteWorker, estimated_tokens

logger = logging.getLogger("framework.remote")

Result = TypeVar("Result")

# The servers whose own routes tell token ids.
_ID_CLIENTS: dict[str, Callable[[ServerInfo, ModelText], ServerClient]] = {
    OWN_KIND: framework_infer.FrameworkInferClient,
    "llama.cpp": llama_cpp.LlamaCppClient,
    "sglang": sglang.SGLangClient,
    "tgi": tgi.TGIClient,
    "vllm": vllm.VLLMClient,
}
_POOLING_INFO = ("task", "labels", "multi_label", "embedding_size", "prompts")
_SAMPLE = "Seven quick foxes, 1234 caf\u00e9s and \u6771\u4eac!"


class RemoteEngine(AsyncEngine):
    def __init__(
        self,
        backend: str,
        model: Any,
        options: RemoteOptions,
        describe: Callable[[str, Endpoint], Awaitable[ServerInfo]],
    ) -> None:
        if not isinstance(model, str | os.PathLike) or not (name := os.fspath(model)):
            raise InvalidRequestError(f"the {backend} backend needs the name of the model that its server runs")
        with LoopThread(f"framework-{backend}") as loop:
            transport = Transport(options, functools.partial(describe, name))
            loop.at_close(transport.aclose)
            server = loop.call(transport.discover)
            if name in ANY_MODEL:
                name = server.model
            elif server.states_model:
                require_model(name, server.model, server.source)
            self._client = client = _choose_client(backend, os.fspath(model), server, options)
            if client.text is not None:
                loop.call(functools.partial(_require_same_tokenizer, transport, client, client.text))
                _ = client.vocabulary  # built here, since it would hold up the loop
            self._adapters = Adapters(transport, server.kind)
            loop.at_close(self._adapters.unload_all)
            self._training = TrainingRoutes(transport) if server.kind == OWN_KIND else None
            self._tokens_per_minute = options.tokens_per_minute
            told: dict[str, Any] = {"server": server.kind}
            told |= {name: server.pooling[name] for name in _POOLING_INFO if name in server.pooling}
            info = EngineInfo(
                backend=backend,
                version=server.version,
                model=name,
                revision=server.revision,
                dtype=server.dtype,
                max_model_len=client.text.context if client.text else server.context,
                **told,
            )
            self._inexact = InexactOptions(backend, refuses=options.on_inexact == "error")
            self._pooling = RemotePooling(loop, transport, server, self._adapters, self._inexact)
            worker = RemoteWorker(transport, client, self._adapters, self._inexact)
            super().__init__(loop, worker, info, client.capabilities, client.text, options)
        logger.info("%s: a %s server at %s", info.model, server.kind, ", ".join(options.urls()))

    def run_pooling(
        self, inputs: list[PoolingInput], config: PoolingConfig, return_exceptions: bool, use_tqdm: bool
    ) -> list[Any]:
        self.require_usable()
        future = self._pooling.start(inputs, config, return_exceptions)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    async def run_pooling_async(
        self, inputs: list[PoolingInput], config: PoolingConfig, return_exceptions: bool
    ) -> list[Any]:
        self.require_usable()
        return await asyncio.wrap_future(self._pooling.start(inputs, config, return_exceptions))

    def check_request(self, request: PreparedRequest) -> None:
        if self.info.task is not None:
            raise UnsupportedError(f"the server's model was trained to {self.info.task}, and cannot generate or score")
        if (rate := self._tokens_per_minute) and (tokens := estimated_tokens(request)) > rate:
            raise InvalidRequestError(f"the prompt and max_tokens come to {tokens}, above tokens_per_minute ({rate:g})")
        self._client.check(request)

    @property
    def adapters(self) -> Mapping[str, str]:
        """Only the server can read their files, so each has its source in place of a digest."""
        return {name: each.source for name, each in self._adapters.loaded.items()}

    def load_adapter(self, name: str, source: Any, *, config: Any = None) -> None:
        """A path is on the server's machine. This project's server also takes an adapter from memory."""
        is_path = isinstance(source, str | os.PathLike)
        if not (name and isinstance(name, str)) or (config is not None if is_path else self._training is None):
            raise InvalidRequestError("on this backend, load_adapter takes a name, and a folder or a hub id")
        drains = name in self._adapters.loaded
        if is_path:
            return self._change(functools.partial(self._adapters.load, name, os.fspath(source)), drains=drains)
        self._call(self._routes("load adapters").require)
        settings, tensors = adapter_weights(source, config)
        with staged(tensors, {"adapter_config": json.dumps(settings, default=sorted)}) as upload:
            self._change(functools.partial(self._adapters.load, name, upload.digest(), upload), drains=drains)

    def unload_adapter(self, name: str) -> None:
        self._change(functools.partial(self._adapters.unload, name))

    @property
    def weight_version(self) -> int | None:
        """The server's, after the last update that this engine made."""
        return self._training.weight_version if self._training else None

    def update_weights(self, weights: Any, *, running: RunningRequests = "finish") -> int:
        """A path is on the server's machine. Anything else is uploaded."""
        check_change(running=running)
        routes = self._routes("update its weights")
        self._call(routes.require)
        body = contextlib.nullcontext({"path": os.fspath(weights)}) if isinstance(weights, str | os.PathLike) else None
        with body or staged(weights) as sent:
            return self._change(functools.partial(routes.update_weights, sent, running), drains=running == "finish")

    def pause(self, mode: PauseMode = "keep") -> None:
        check_change(mode=mode)
        self._change(functools.partial(self._routes("pause").post, "pause", mode=mode), drains=mode == "wait")

    def resume(self) -> None:
        self._call(functools.partial(self._routes("pause").post, "resume"))

    def sleep(self, level: SleepLevel = 1) -> None:
        check_change(level=level)
        self._change(functools.partial(self._routes("sleep").post, "sleep", level=level))

    def wake(self) -> None:
        self._change(functools.partial(self._routes("sleep").post, "wake_up"), drains=False)

    @property
    def is_paused(self) -> bool:
        return bool(self._training and self._call(functools.partial(self._training.is_in_state, "is_paused")))

    @property
    def is_sleeping(self) -> bool:
        return bool(self._training and self._call(functools.partial(self._training.is_in_state, "is_sleeping")))

    def _routes(self, purpose: str) -> TrainingRoutes:
        if self._training is None:
            raise UnsupportedError(
                f"the {self.info.backend} backend cannot {purpose} on a {self._client.server.kind} server"
            )
        return self._training

    def _call(self, work: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
        self.require_usable()
        return self._loop.call(work)

    def _change(self, work: Callable[[], Awaitable[Result]], *, drains: bool = True) -> Result:
        """A paused server holds this engine's earlier requests, so waiting for them would never end."""
        return self.between_requests(work, drains=drains and not self.is_paused)

    def adapt_request(self, request: PreparedRequest) -> PreparedRequest:
        if request.cache_salt and not self._client.isolates_cache:
            self._inexact.report("cache_salt", "the server has no way to keep its prefix cache apart")
            request = dataclasses.replace(request, inexact=(*request.inexact, "cache_salt"))
        return (
            request
            if self._client.follows_contract
            else adapt_request(request, self.capabilities, needs_properties=self._client.server.kind == "tgi")
        )


def _choose_client(backend: str, model: str, server: ServerInfo, options: RemoteOptions) -> ServerClient:
    api = options.api if isinstance(options, OpenAIOptions) else None
    if backend == "anthropic" or api == "responses":
        _require_no_tokenizer(options)
        return anthropic.AnthropicClient(server) if backend == "anthropic" else openai_responses.ResponsesClient(server)
    id_client = _ID_CLIENTS.get(server.kind) if server.answers_in_ids else None
    text = None
    if options.tokenizer is not False and (id_client or options.tokenizer is not None):
        if not (id_client or openai_chat.takes_ids(server)):
            raise UnsupportedError(f"a {server.kind} server takes no token ids, so a tokenizer cannot be used")
        text = find_model_text(model, server, options, answers_in_ids=id_client is not None)
    if id_client and text:
        return id_client(server, text)
    if backend != "openai":
        raise LoadError(f"the {backend} backend needs the model's tokenizer; pass its hub id or folder as tokenizer=")
    for name in ("revision", "max_model_len", "trust_remote_code"):
        if text is None and getattr(options, name):
            raise InvalidRequestError(f"{name} needs a tokenizer; load the engine with tokenizer=")
    return openai_chat.OpenAIChatClient(server, text, may_use_responses=api == "auto")


def _require_no_tokenizer(options: RemoteOptions) -> None:
    for name in ("tokenizer", "revision", "max_model_len", "trust_remote_code"):
        if getattr(options, name) not in (None, False):
            raise InvalidRequestError(f"{name} cannot go with an API that takes only messages")


async def _require_same_tokenizer(transport: Transport, client: ServerClient, text: ModelText) -> None:
    token_ids = text.tokenizer.encode(_SAMPLE, add_special_tokens=False)
    try:
        shared = await transport.run(lambda endpoint: client.shares_tokenizer(endpoint, _SAMPLE, token_ids))
    except (EngineError, InvalidRequestError) as error:
        raise LoadError(f"the server does not answer as a {client.server.kind} server does: {error}") from None
    if not shared:
        raise LoadError(
            f"the server runs {client.server.model!r:.200}, which has another tokenizer than the one loaded here; "
            "name that model, or pass its hub id or folder as tokenizer="
        )


def openai_engine(model: Any, /, **given: Any) -> RemoteEngine:
    options = OpenAIOptions(**given)
    return RemoteEngine("openai", model, options, functools.partial(discovery.describe, options.server))


def anthropic_engine(model: Any, /, **given: Any) -> RemoteEngine:
    return RemoteEngine("anthropic", model, AnthropicOptions(**given), anthropic.describe)


def vllm_engine(model: Any, /, **given: Any) -> RemoteEngine:
    return RemoteEngine("vllm", model, RemoteOptions(**given), vllm.describe)


def sglang_engine(model: Any, /, **given: Any) -> RemoteEngine:
    return RemoteEngine("sglang", model, RemoteOptions(**given), sglang.describe)


def tgi_engine(model: Any, /, **given: Any) -> RemoteEngine:
    return RemoteEngine("tgi", model, RemoteOptions(**given), tgi.describe)
