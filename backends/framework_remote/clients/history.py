"""A conversation's tool calls and results, for the APIs that pair them by id."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from framework import InvalidRequestError
from framework.backend import with_arguments_as


class PastCall(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON


class Turn(NamedTuple):
    message: Mapping[str, Any]
    calls: list[PastCall]
    answers: str  # for a tool's message, the id of its call


def turns(messages: Sequence[Mapping[str, Any]]) -> Iterator[Turn]:
    """Chat templates need no ids, so calls without one are given one, and results without one are taken in order."""
    pending: list[str] = []
    for number, message in enumerate(messages):
        try:
            calls = [
                PastCall(
                    str(call.get("id") or f"call_{number}_{at}"),
                    call["function"]["name"],
                    call["function"]["arguments"],
                )
                for at, call in enumerate(with_arguments_as(str, message).get("tool_calls") or ())
            ]
        except (LookupError, TypeError, AttributeError):
            raise InvalidRequestError(f"message {number} has a tool call with no function's name") from None
        pending, answers = [call.id for call in calls] or pending, ""
        if message["role"] == "tool":
            if not (answers := str(message.get("tool_call_id") or "".join(pending[:1]))):
                raise InvalidRequestError(f"message {number} is a tool's result, and follows no call")
            pending = [each for each in pending if each != answers]
        yield Turn(message, calls, answers)


def as_object(call: PastCall) -> dict[str, Any]:
    """For an API that takes no text there. A model's broken call is shown to it as it was."""
    try:
        value = json.loads(call.arguments)
    except (ValueError, RecursionError):
        value = None
    return value if isinstance(value, dict) else {"invalid_json": call.arguments}
