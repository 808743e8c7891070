"""A loop that runs the tools that the model calls, until it answers."""

import inspect
import json
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self, get_type_hints

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, model_validator
from pydantic_core import to_json

from framework import InferRequest, InvalidRequestError, RequestConfig
from framework.backend import one_line, unknown_name
from framework_scaffolding.controller import Controller, Process, imported
from framework_scaffolding.tasks import Call, Generate, Output


def _functions(value: Any) -> list[Any]:
    return [imported(each) for each in (value if isinstance(value, list | tuple) else [value])]


class ToolLoop(Controller):
    """`tools` are functions with type hints and a Google-style docstring. A turn's calls run at once.

    The request's `tool_choice` holds for the first turn. A turn that calls a tool of the request's own is returned.
    """

    name = "tool-loop"
    tools: Annotated[list[Callable[..., Any]], BeforeValidator(_functions), Field(min_length=1)]
    tool_choice: str | None = None  # for the first turn, in place of the request's
    max_rounds: int = Field(default=8, ge=1)  # after which the model must answer
    on_error: Literal["raise", "tell"] = "raise"  # for what a tool raises; the model is always told of its own mistakes

    @model_validator(mode="after")
    def _tools_can_be_described(self) -> Self:
        InferRequest([{"role": "user", "content": ""}], tools=self.tools, tool_choice=self.tool_choice)
        return self

    def process(self, request: InferRequest, config: RequestConfig) -> Process[Output]:
        if request.messages is None or request.continue_final_message:
            raise InvalidRequestError(f"{self.name} needs messages, with the model's turn still to come")
        callers = {tool["function"]["name"] for tool in request.tools}
        fields: dict[str, Any] = dict(request) | {"tools": [*request.tools, *self.tools]}
        turns: list[dict[str, Any]] = []
        choice = self.tool_choice or request.tool_choice
        for round_number in range(self.max_rounds + 1):
            asked: dict[str, Any] = {"messages": [*request.messages, *turns], "tool_choice": choice}
            output: Output = yield Generate(InferRequest(**fields | asked), config)
            calls = output.message.tool_calls or []
            if output.finish_reason == "length" or not calls or round_number == self.max_rounds:
                break
            if any(call.function and call.function.name in callers for call in calls):
                break
            replies = yield [self._reply(call.function) for call in calls]
            turns.append(output.message.model_dump(exclude_none=True))
            turns += [
                {"role": "tool", "tool_call_id": call.id, "name": call.function and call.function.name, "content": text}
                for call, text in zip(calls, replies, strict=True)
            ]
            choice = "auto" if round_number + 1 < self.max_rounds else "none"
        return output.with_details(messages=turns)

    def _reply(self, call: Any) -> Process[str]:
        known = {tool.__name__: tool for tool in self.tools}
        if call is None or call.name not in known:
            return f"Error: {unknown_name('tool', str(call and call.name), known)}"
        try:
            arguments = _checked_arguments(known[call.name], json.loads(call.arguments or "{}"))
        except (ValueError, TypeError, RecursionError) as error:
            return f"Error: bad arguments for {call.name}: {_problem(error)}"
        try:
            result = yield Call(known[call.name], **arguments)
        except Exception as error:
            if self.on_error == "raise":
                raise
            return f"Error: {one_line(error)}"
        return result if isinstance(result, str) else to_json(result, fallback=str).decode()


def _checked_arguments(tool: Callable[..., Any], given: Any) -> dict[str, Any]:
    """Converted to the types that the tool declares, without calling it."""
    if not isinstance(given, dict):
        raise TypeError("they must be a JSON object")
    inspect.signature(tool).bind(**given)
    hints = get_type_hints(tool, include_extras=True)
    return {name: TypeAdapter(hints.get(name, Any)).validate_python(value) for name, value in given.items()}


def _problem(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return f"{error.errors()[0]['msg']} (got {error.errors()[0]['input']!r:.60})"
    return str(error)
