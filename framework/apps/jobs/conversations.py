"""Conversations as ShareGPT writes them: turns with `from` and `value`."""

from typing import Any

from framework.contract.errors import InvalidRequestError, unknown_name

_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "bing", "bard"), "assistant"),
}


def is_turn(value: object) -> bool:
    return isinstance(value, dict) and "from" in value and "value" in value and value.get("role") is None


def from_sharegpt(turns: Any, *, keep_reply: bool) -> Any:
    """Anything else is returned as it is. A last reply is the data set's own answer, which a prompt must not show."""
    if not (isinstance(turns, list) and turns and all(map(is_turn, turns))):
        return turns
    messages = [{"role": _role(turn["from"]), "content": turn["value"]} for turn in turns]
    while not keep_reply and messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if all(message["role"] == "system" for message in messages):
        raise InvalidRequestError("the conversation has no turn from a human")
    return messages


def _role(speaker: object) -> str:
    if (role := _ROLES.get(str(speaker).lower())) is None:
        raise InvalidRequestError("a turn has an " + unknown_name("speaker", str(speaker), _ROLES))
    return role
