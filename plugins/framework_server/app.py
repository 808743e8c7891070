"""The routes."""

import functools
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Route

from framework import BaseInferEngine, EngineStats, InferError, UnsupportedError
from framework.bodies import Fields
from framework_server import descriptions, tokens
from framework_server.apis.chat import ChatHandler
from framework_server.apis.completions import CompletionHandler
from framework_server.apis.messages import MessagesHandler, count_tokens
from framework_server.apis.pooling import ClassifyHandler, EmbeddingsHandler, RerankHandler
from framework_server.apis.responses import ResponsesHandler, count_input_tokens
from framework_server.apis.sglang import SGLangHandler
from framework_server.apis.tgi import TGIHandler
from framework_server.exchange import Api, ApiChoice, BodyRoute
from framework_server.failures import (
    HttpError,
    as_http_error,
    error_format_for,
    error_response,
    openai_error,
    tgi_error,
)
from framework_server.guard import Guard, route_path
from framework_server.handler import RequestContext
from framework_server.options import ServerOptions
from framework_server.receiving import parse_body, read_body
from framework_server.service import Service
from framework_server.training_routes import add_training_routes
from framework_server.wire import json_response, sliced_json_response

_LARGEST_ABORT = 4096  # bytes


def _tgi(route: str) -> Api:
    return Api(functools.partial(TGIHandler, route=route), tgi_error)


def _tokenizing(action: Callable[[Fields, RequestContext], Any]) -> ApiChoice:
    def read(fields: Fields, context: RequestContext) -> Any:
        if context.model.vocabulary is None:
            raise HttpError(501, "the engine behind this server has no tokenizer")
        return action(fields, context)

    return lambda _: Api(read)


_BODY_ROUTES: dict[str, ApiChoice] = {
    "/v1/chat/completions": lambda _: Api(ChatHandler),
    "/v1/completions": lambda _: Api(CompletionHandler),
    "/v1/responses": lambda _: Api(ResponsesHandler),
    "/v1/messages": lambda _: Api(MessagesHandler),
    "/v1/embeddings": lambda _: Api(EmbeddingsHandler),
    "/v1/rerank": lambda _: Api(RerankHandler),
    "/classify": lambda _: Api(ClassifyHandler),
    "/generate": lambda body: _tgi("/generate") if "inputs" in body else Api(SGLangHandler, openai_error),
    "/generate_stream": lambda _: _tgi("/generate_stream"),
    "/": lambda _: _tgi("/"),
    "/v1/responses/input_tokens": _tokenizing(count_input_tokens),
    "/v1/messages/count_tokens": _tokenizing(count_tokens),
    "/tokenize": _tokenizing(tokens.tokenize),
    "/detokenize": _tokenizing(tokens.detokenize),
}


def build_app(engine: BaseInferEngine, options: ServerOptions) -> FastAPI:
    app = FastAPI(title="framework-infer", version=version("framework-infer"), openapi_url=None, redirect_slashes=False)
    app.state.service = service = Service(engine, options)
    app.router.routes += [
        Route(path, BodyRoute(service, path, choice), methods=["POST"]) for path, choice in _BODY_ROUTES.items()
    ]
    _add_descriptions(app, service)
    _add_stored_responses(app, service)
    _add_controls(app, service)
    _add_monitoring(app, service)
    if options.enable_training_routes:
        add_training_routes(app, service)
    for kind in (InferError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _explain)
    app.add_middleware(Guard, options=options)
    if options.allowed_origins:  # outside the guard, since a browser's preflight carries no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.allowed_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
        )
    return app


async def _explain(request: Request, cause: Exception) -> Response:
    path = route_path(request.scope)
    if isinstance(cause, HTTPException):
        error = HttpError(cause.status_code, f"there is no route {request.method} {path!r:.200}")
    elif isinstance(cause, ClientDisconnect):
        error = HttpError(400, "the body broke off")
    else:
        error = as_http_error(cause)
    return error_response(error, error_format_for(path))


def _add_descriptions(app: FastAPI, service: Service) -> None:
    def add(body: Any, *paths: str) -> None:
        async def describe() -> Response:
            return json_response(body)

        for path in paths:
            app.get(path)(describe)

    model = service.model
    add({"version": app.version}, "/version")
    add(descriptions.sglang_model(model), "/model_info", "/get_model_info")
    add(descriptions.sglang_server(model, app.version), "/server_info", "/get_server_info")
    add(descriptions.tgi_info(model, app.version), "/info")

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": descriptions.model_cards(model)})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        name = model.adapter_for(name) or model.name
        return json_response(next(card for card in descriptions.model_cards(model) if card["id"] == name))


def _add_stored_responses(app: FastAPI, service: Service) -> None:
    @app.get("/v1/responses/{response_id}")
    async def retrieve(response_id: str, request: Request) -> Response:
        if request.query_params.get("stream", "false") != "false":
            raise UnsupportedError("a stored response cannot be streamed again")
        return sliced_json_response(service.store.body(response_id))

    @app.delete("/v1/responses/{response_id}")
    async def delete(response_id: str) -> Response:
        service.store.delete(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})


def _add_controls(app: FastAPI, service: Service) -> None:
    async def flush() -> None:
        try:
            await run_in_threadpool(service.engine.flush_cache)
        except UnsupportedError as error:
            raise HttpError(501, str(error)) from None

    @app.api_route("/flush_cache", methods=["GET", "POST"])
    async def flush_cache() -> Response:
        await flush()
        return PlainTextResponse("Cache flushed.\n")

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        await flush()
        return json_response({"success": True})

    @app.post("/abort_request")
    async def abort_request(request: Request) -> Response:
        # It takes no place in the queue, since it is how a client makes room in a full one.
        fields = parse_body(await read_body(request, None, _LARGEST_ABORT))
        rid, everything = fields.get("rid", str), fields.get("abort_all", bool)
        fields.finish()
        for call in service.abortable:
            if everything or call.rid == rid:
                call.work.interrupt()
        return Response()


def _add_monitoring(app: FastAPI, service: Service) -> None:
    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        problem = await service.health.problem()
        return json_response({"status": problem or "ok"}, 503 if problem else 200)

    @app.get("/health_generate")
    async def health_generate() -> Response:
        return await health() if await service.health.can_generate() else json_response({"status": "no answer"}, 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        healthy, stats = await service.health.problem() is None, await service.health.stats()
        known = stats if isinstance(stats, EngineStats) else None
        text = service.metrics.render(queued=service.traffic.choices, healthy=healthy, stats=known)
        return Response(text, media_type=CONTENT_TYPE_LATEST)
