"""The routes by which a trainer steers the engine. Those that vLLM has keep its paths and fields."""

import contextlib
import functools
import json
from collections.abc import Callable, Collection
from typing import Any

import anyio
from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse

from framework import InvalidRequestError, LoadError, UnsupportedError
from framework.backend import one_line, unknown_name
from framework.bodies import Fields
from framework_server import weight_files
from framework_server.failures import HttpError
from framework_server.receiving import body_parts, parse_body, read_body
from framework_server.service import Service
from framework_server.wire import json_response

_LARGEST_BODY = 1 << 16  # bytes of JSON
_LONGEST_NAME = 256
_BOOLEANS = ("false", "true")
_RUNNING = ("finish", "recompute", "keep")


def add_training_routes(app: FastAPI, service: Service) -> None:
    _add_pause(app, service)
    _add_sleep(app, service)
    _add_weights(app, service)
    _add_adapters(app, service)


async def _on_thread(change: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Outside the shared pool: changes that wait for requests must not take the thread that `resume` needs."""
    try:
        work = functools.partial(change, *arguments, **keywords)
        return await anyio.to_thread.run_sync(work, limiter=anyio.CapacityLimiter(1))
    except LoadError as error:  # a fault of the files, which a client should not send again
        raise HttpError(400, one_line(error)) from None


def _query(request: Request, **allowed: Collection[str] | None) -> dict[str, str]:
    """None allows any value."""
    for name, value in request.query_params.multi_items():
        if name not in allowed:
            raise InvalidRequestError(unknown_name("query parameter", name[:200], allowed))
        if (values := allowed[name]) is not None and value.lower() not in values:
            raise InvalidRequestError(unknown_name(name, value[:200], values))
    return {name: value.lower() if allowed[name] else value for name, value in request.query_params.items()}


async def _json_fields(request: Request) -> Fields:
    return parse_body(await read_body(request, None, _LARGEST_BODY))


async def _refuse_fields(request: Request) -> None:
    """Passing over a `mode` in the body would abort the requests that the caller meant to keep."""
    body = b""
    async for part in body_parts(request):
        if (body := body + part.strip()) not in (b"", b"{", b"{}"):
            raise InvalidRequestError("this route takes its settings in the query, and no body")


def _add_pause(app: FastAPI, service: Service) -> None:
    @app.post("/pause")
    async def pause(request: Request) -> Response:
        # `clear_cache` has nothing to do: an update clears the cache, and without one it stays right.
        query = _query(
            request, mode=("abort", "wait", "keep"), wait_for_inflight_requests=_BOOLEANS, clear_cache=_BOOLEANS
        )
        await _refuse_fields(request)
        waits = query.get("wait_for_inflight_requests") == "true"
        await _on_thread(service.engine.pause, "wait" if waits else query.get("mode", "abort"))
        return json_response({"status": "paused"})

    @app.post("/resume")
    async def resume() -> Response:
        await _on_thread(service.engine.resume)
        return json_response({"status": "resumed"})

    @app.get("/is_paused")
    async def is_paused() -> Response:
        return json_response({"is_paused": await _on_thread(lambda: service.engine.is_paused)})


def _add_sleep(app: FastAPI, service: Service) -> None:
    @app.post("/sleep")
    async def sleep(request: Request) -> Response:
        level = _query(request, level=("1", "2"), mode=("wait",)).get("level", "1")
        await _refuse_fields(request)
        await _on_thread(service.engine.sleep, int(level))
        return Response()

    @app.post("/wake_up")
    async def wake_up(request: Request) -> Response:
        _query(request, tags=("weights", "kv_cache"))
        # vLLM's clients wake the weights' memory, write to it, and wake the rest. Here an update brings its own.
        if request.query_params.getlist("tags") != ["weights"]:
            await _on_thread(service.engine.wake)
        return Response()

    @app.get("/is_sleeping")
    async def is_sleeping() -> Response:
        return json_response({"is_sleeping": await _on_thread(lambda: service.engine.is_sleeping)})


def _add_weights(app: FastAPI, service: Service) -> None:
    def update(files: Callable[[], list[Any]], running: Any) -> int:
        return service.engine.update_weights(weight_files.read_tensors(files()), running=running)

    @app.post("/update_weights")
    async def update_weights(request: Request) -> Response:
        running = _query(request, running=_RUNNING).get("running", "finish")
        if weight_files.is_upload(request):
            async with weight_files.uploaded(request) as file:
                version = await _on_thread(update, lambda: [file], running)
        else:
            fields = await _json_fields(request)
            if "update_info" in fields:
                raise UnsupportedError("this server has no NCCL transfer; upload a safetensors file, or name a path")
            path = fields.require("path", str)
            fields.finish()
            files = functools.partial(weight_files.checkpoint_files, path, service.options.weights_dirs)
            version = await _on_thread(update, files, running)
        return json_response({"weight_version": version})


def _add_adapters(app: FastAPI, service: Service) -> None:
    engine, model = service.engine, service.model

    def require_free(name: str, replaces: bool) -> None:
        if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()):
            raise InvalidRequestError(f"lora_name must be 1 to {_LONGEST_NAME} printable characters")
        model.require_adapter_name(name)
        if name in model.adapters and not replaces:
            raise InvalidRequestError(f"the adapter {name!r} is loaded already; load_inplace replaces it")

    def load_folder(name: str, path: str) -> None:
        engine.load_adapter(name, weight_files.adapter_folder(path, service.options.weights_dirs))

    def load_upload(name: str, file: Any) -> None:
        config = None
        with contextlib.suppress(KeyError, ValueError, RecursionError):
            config = json.loads(weight_files.read_metadata(file)["adapter_config"])
        if not isinstance(config, dict):
            raise InvalidRequestError("the file's metadata needs adapter_config, the text of adapter_config.json")
        engine.load_adapter(name, weight_files.read_tensors([file]), config=config)

    @app.post("/v1/load_lora_adapter")
    async def load_adapter(request: Request) -> Response:
        if weight_files.is_upload(request):
            query = _query(request, lora_name=None, load_inplace=_BOOLEANS)
            require_free(name := query.get("lora_name", ""), query.get("load_inplace") == "true")
            async with weight_files.uploaded(request) as file:
                await _on_thread(load_upload, name, file)
        else:
            fields = await _json_fields(request)
            name, path = fields.require("lora_name", str), fields.require("lora_path", str)
            require_free(name, fields.get("load_inplace", bool, False))
            fields.finish()
            await _on_thread(load_folder, name, path)
        model.adapters = tuple(dict.fromkeys([*model.adapters, name]))
        return PlainTextResponse(f"Loaded the adapter {name!r}.\n")

    @app.post("/v1/unload_lora_adapter")
    async def unload_adapter(request: Request) -> Response:
        fields = await _json_fields(request)
        name = fields.require("lora_name", str)
        fields.finish()
        if name not in model.adapters:
            raise HttpError(404, unknown_name("adapter", name[:_LONGEST_NAME], model.adapters), "model_not_found")
        await _on_thread(engine.unload_adapter, name)
        model.adapters = tuple(each for each in model.adapters if each != name)
        return PlainTextResponse(f"Unloaded the adapter {name!r}.\n")
