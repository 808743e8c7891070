"""An HTTP server in front of any engine, with OpenAI's, Anthropic's, SGLang's and TGI's APIs. It imports lazily."""

from typing import TYPE_CHECKING, Any

from framework import hookimpl
from framework_server.extra import require_extra

if TYPE_CHECKING:
    import typer
    from fastapi import FastAPI

    from framework import BaseInferEngine

__all__ = ["create_app"]


def create_app(engine: "BaseInferEngine", **options: Any) -> "FastAPI":
    """The server as an ASGI app. The engine stays the caller's to close. docs/server.md lists the options."""
    require_extra()
    from framework_server.app import build_app
    from framework_server.options import ServerOptions

    return build_app(engine, ServerOptions.of(options))


@hookimpl
def register_commands(app: "typer.Typer") -> None:
    from framework_server.command import serve

    app.command()(serve)
