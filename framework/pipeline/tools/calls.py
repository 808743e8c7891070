"""The calls of one choice, as deltas of its message."""

import contextlib
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from framework.contract.errors import InvalidRequestError
from framework.pipeline.schemas.references import Schema, alternatives, property_schema
from framework.pipeline.schemas.validation import schema_problem
from framework.pipeline.tools.formats import ToolFormat
from framework.pipeline.tools.layouts import CallLayout
from framework.pipeline.tools.scanner import MalformedError

_BLANKS = " \t\r\n"
_ID_LENGTH = 9  # Mistral's templates take no other


@dataclass(frozen=True, kw_only=True)
class Calling:
    """How one request's answers may call tools."""

    format: ToolFormat | CallLayout | None  # None where the checkpoint's response template reads them
    names: frozenset[str]
    schemas: Mapping[str, Schema] = field(default_factory=dict)  # of each tool's arguments
    strict: frozenset[str] = frozenset()  # the tools whose arguments must fit
    parallel: bool = True
    key: int = 0  # the calls' ids derive from it, so that they repeat with the seed


class CallLog:
    """A call's last brace is sent only once the call is whole and fits, so a malformed one is never valid JSON."""

    def __init__(self, calling: Calling, choice: int) -> None:
        self.has_whole_call = False
        self.name: str | None = None  # of the call that is being written
        self._calling = calling
        self._choice = choice
        self._count = 0
        self._arguments: list[str] = []
        self._blanks: list[str] = []  # those around calls are no part of the content
        self._content: list[str] = []
        self._deltas: list[dict[str, Any]] = []
        self._is_malformed = self._has_told = False

    def offers(self, name: object) -> bool:
        return isinstance(name, str) and name in self._calling.names

    def options_for(self, key: str) -> list[dict[str, Any]]:
        """What an argument of the open call may be."""
        root = self._calling.schemas.get(self.name or "", {})
        try:
            rules = [property_schema(each, key) for each in alternatives(root, root) if each["type"] == "object"]
            return alternatives({"anyOf": [each for each in rules if each is not True] or [True]}, root)
        except InvalidRequestError:
            return alternatives(True, root)

    def is_text(self, key: str) -> bool:
        return {each["type"] for each in self.options_for(key)} - {"null"} == {"string"}

    def add_content(self, text: str) -> None:
        if kept := text.rstrip(_BLANKS):
            self._content += [*self._blanks, kept]
            self._blanks = []
        self._blanks.append(text[len(kept) :])

    def begin(self, name: object) -> None:
        if not (isinstance(name, str) and self.offers(name)):
            raise MalformedError
        self.name, self._arguments, self._blanks = name, [], []
        self._count += 1
        if self._is_reported:
            key = f"{self._calling.key} {self._choice} {self._count - 1}"
            call_id = hashlib.sha256(key.encode()).hexdigest()[:_ID_LENGTH]
            self._deltas.append({"index": self._count - 1, "id": call_id, "function": {"name": name, "arguments": ""}})

    def add_arguments(self, text: str) -> None:
        self._arguments.append(text)
        if text and self._is_reported:
            if not self._deltas:
                self._deltas.append({"index": self._count - 1, "function": {"arguments": ""}})
            self._deltas[-1]["function"]["arguments"] += text

    def add_whole(self, arguments: object) -> None:
        """An object, or its JSON, for a call that has none of its arguments yet."""
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        except (TypeError, ValueError, RecursionError):
            raise MalformedError from None
        if not isinstance(arguments, dict):
            raise MalformedError
        self.add_arguments(written.encode(errors="backslashreplace").decode()[:-1])  # a lone surrogate stays escaped

    def end(self) -> None:
        if self.name in self._calling.strict and not self._fits(self._calling.schemas[self.name]):
            self.break_off("")
        elif self.name is not None:
            self.add_arguments("}")
            self.has_whole_call |= self._is_reported
            self.name = None

    def break_off(self, rest: str) -> None:
        """`rest` is what could not be read. It joins the open call's arguments, or else the content."""
        self._is_malformed |= self.name is None or self._is_reported
        if self.name is None:
            self.add_content(rest)
        elif self._parsed(rest.rstrip(_BLANKS)) is None:
            self.add_arguments(rest.rstrip(_BLANKS))
        self.name = None

    def release(self, last: bool) -> tuple[str, dict[str, Any]]:
        """The content and the message's other fields, since the last release."""
        content = "".join(self._content + self._blanks if last and not self._count else self._content)
        fields: dict[str, Any] = {"tool_calls": self._deltas} if self._deltas else {}
        if self._is_malformed and not self._has_told:
            fields["malformed_tool_call"] = self._has_told = True
        self._content, self._deltas = [], []
        return content, fields

    @property
    def _is_reported(self) -> bool:
        return self._calling.parallel or self._count == 1

    def _fits(self, schema: Schema) -> bool:
        return (arguments := self._parsed("}")) is not None and schema_problem(arguments, schema) is None

    def _parsed(self, ending: str) -> dict[str, Any] | None:
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(value := json.loads("".join(self._arguments) + ending), dict):
                return value
        return None
