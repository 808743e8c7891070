"""Tool calls that a server has parsed, put into the contract's order and checked."""

import contextlib
import json
import uuid
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field
from typing import Any

from framework import EngineError, InferRequest
from framework.backend import schema_problem
from framework_remote.relay.constraints import callable_functions, must_call
from framework_remote.relay.types import OutputDelta


@dataclass
class _ToolCall:
    id: str | None = None
    name: str | None = None
    parts: list[str] = field(default_factory=list)  # of the arguments
    extra: dict[str, Any] = field(default_factory=dict)  # the server's own fields, not yet passed on
    index: int | None = None  # once it has been announced
    sent: int = 0  # parts
    is_closed: bool = False
    _parsed: tuple[int, dict[str, Any] | None] = (0, None)

    @property
    def arguments(self) -> dict[str, Any] | None:
        """None until they are a whole JSON object."""
        last = next(filter(None, map(str.strip, reversed(self.parts))), "")
        if not last.endswith("}"):  # so that a long call is not parsed again for each part
            return None
        if self._parsed[0] != len(self.parts):
            value = None
            with contextlib.suppress(ValueError, RecursionError):
                value = json.loads("".join(self.parts))
            self._parsed = (len(self.parts), value if isinstance(value, dict) else None)
        return self._parsed[1]


class _CallStream:
    """A call is passed on as it comes, name first. One that a server interleaves with it waits until it is whole."""

    def __init__(self, source: InferRequest) -> None:
        self._source = source
        self._functions = {function["name"]: function for function in callable_functions(source)}
        self._is_parallel = source.parallel_tool_calls and not isinstance(source.tool_choice, dict)
        self._calls: list[_ToolCall] = []
        self._latest: dict[Any, _ToolCall] = {}  # by the server's index
        self._open = 0  # the first call that is not closed
        self._announced = 0

    def add(self, part: Mapping[str, Any]) -> None:
        function = part.get("function") or {}
        name, text = function.get("name"), function.get("arguments")
        text = text if isinstance(text, str | None) else json.dumps(text, ensure_ascii=False)
        call = self._latest.get(index := part.get("index"))
        if call is None or (name and call.name and self._starts_another(call, part, name, text)):
            self._calls.append(call := _ToolCall())
            self._latest[index] = call
        call.id, call.name = call.id or part.get("id"), call.name or name
        call.extra |= {
            key: each for key, each in part.items() if each and key not in ("index", "id", "type", "function")
        }
        if text and not call.is_closed:
            call.parts.append(text)
        elif text and text.strip():
            raise EngineError("the server added to the arguments of a tool call that was complete")

    @staticmethod
    def _starts_another(call: _ToolCall, part: Mapping[str, Any], name: str, text: str | None) -> bool:
        """Gemini gives parallel calls one index, and other servers repeat a call's name and id in every part."""
        if part.get("id") and call.id:
            return bool(part["id"] != call.id)
        return name != call.name or "index" not in part or bool(text and text[0] == "{" and call.arguments is not None)

    def release(self, finish: str | None = None) -> list[dict[str, Any]]:
        """The deltas that can now be shown. With `finish`, all that are left."""
        deltas = []
        for call in self._calls[self._open :]:
            is_last = call is self._calls[-1]
            if finish and not call.parts and not (is_last and finish == "length"):
                call.parts.append("{}")
            if call.name in self._functions and (self._is_parallel or not self._announced or call.index is not None):
                deltas += self._deltas_of(call)
            if not finish and (is_last or call.name is None or call.arguments is None):
                break
            call.is_closed, self._open = True, self._open + 1
        return deltas

    def _deltas_of(self, call: _ToolCall) -> list[dict[str, Any]]:
        text, call.sent = "".join(call.parts[call.sent :]), len(call.parts)
        delta, call.extra = call.extra, {}
        if call.index is None:
            call.index, self._announced = self._announced, self._announced + 1
            delta |= {"id": call.id or f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
            return [{**delta, "index": call.index, "function": {"name": call.name, "arguments": text}}]
        return [{**delta, "index": call.index, "function": {"arguments": text}}] if text or delta else []

    def end(self, ending: OutputDelta) -> OutputDelta:
        fields: dict[str, Any] = {"tool_calls": deltas} if (deltas := self.release(ending.finish)) else {}
        has_whole_call = False
        for call in self._calls:
            if call.name not in self._functions:
                name = json.dumps(call.name, ensure_ascii=False)
                ending.text += f'{{"name": {name}, "arguments": {"".join(call.parts)}}}'
                fields["malformed_tool_call"] = True
            elif call.index is not None and call.arguments is None:
                fields["malformed_tool_call"] = True
            elif call.index is not None:
                self._require_fit(self._functions[call.name], call.arguments)
                has_whole_call = True
        if ending.finish in ("stop", "tool_calls"):
            if must_call(self._source) and not has_whole_call:
                raise EngineError("the server did not enforce tool_choice: its answer has no such call")
            ending.finish = "tool_calls" if has_whole_call else "stop"
        ending.fields = fields
        return ending

    def _require_fit(self, function: Mapping[str, Any], arguments: Any) -> None:
        option = "tool_choice" if must_call(self._source) else function.get("strict") and "strict"
        if option and (problem := schema_problem(arguments, function.get("parameters") or {})):
            raise EngineError(f"the server did not enforce {option}: in the arguments of {function['name']}, {problem}")


async def with_checked_calls(deltas: AsyncGenerator[OutputDelta], source: InferRequest) -> AsyncGenerator[OutputDelta]:
    calls, ending = _CallStream(source), None
    async with contextlib.aclosing(deltas):
        async for delta in deltas:
            fields = dict(delta.fields)
            for part in fields.pop("tool_calls", ()):
                calls.add(part)
            delta.fields = fields | ({"tool_calls": shown} if (shown := calls.release()) else {})
            if delta.finish:  # the usage may still follow
                ending, delta.finish = OutputDelta(finish=delta.finish, stop_reason=delta.stop_reason), None
            yield delta
    if ending is not None:
        yield calls.end(ending)
