"""Takes tool calls out of an answer as it is written."""

import hashlib
import itertools
import json
from dataclasses import dataclass
from typing import Any

from framework.pipeline.output.thinking import held_back
from framework.pipeline.tools.formats import ToolFormat, WrittenCall

_BLANKS = b" \t\r\n"
_ID_LENGTH = 9  # Mistral's templates take no other


@dataclass(frozen=True, kw_only=True)
class Calling:
    """How one request's answers may call tools."""

    format: ToolFormat
    names: frozenset[str]
    parallel: bool = True
    key: int = 0  # the calls' ids derive from it, so that they repeat with the seed


class CallReader:
    """Holds back everything from the first call on, since only a whole call shows whether it is one."""

    def __init__(self, calling: Calling, choice: int) -> None:
        self._calling = calling
        self._choice = choice
        self._openers = [opener.encode() for opener in calling.format.openers]
        self._first_openers = [opener.encode() for opener in calling.format.first_openers]
        self._held = bytearray()
        self._in_calls = False

    def push(self, text: str) -> str:
        """Returns the content that `text` releases."""
        self._held += text.encode()
        if self._in_calls:
            return ""
        held = bytes(self._held)
        start = held.lstrip(_BLANKS)
        found = [at for opener in self._openers if (at := held.find(opener)) >= 0]
        if any(map(start.startswith, self._first_openers)):
            self._in_calls, cut = True, 0
        elif any(opener.startswith(start) for opener in self._first_openers):
            cut = 0
        else:
            self._in_calls = bool(found)
            cut = len(held[: min(found)].rstrip(_BLANKS)) if found else held_back(held, self._openers, _BLANKS)
        if cut:
            self._first_openers = []
        del self._held[:cut]
        return held[:cut].decode()

    def finish(self) -> tuple[str, dict[str, Any]]:
        """The rest of the content, and the message's other fields."""
        held = self._held.decode()
        if not self._in_calls:
            return held, {}
        text = held.lstrip(_BLANKS.decode())
        parts, after = [held[: len(held) - len(text)]], 0
        calls: list[Any] = []
        fields: dict[str, Any] = {}
        found = (call for call in self._calling.format.find_calls(text) if call.is_sure or self._is_offered(call))
        # Calls that share one stretch of text stand or fall together.
        for (start, end), group in itertools.groupby(found, lambda call: call[:2]):
            functions = [self._function(call) for call in group]
            if None in functions:
                fields["malformed_tool_call"] = True
            else:
                parts[-1] = (parts[-1] + text[after:start]).rstrip()
                parts.append("")
                calls, after = calls + functions, end
        parts[-1] += text[after:]
        if calls:
            parts[-1] = parts[-1].rstrip()
            kept = calls if self._calling.parallel else calls[:1]
            fields["tool_calls"] = [{"id": self._id(index), "function": each} for index, each in enumerate(kept)]
        return "".join(parts), fields

    def _is_offered(self, call: WrittenCall) -> bool:
        return isinstance(call.name, str) and call.name in self._calling.names

    def _function(self, call: WrittenCall) -> dict[str, str] | None:
        if not self._is_offered(call):
            return None
        try:
            arguments = json.loads(call.arguments) if isinstance(call.arguments, str) else call.arguments
            written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        except (ValueError, RecursionError):
            return None
        # Half of a surrogate pair stays escaped, as it was written.
        written = written.encode(errors="backslashreplace").decode()
        return {"name": call.name, "arguments": written} if isinstance(arguments, dict) else None

    def _id(self, index: int) -> str:
        return hashlib.sha256(f"{self._calling.key} {self._choice} {index}".encode()).hexdigest()[:_ID_LENGTH]
