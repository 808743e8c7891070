"""Fits a conversation's thoughts and tool calls, which any provider may have written, to one chat template."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from pydantic_core import from_json

from framework.contract.tool_definitions import with_arguments_as
from framework.pipeline.tools.bundled import LAYOUTS
from framework.pipeline.tools.layouts import CallLayout, as_json, filled

Message: TypeAlias = Mapping[str, Any]
Form: TypeAlias = tuple[Sequence[Message], Sequence[Message]]  # messages and tools

THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")
_PLAIN_ID = "call{index:05}"  # nine letters and digits, which is what Mistral's templates demand


class Histories:
    def __init__(self, template: str, shows_calls: Callable[[], bool], shows_systems: Callable[[], bool]) -> None:
        self._layout = next((each for each in LAYOUTS if each.suits(template)), None)
        self._thought_keys = [key for key in THOUGHT_KEYS if re.search(rf"""\.{key}\b|['"]{key}['"]""", template)]
        self._lists_tools = re.search(r"\btools\b", template) is not None
        self._shows_calls = functools.cache(shows_calls)
        self._shows_systems = functools.cache(shows_systems)

    def forms(self, messages: Sequence[Message], tools: Sequence[Message]) -> Iterator[Form]:
        """The conversation and tools as they are to be rendered, and then what to try if the template refuses that."""
        layout = self._layout
        messages = [self._with_thought(each) if each["role"] == "assistant" else each for each in messages]
        opening = [*itertools.takewhile(_is_system_text, messages)]
        if len(opening) > 1 and not self._shows_systems():  # agents send instructions, and then a developer's message
            text = "\n\n".join(filter(None, (each["content"] for each in opening)))
            messages = [{**opening[0], "content": text}, *messages[len(opening) :]]
        if tools and layout and layout.needs_tool_prompt and not self._lists_tools:
            messages = _with_tool_prompt(messages, tools, layout)
        has_calls = any(map(_calls_of, messages))
        messages = _in_order_of_calls(messages) if has_calls else messages
        if has_calls and layout and not self._shows_calls():
            messages = [_with_written_calls(each, layout) for each in messages]
        elif has_calls and layout and layout.call_id:
            messages = _regular(messages, layout.call_id)
        elif has_calls and layout and not layout.parallel:
            messages = _one_call_a_turn(messages)
        yield messages, tools
        if (complete := [*map(_complete, tools)]) != list(tools):
            yield messages, complete
        if has_calls:
            yield (messages := _regular(messages, _PLAIN_ID)), complete
            yield [_with_text_as_thought(each) for each in _one_call_a_turn(messages)], complete

    def _with_thought(self, message: Message) -> Message:
        if not message["content"] and isinstance(refusal := message.get("refusal"), str):
            message = {**message, "content": refusal}
        thought = next((text for key in THOUGHT_KEYS if (text := message.get(key)) and isinstance(text, str)), None)
        if thought is None or not self._thought_keys or any(map(message.get, self._thought_keys)):
            return message
        return {**message, self._thought_keys[0]: thought}


def _is_system_text(message: Message) -> bool:
    return message["role"] == "system" and isinstance(message["content"], str)


def _complete(tool: Message) -> Message:
    """With the fields that OpenAI lets a tool leave out."""
    function = tool["function"]
    parameters = {"type": "object", "properties": {}, **(function.get("parameters") or {})}
    return {
        **tool,
        "function": {**function, "description": function.get("description") or "", "parameters": parameters},
    }


def _calls_of(message: Message) -> list[Message]:
    """With their arguments as objects. Empty unless all are in OpenAI's shape."""
    calls = with_arguments_as(dict, message).get("tool_calls")
    if isinstance(calls, list) and all(
        isinstance(each, Mapping) and isinstance(each.get("function"), Mapping) for each in calls
    ):
        return calls
    return []


def _arguments_of(call: Message) -> Mapping[str, Any]:
    """As much as can be read of a malformed call's."""
    arguments = call["function"]["arguments"]
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, TypeError):
            arguments = from_json(arguments, allow_partial="trailing-strings")
    return arguments if isinstance(arguments, Mapping) else {}


def _in_order_of_calls(messages: Sequence[Message]) -> list[Message]:
    """Results come in as their tools finish. Most templates write no ids, so the model pairs them by their order."""
    ordered: list[Message] = []
    for is_result, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        calls = _calls_of(ordered[-1]) if is_result and ordered else []
        places = {str(call["id"]): at for at, call in enumerate(calls) if call.get("id")}
        if calls and len(places) == len(calls) and all(str(each.get("tool_call_id")) in places for each in run):
            run = [run[at] for _, at in sorted((places[str(each["tool_call_id"])], at) for at, each in enumerate(run))]
        ordered += run
    return ordered


def _regular(messages: Sequence[Message], id_form: str) -> list[Message]:
    """Each call gets a new id, a type and an object of arguments, and each result its call's id and name."""
    regular: list[Message] = []
    unanswered: list[tuple[Any, str, str]] = []  # the old id, the new one and the name
    count = 0
    for message in messages:
        if calls := _calls_of(message):
            unanswered, renamed = [], []
            for call in calls:
                name = str(call["function"].get("name"))
                unanswered.append((call.get("id"), new_id := id_form.format(name=name, index=count), name))
                function = {"name": name, "arguments": _arguments_of(call)}
                renamed.append({**call, "id": new_id, "type": "function", "function": function})
                count += 1
            message = {**message, "tool_calls": renamed}
        elif message["role"] == "tool" and unanswered:
            at = next((at for at, each in enumerate(unanswered) if each[0] == message.get("tool_call_id")), 0)
            _, new_id, name = unanswered.pop(at)
            message = {**message, "tool_call_id": new_id, "name": name}
        regular.append(message)
    return regular


def _one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Calls that were made at once become turns, each followed by its result."""
    turns: list[Message] = []
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if len(calls := _calls_of(message)) < 2:
            turns.append(message)
            continue
        results = []
        while at < len(messages) and messages[at]["role"] == "tool":
            results.append(messages[at])
            at += 1
        by_id = {str(result.get("tool_call_id")): result for result in results}
        is_matched = len(by_id) == len(results) and by_id.keys() <= {str(call.get("id")) for call in calls}
        for place, call in enumerate(calls):
            turns.append({**({"role": "assistant", "content": ""} if place else message), "tool_calls": [call]})
            if not is_matched:
                turns += results[place : place + 1]
            elif result := by_id.pop(str(call.get("id")), None):
                turns.append(result)
        turns += () if is_matched else results[len(calls) :]
    return turns


def _with_text_as_thought(message: Message) -> Message:
    """gpt-oss has one place for both, before a call."""
    thought, text = message.get("thinking"), message["content"]
    if message.get("tool_calls") and thought and text and isinstance(text, str):
        return {**message, "thinking": f"{thought}\n\n{text}", "content": ""}
    return message


def _with_written_calls(message: Message, layout: CallLayout) -> Message:
    """For a template that only describes the format, and expects calls in the text."""
    if not (calls := _calls_of(message)) or not isinstance(text := message["content"], str):
        return message
    written = layout.write([(str(call["function"].get("name")), _arguments_of(call)) for call in calls])
    gap = "\n" if text and filled(layout.between) == "\n" and not layout.open else ""
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": text + gap + written}


def _with_tool_prompt(messages: Sequence[Message], tools: Sequence[Message], layout: CallLayout) -> list[Message]:
    listed = "\n".join(as_json(tool["function"]) for tool in tools)
    example = layout.write([("tool_name", {"argument_name": "value"})])
    prompt = f"## Tools\n\nYou can call these tools:\n\n{listed}\n\nWrite a call in exactly this form:\n\n{example}"
    first, *rest = messages
    if first["role"] == "system" and isinstance(first["content"], str):
        return [{**first, "content": f"{first['content']}\n\n{prompt}"}, *rest]
    return [{"role": "system", "content": prompt}, *messages]
