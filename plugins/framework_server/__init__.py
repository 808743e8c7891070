"""An HTTP server in front of any engine: OpenAI's, SGLang's and TGI's routes. Importing this imports nothing heavy."""

import importlib.util
from typing import TYPE_CHECKING, Any

from framework import hookimpl

if TYPE_CHECKING:
    import typer
    from fastapi import FastAPI

    from framework import BaseInferEngine

__all__ = ["create_app"]


def create_app(engine: "BaseInferEngine", **options: Any) -> "FastAPI":
    """The server as an ASGI app. The engine stays the caller's to close. docs/server.md lists the options."""
    _require_extra()
    from framework_server.app import build_app
    from framework_server.options import ServerOptions

    return build_app(engine, ServerOptions.of(options))


def _require_extra() -> None:
    from framework.backend import missing_extra

    if not all(map(importlib.util.find_spec, ("fastapi", "prometheus_client", "uvicorn"))):
        raise missing_extra("the server", "server")


@hookimpl
def register_commands(app: "typer.Typer") -> None:
    from framework_server.command import serve

    app.command()(serve)
