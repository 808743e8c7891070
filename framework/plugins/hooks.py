"""What a plugin can add. A plugin is a module named in the `framework_infer` entry-point group."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pluggy

from framework.contract.capabilities import Capabilities

if TYPE_CHECKING:
    import typer

    from framework.contract.base import BaseInferEngine

GROUP = "framework_infer"

hookspec = pluggy.HookspecMarker(GROUP)
hookimpl = pluggy.HookimplMarker(GROUP)


@dataclass(frozen=True, kw_only=True)
class Backend:
    name: str
    # Called as engine(model, **options). As "module:Class", it is imported only when the backend is used.
    engine: "str | Callable[..., BaseInferEngine]"
    summary: str = ""
    capabilities: Capabilities = field(default_factory=Capabilities)
    # Further columns for `framework-infer backends`, where what it can do depends on what it finds at load.
    variants: Mapping[str, Capabilities] = field(default_factory=dict)
    # backend="auto" tries those that have one, highest first, and passes over any that raises UnsupportedError.
    auto_priority: int | None = None
    # "auto" does not give such a backend a model in memory, since later training of that model would not reach it.
    copies_weights: bool = False


@hookspec
def register_backends(register: Callable[[Backend], None]) -> None:
    """Call `register` with each backend that the plugin has."""


@hookspec
def register_commands(app: "typer.Typer") -> None:
    """Add commands to `framework-infer`, with `@app.command()`."""


@hookspec
def register_tool_formats(register: Callable[[Any], None]) -> None:
    """Call `register` with each `framework.backend.ToolFormat`: a way in which models write tool calls."""


@hookspec
def register_families(register: Callable[[Any], None]) -> None:
    """Call `register` with each family of models that the plugin describes to the native engine."""


@hookspec
def register_controllers(register: Callable[[Any], None]) -> None:
    """Call `register` with each controller that `--controller` is to know by name."""
