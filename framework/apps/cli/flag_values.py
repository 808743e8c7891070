"""Reading a flag's value: pairs, JSON, and text that may be in a file."""

import json
import os
from pathlib import Path
from typing import Any

from framework.apps.jobs.text import read_text
from framework.contract.errors import InvalidRequestError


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


def text_or_file(flag: str, value: str | None, mark: str) -> str | None:
    """A value that holds `mark` is the text itself, unless a file has that name."""
    if value is None or (mark in value and not os.path.isfile(value)):  # noqa: PTH113 (pathlib raises on a long name)
        return value
    try:
        with Path(value).expanduser().open("rb") as file:
            return read_text(file, value)
    except OSError as error:
        raise InvalidRequestError(f"{flag} cannot read {value!r:.80}: {error.strerror}") from None


def parse_schema(value: str | None) -> Any:
    if (text := text_or_file("--json-schema", value, "{")) is None:
        return None
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"--json-schema {value!r:.80} is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise InvalidRequestError(f"--json-schema {value!r:.80} is not a JSON object")
    return schema
