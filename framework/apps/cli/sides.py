"""What `compare` runs on each side: the shared flags, and then that side's own settings."""

from typing import Any

from framework.apps.cli.flag_values import parse_pairs
from framework.apps.cli.setup import Setup
from framework.contract.errors import InvalidRequestError
from framework.contract.requests import RequestConfig

_CREDENTIALS = ("api_key", "api_key_env", "extra_headers")


def two_sides(shared: Setup, settings_a: list[str] | None, settings_b: list[str] | None) -> tuple[Setup, Setup]:
    if not (settings_a or settings_b):
        raise InvalidRequestError("say what differs, such as -b backend=transformers or -b dtype=float32")
    a, b = _side(shared, "-a", settings_a), _side(shared, "-b", settings_b)
    for name in _CREDENTIALS:
        if name in shared.options and a.options.get("base_url") != b.options.get("base_url"):
            raise InvalidRequestError(f"-o would give {name} to two different engines; give it with -a or -b")
    return a, b


def _side(shared: Setup, flag: str, entries: list[str] | None) -> Setup:
    model, backend, options = shared.model, shared.backend, dict(shared.options)
    fields: dict[str, Any] = dict(shared.config)
    for entry in entries or ():
        ((written, value),) = parse_pairs(flag, [entry]).items()
        name, text = written.replace("-", "_"), entry.partition("=")[2]
        if name == "model":
            model = text
        elif name == "backend":
            backend = text
        elif name in RequestConfig.model_fields:
            fields[name] = text if name == "stop" and not isinstance(value, str | list) else value
        else:
            options[name] = value
    return Setup(model, backend, options, RequestConfig(**fields))
