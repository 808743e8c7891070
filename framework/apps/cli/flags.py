"""The flags that commands share: which engine, and how to sample."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import json
import logging
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import framework
from framework.apps.cli.input_text import read_text
from framework.contract.errors import InvalidRequestError, UnsupportedError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

SAMPLING_FLAGS: dict[str, tuple[Any, str]] = {
    "max_tokens": (int, "Most tokens to write; unset fills the context."),
    "min_tokens": (int, "Tokens to write before anything may stop the choice."),
    "temperature": (float, "0 is greedy."),
    "top_k": (int, "Keep the k likeliest; 0 or -1 is off."),
    "top_p": (float, "Keep the likeliest that hold this much."),
    "min_p": (float, "Keep those this likely next to the best."),
    "repetition_penalty": (float, "Penalty on tokens of the prompt and the output; 1 is off."),
    "presence_penalty": (float, "Once for each token written."),
    "frequency_penalty": (float, "For each time it was written."),
    "logit_bias": (list[str], "Added to a token's logit."),
    "seed": (int, "Unset draws one and reports it."),
    "n": (int, "Number of choices."),
    "stop": (list[str], "Text that ends a choice."),
    "stop_token_ids": (list[int], "A token that ends a choice."),
    "ignore_eos": (bool, "Write on past the end-of-sequence token."),
    "include_stop_str_in_output": (bool, "Keep the stop in the text."),
    "skip_special_tokens": (bool, "Leave special tokens out of the text."),
    "logprobs": (bool, "Report each token's logprob."),
    "top_logprobs": (int, "Also report this many of the likeliest tokens."),
    "logprobs_mode": (str, "Which distribution logprobs come from."),
    "prompt_logprobs": (int, "Report the prompt's logprobs, with this many of the likeliest tokens."),
    "prompt_logprobs_start": (int, "The first prompt position to report."),
    "extra_body": (list[str], "A field sent to the server as given."),
    "json_schema": (str, "Answer in JSON that fits this schema, or the one in this file."),
    "regex": (str, "Answer in text that matches this."),
    "choices": (list[str], "Answer with one of these."),
    "grammar": (str, "Answer in this Lark or GBNF grammar, or the one in this file."),
    "split_reasoning": (bool, "Keep thinking apart from the answer; unset does so in chats."),
    "thinking_token_budget": (int, "Most tokens to think for."),
    "num_beams": (int, "Search this many beams."),
    "length_penalty": (float, "Beams and best-of divide a logprob by the length to this power."),
    "best_of": (int, "Sample this many, and keep the n likeliest."),
    "return_hidden_states": (bool, "Report the last layer's state for each token."),
}
_METAVARS = {
    "stop": "TEXT",
    "stop_token_ids": "ID",
    "logit_bias": "ID=BIAS",
    "logprobs_mode": "raw|tempered|processed",
    "extra_body": "NAME=VALUE",
    "json_schema": "JSON|FILE",
    "choices": "TEXT",
    "grammar": "TEXT|FILE",
}

ImageFlag = Annotated[list[str] | None, typer.Option("--image", metavar="PATH|URL", help="An image. Repeatable.")]


@dataclass(frozen=True)
class Setup:
    """What the shared flags ask for. Loading is a step of its own, so that a command can check its input first."""

    model: str
    backend: str
    options: dict[str, Any]
    config: framework.RequestConfig
    controller: str | None = None

    def load(self, adapters: Mapping[str, str] | None = None) -> framework.BaseInferEngine:
        """`adapters` are paths by name, as `parse_adapters` gives them."""
        with contextlib.ExitStack() as on_failure:
            engine = on_failure.enter_context(self._load_without_collecting())
            for name, path in (adapters or {}).items():
                if not hasattr(engine, "load_adapter"):
                    raise UnsupportedError(f"the {self.backend} backend cannot load adapters")
                engine.load_adapter(name, path)
            on_failure.pop_all()
        return engine

    def _load_without_collecting(self) -> framework.BaseInferEngine:
        if "torch" in sys.modules or not gc.isenabled():
            return self._load()
        # The first load makes a million objects that all stay, and looking for garbage among them is a fifth of it.
        gc.disable()
        try:
            return self._load()
        finally:
            gc.freeze()
            gc.enable()

    def _load(self) -> framework.BaseInferEngine:
        if self.controller is not None:
            return framework.load_engine(
                self.model,
                "controller",
                controller=self.controller,
                inner_backend=self.backend,
                inner_options=self.options,
            )
        return framework.load_engine(self.model, self.backend, **self.options)


def parse_pairs(flag: str, entries: list[str] | None) -> dict[str, Any]:
    pairs = {}
    for entry in entries or ():
        name, equals, text = entry.partition("=")
        if not (name and equals):
            # Not quoted, since it may be a key.
            raise InvalidRequestError(f"{flag} takes NAME=VALUE, but one has no {'name' if equals else '='}")
        pairs[name] = _value(text)
    return pairs


def parse_adapters(entries: list[str] | None) -> dict[str, str]:
    """The paths by name, from each `--adapter NAME=PATH`."""
    paths: dict[str, str] = {}
    for entry in entries or ():
        name, _, path = entry.partition("=")
        if not (name and path):
            raise InvalidRequestError(f"--adapter takes NAME=PATH, not {entry!r:.80}")
        if name in paths:
            raise InvalidRequestError(f"two adapters are named {name!r:.80}")
        paths[name] = path
    return paths


def _value(text: str) -> Any:
    """JSON where it parses, otherwise the text itself."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    return text if isinstance(value, float) and "e" in text.lower() else value  # "12e3456" is a commit, not a number


def _text_or_file(flag: str, value: str | None, mark: str) -> str | None:
    """A value that holds `mark` is the text itself, unless a file has that name."""
    if value is None or (mark in value and not os.path.isfile(value)):  # noqa: PTH113 (pathlib raises on a long name)
        return value
    try:
        with Path(value).expanduser().open("rb") as file:
            return read_text(file, value)
    except OSError as error:
        raise InvalidRequestError(f"{flag} cannot read {value!r:.80}: {error.strerror}") from None


def _schema(value: str | None) -> Any:
    if (text := _text_or_file("--json-schema", value, "{")) is None:
        return None
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"--json-schema {value!r:.80} is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise InvalidRequestError(f"--json-schema {value!r:.80} is not a JSON object")
    return schema


def _setup(
    model: str, backend: str, option: list[str] | None, verbose: bool, controller: str | None = None, **sampling: Any
) -> Setup:
    if verbose:
        logging.getLogger("framework").setLevel(logging.INFO)
    options = {name.replace("-", "_"): value for name, value in parse_pairs("-o", option).items()}
    for name in {"model", "backend"} & set(options):
        raise InvalidRequestError(f"{name} is not an engine option; use --{name}")
    sampling["logit_bias"] = parse_pairs("--logit-bias", sampling.get("logit_bias"))
    sampling["extra_body"] = parse_pairs("--extra-body", sampling.get("extra_body"))
    sampling["json_schema"] = _schema(sampling.get("json_schema"))
    sampling["grammar"] = _text_or_file("--grammar", sampling.get("grammar"), ":")
    return Setup(model, backend, options, framework.RequestConfig(**sampling), controller)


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
    return _parameter(name, kind | None, None, *flags, help=text, metavar=_METAVARS.get(name))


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
        _parameter("model", str, DEFAULT_MODEL, "--model", "-m", help="A hub id or a folder."),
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
