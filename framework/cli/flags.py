"""The flags that commands share: which engine, and how to sample."""

import functools
import inspect
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from framework.base import BaseInferEngine
from framework.errors import InvalidRequestError
from framework.registry import load_engine
from framework.requests import RequestConfig

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_SAMPLING_FLAGS: dict[str, Any] = {
    "max_tokens": int,
    "min_tokens": int,
    "temperature": float,
    "top_k": int,
    "top_p": float,
    "min_p": float,
    "repetition_penalty": float,
    "presence_penalty": float,
    "frequency_penalty": float,
    "logit_bias": list[str],
    "seed": int,
    "n": int,
    "stop": list[str],
    "stop_token_ids": list[int],
    "ignore_eos": bool,
    "include_stop_str_in_output": bool,
    "skip_special_tokens": bool,
    "logprobs": bool,
    "top_logprobs": int,
    "logprobs_mode": str,
}
_METAVARS = {"stop": "TEXT", "stop_token_ids": "ID", "logit_bias": "ID=BIAS", "logprobs_mode": "raw|tempered|processed"}


@dataclass(frozen=True)
class Setup:
    """What the shared flags ask for. Loading is a step of its own, so that a command can check its input first."""

    model: str
    backend: str
    options: dict[str, Any]
    config: RequestConfig

    def load(self) -> BaseInferEngine:
        return load_engine(self.model, self.backend, **self.options)


def _pairs(flag: str, entries: list[str] | None) -> dict[str, Any]:
    pairs = {}
    for entry in entries or ():
        name, equals, text = entry.partition("=")
        if not (name and equals):
            raise InvalidRequestError(f"{flag} takes NAME=VALUE, not {entry!r}")
        pairs[name] = _value(text)
    return pairs


def _value(text: str) -> Any:
    """JSON where it parses, otherwise the text itself."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    return text if isinstance(value, float) and "e" in text.lower() else value  # "12e3456" is a commit, not a number


def _setup(model: str, backend: str, option: list[str] | None, verbose: bool, **sampling: Any) -> Setup:
    if verbose:
        logging.getLogger("framework").setLevel(logging.INFO)
    options = {name.replace("-", "_"): value for name, value in _pairs("-o", option).items()}
    for name in {"model", "backend"} & set(options):
        raise InvalidRequestError(f"{name} is not an engine option; use --{name}")
    sampling["logit_bias"] = _pairs("--logit-bias", sampling["logit_bias"])
    config = RequestConfig(**{name: value for name, value in sampling.items() if value is not None})
    return Setup(model, backend, options, config)


def _parameter(name: str, kind: Any, default: Any, *flags: str, **settings: Any) -> inspect.Parameter:
    annotation = Annotated[kind, typer.Option(*flags, **settings)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _sampling_parameter(name: str, kind: Any) -> inspect.Parameter:
    field, flag = RequestConfig.model_fields[name], f"--{name.replace('_', '-')}"
    flags = [f"{flag}/--no-{flag[2:]}" if field.default is True else flag, *(["-n"] if name == "n" else [])]
    text = f"{field.description}{' Repeatable.' if kind in (list[str], list[int]) else ''}"
    return _parameter(name, kind | None, None, *flags, help=text, metavar=_METAVARS.get(name))


def with_shared_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's first parameter, a Setup, with the flags that make one."""
    shared = [
        _parameter("model", str, DEFAULT_MODEL, "--model", "-m", help="A hub id or a folder."),
        _parameter("backend", str, "auto", "--backend", help="See the backends command."),
        _parameter(
            "option", list[str] | None, None, "--option", "-o", metavar="NAME=VALUE", help="Engine option. Repeatable."
        ),
        _parameter("verbose", bool, False, "--verbose", "-v", help="Log what runs."),
        *(_sampling_parameter(name, kind) for name, kind in _SAMPLING_FLAGS.items()),
    ]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        setup = _setup(**{parameter.name: arguments.pop(parameter.name) for parameter in shared})
        command(setup, **arguments)

    parameters = [*list(inspect.signature(command).parameters.values())[1:], *shared]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
