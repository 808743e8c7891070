"""Giving a command the shared flags: which engine, and how to sample."""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Callable
from typing import Annotated, Any

import typer

from framework.apps.cli.flag_values import parse_pairs
from framework.apps.cli.sampling_flags import METAVARS, SAMPLING_FLAGS, config_from
from framework.apps.cli.setup import Setup
from framework.contract.errors import InvalidRequestError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

ImageFlag = Annotated[list[str] | None, typer.Option("--image", metavar="PATH|URL", help="An image. Repeatable.")]


def _setup(
    model: str, backend: str, option: list[str] | None, verbose: bool, controller: str | None = None, **sampling: Any
) -> Setup:
    if verbose:
        logging.getLogger("framework").setLevel(logging.INFO)
    options = {name.replace("-", "_"): value for name, value in parse_pairs("-o", option).items()}
    for name in {"model", "backend"} & set(options):
        raise InvalidRequestError(f"{name} is not an engine option; use --{name}")
    return Setup(model, backend, options, config_from(sampling), controller)


def _parameter(name: str, kind: Any, default: Any, *flags: str, **settings: Any) -> inspect.Parameter:
    annotation = Annotated[kind, typer.Option(*flags, **settings)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


_CONTROLLER = _parameter(
    "controller", str | None, None, "--controller", metavar="NAME[:A=B,...]", help="Such as majority-vote:n=8."
)


def _sampling_parameter(name: str, kind: Any, text: str) -> inspect.Parameter:
    flag = f"--{name.replace('_', '-')}"
    on_or_off = [f"{flag}/--no-{flag[2:]}"]
    flags = {"skip_special_tokens": on_or_off, "split_reasoning": on_or_off, "n": [flag, "-n"]}.get(name, [flag])
    if kind in (list[str], list[int]):
        text += " Repeatable."
    return _parameter(name, kind | None, None, *flags, help=text, metavar=METAVARS.get(name))


_SAMPLING = [_sampling_parameter(name, *flag) for name, flag in SAMPLING_FLAGS.items()]


def with_shared_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's first parameter, a Setup, with the flags that make one."""
    return _with_flags(command, [_CONTROLLER, *_SAMPLING])


def with_sampling_flags(command: Callable[..., None]) -> Callable[..., None]:
    """The same, for a command that needs the model's own tokens, and so takes no controller."""
    return _with_flags(command, _SAMPLING)


def with_controller_flags(command: Callable[..., None]) -> Callable[..., None]:
    """The same, for a command whose callers choose how to sample."""
    return _with_flags(command, [_CONTROLLER])


def with_engine_flags(command: Callable[..., None]) -> Callable[..., None]:
    """The same, for a command that chooses how to sample by itself."""
    return _with_flags(command, [])


def _with_flags(command: Callable[..., None], more: list[inspect.Parameter]) -> Callable[..., None]:
    shared = [
        _parameter("model", str, DEFAULT_MODEL, "--model", "-m", help="A hub id, a folder or a GGUF file."),
        _parameter("backend", str, "auto", "--backend", help="See the backends command."),
        _parameter(
            "option", list[str] | None, None, "--option", "-o", metavar="NAME=VALUE", help="Engine option. Repeatable."
        ),
        _parameter("verbose", bool, False, "--verbose", "-v", help="Log what runs."),
        *more,
    ]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        setup = _setup(**{parameter.name: arguments.pop(parameter.name) for parameter in shared})
        command(setup, **arguments)

    parameters = [*list(inspect.signature(command).parameters.values())[1:], *shared]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
