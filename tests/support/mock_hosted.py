"""OpenAI's Responses and Anthropic's Messages. Requests and replies are validated against the official packages' types.

Both models think, call each tool that has no result yet, and then say the last text back.
"""

import functools
import json
import re
from collections.abc import Iterable

import pydantic
from mock_openai import MockOpenAI
from mock_server import MockServer, Reply

ARGUMENTS = '{"unit": "miles"}'
THOUGHT = ["Let me ", "see."]


@functools.cache
def _adapter(kind):
    return pydantic.TypeAdapter(kind)


def _plain(value):
    """pydantic validates an `Iterable` only as it is read."""
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    return [*map(_plain, value)] if isinstance(value, Iterable) and not isinstance(value, str) else value


def require_type(kind, value):
    """For a request's TypedDict, which drops the fields that it does not know."""
    assert _plain(_adapter(kind).validate_python(value)) == value


def refusal(message, status=400, **fields):
    return Reply({"error": {"type": "invalid_request_error", "message": message, **fields}}, status)


def _words(text, limit):
    words = re.findall(r"\s*\S+|\s+", text)
    return words[:limit], words[:limit] != words


class MockReasoningOpenAI(MockOpenAI):
    """A model of the kind that refuses `stop` and `temperature`, and tools on the chat route."""

    has_chat = True

    def route_v1_chat_completions(self, body):
        if not self.has_chat:
            return refusal("This model is only supported in v1/responses and not in v1/chat/completions.", 404)
        if "tools" in body and body.get("reasoning_effort") != "none":
            return refusal("Function tools with reasoning_effort are not supported. Please use /v1/responses instead.")
        if "max_tokens" in body:
            return refusal("Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
        for name in body.keys() & {"stop", "top_p", "presence_penalty", "frequency_penalty"}:
            return refusal(f"Unsupported parameter: '{name}' is not supported with this model.", param=name)
        if body.get("temperature", 1) != 1 and body.get("reasoning_effort") != "none":
            return refusal("Unsupported value: 'temperature' does not support 0 with this model.", param="temperature")
        return super().route_v1_chat_completions(body)

    def route_v1_responses(self, body):
        from openai.types import responses as types

        for item in body["input"]:
            kinds = {
                "message": types.EasyInputMessageParam,
                "reasoning": types.ResponseReasoningItemParam,
                "function_call": types.ResponseFunctionToolCallParam,
                "function_call_output": types.response_input_param.FunctionCallOutput,
            }
            require_type(kinds[item["type"]], item)
            if item["type"] == "reasoning" and item.get("encrypted_content") != "sealed":
                return refusal(f"Item with id '{item['id']}' not found.", 404)
        for tool in body.get("tools", ()):
            require_type(types.FunctionToolParam, tool)
        rest = {name: value for name, value in body.items() if name not in ("input", "tools", "stream")}
        require_type(types.response_create_params.ResponseCreateParamsBase, rest)
        if "temperature" in body:
            return refusal("Unsupported parameter: 'temperature' is not supported with this model.")
        events = [{**each, "sequence_number": at} for at, each in enumerate(self._events(body))]
        for each in events:
            _adapter(types.ResponseStreamEvent).validate_python(each)
        return iter(events) if body["stream"] else events[-1]["response"]

    def _events(self, body):
        response = {"id": "resp_1", "object": "response", "created_at": 1, "model": "echo-2026", "output": []}
        response |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "error": None}
        yield {"type": "response.created", "response": response | {"status": "in_progress"}}
        summary = [{"type": "summary_text", "text": text} for text in THOUGHT]
        sealed = "sealed" if "reasoning.encrypted_content" in body.get("include", ()) else None
        output = [{"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": sealed, "status": None}]
        for at, part in enumerate(summary):
            place = {"item_id": "rs_1", "output_index": 0, "summary_index": at}
            yield {"type": "response.reasoning_summary_part.added", "part": part | {"text": ""}, **place}
            yield {"type": "response.reasoning_summary_text.delta", "delta": part["text"], **place}
        last, words, is_cut = body["input"][-1], [], False
        for at, tool in enumerate(body.get("tools", ()) if last["type"] == "message" else (), 1):
            item = {"type": "function_call", "id": f"fc_{at}", "call_id": f"call_{at}", "name": tool["name"]}
            yield {"type": "response.output_item.added", "output_index": at, "item": item | {"arguments": ""}}
            for part in (ARGUMENTS[:5], ARGUMENTS[5:]):
                yield {
                    "type": "response.function_call_arguments.delta",
                    "item_id": item["id"],
                    "output_index": at,
                    "delta": part,
                }
            output.append(item | {"arguments": ARGUMENTS})
            yield {"type": "response.output_item.done", "output_index": at, "item": output[-1]}
        if len(output) == 1:
            said = last.get("output") or last["content"]
            words, is_cut = _words(said if isinstance(said, str) else said[-1]["text"], body.get("max_output_tokens"))
            for word in words:
                place = {"item_id": "msg_1", "output_index": 1, "content_index": 0}
                yield {"type": "response.output_text.delta", "delta": word, "logprobs": [], **place}
            content = [{"type": "output_text", "text": "".join(words), "annotations": []}]
            item = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
            output.append(item | {"content": content, "phase": "final_answer"})
        usage = {"input_tokens": 7, "output_tokens": len(words), "total_tokens": 7 + len(words)}
        usage["input_tokens_details"] = {"cached_tokens": 3, "cache_write_tokens": 0}
        usage["output_tokens_details"] = {"reasoning_tokens": 2}
        status = "incomplete" if is_cut else "completed"
        ending = {"status": status, "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None}
        yield {"type": f"response.{status}", "response": response | ending | {"output": output, "usage": usage}}


class MockAnthropic(MockServer):
    adaptive = True
    stop_reason = None  # in place of its own

    def route_v1_models(self, _):
        return {"data": [{"id": "echo", "type": "model"}]}

    def route_v1_models_echo(self, _):
        thinking = {"supported": True, "types": {"adaptive": {"supported": self.adaptive}}}
        return {"id": "echo", "max_input_tokens": 200_000, "max_tokens": 64_000, "capabilities": {"thinking": thinking}}

    def answer(self, seen):
        if seen.headers.get("anthropic-version") != "2023-06-01":
            return refusal("anthropic-version: header is required")
        return super().answer(seen)

    def route_v1_messages(self, body):
        from anthropic import types

        sampling = ("temperature", "top_p", "top_k")  # which only older models take, and the package no longer names
        blocks = {
            "text": types.TextBlockParam,
            "image": types.ImageBlockParam,
            "thinking": types.ThinkingBlockParam,
            "redacted_thinking": types.RedactedThinkingBlockParam,
            "tool_use": types.ToolUseBlockParam,
            "tool_result": types.ToolResultBlockParam,
        }
        fields = types.message_create_params.MessageCreateParamsStreaming.__annotations__
        assert body.keys() <= {*fields, *sampling} and body["stream"] is True
        kinds = {"thinking": types.ThinkingConfigParam, "output_config": types.OutputConfigParam}
        for name, kind in (kinds | {"tool_choice": types.ToolChoiceParam}).items():
            if name in body:
                require_type(kind, body[name])
        for tool in body.get("tools", ()):
            require_type(types.ToolParam, tool)
        for block in (*body.get("system", ()), *(each for turn in body["messages"] for each in turn["content"])):
            require_type(blocks[block["type"]], block)
        for name in sampling if self.adaptive else ():
            if name in body:
                return refusal(f"`{name}` is deprecated for this model.")
        if problem := self._problem(body):
            return refusal(problem)
        events = list(self._events(body))
        for each in events:
            _adapter(types.RawMessageStreamEvent).validate_python(each)
        return iter([events[0], {"type": "ping"}, *events[1:]])

    def _problem(self, body):
        turns, schema = body["messages"], json.dumps(body.get("output_config", {}).get("format", {}))
        blocks = [each for turn in turns for each in turn["content"]]
        asked = [[each["id"] for each in turn["content"] if each["type"] == "tool_use"] for turn in turns]
        answered = [[each["tool_use_id"] for each in turn["content"] if "tool_use_id" in each] for turn in turns]
        rules = {
            "max_tokens is above the model's": body["max_tokens"] <= 64_000,
            "the first message must be the user's": turns[0]["role"] == "user",
            "text blocks must be non-empty": all(each.get("text") != "" for each in blocks),
            "invalid signature": all(each.get("signature", "signed") == "signed" for each in blocks),
            "invalid id": all(re.fullmatch(r"[\w-]+", each, re.ASCII) for ids in asked for each in ids),
            "each tool_use needs a tool_result in the next message": asked[:-1] == answered[1:],
            "each stop sequence must contain non-whitespace": all(map(str.strip, body.get("stop_sequences", ()))),
            "the keyword 'maximum' is refused": '"maximum": ' not in schema.replace('\\"', ""),
            "additionalProperties must be false": schema.count('"object"') == schema.count('Properties": false'),
            "adaptive thinking is refused": self.adaptive or body.get("thinking", {}).get("type") != "adaptive",
            "budget_tokens is out of range": body.get("thinking", {}).get("budget_tokens", 1024) >= 1024,
        }
        return next((message for message, holds in rules.items() if not holds), None)

    def _events(self, body):
        usage = {"input_tokens": 4, "cache_read_input_tokens": 2, "cache_creation_input_tokens": 1, "output_tokens": 1}
        message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "echo-2026", "content": []}
        yield {"type": "message_start", "message": message | {"usage": usage}}
        blocks, last, ending = [], body["messages"][-1]["content"][-1], {"stop_reason": "end_turn"}
        if body.get("thinking", {"type": "disabled"})["type"] != "disabled":
            parts = [{"type": "thinking_delta", "thinking": text} for text in THOUGHT]
            signature = {"type": "signature_delta", "signature": "signed"}
            blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, [*parts, signature]))
            blocks.append(({"type": "redacted_thinking", "data": "sealed"}, []))
        words = []
        if "tools" in body and last["type"] == "text":
            parts = [{"type": "input_json_delta", "partial_json": part} for part in ("", ARGUMENTS[:5], ARGUMENTS[5:])]
            for at, tool in enumerate(body["tools"]):
                blocks.append(({"type": "tool_use", "id": f"toolu_{at}", "name": tool["name"], "input": {}}, parts))
            ending = {"stop_reason": "tool_use"}
        else:
            text = last.get("text") or last["content"]
            for stop in body.get("stop_sequences", ()):
                if stop in text:
                    text, ending = text.partition(stop)[0], {"stop_reason": "stop_sequence", "stop_sequence": stop}
            words, is_cut = _words(text, body["max_tokens"])
            ending = {"stop_reason": "max_tokens"} if is_cut else ending
            blocks.append(({"type": "text", "text": ""}, [{"type": "text_delta", "text": word} for word in words]))
        for index, (block, deltas) in enumerate(blocks):
            yield {"type": "content_block_start", "index": index, "content_block": block}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
        counted = {"output_tokens": len(words), "input_tokens": None, "output_tokens_details": {"thinking_tokens": 2}}
        ending = {"stop_reason": self.stop_reason} if self.stop_reason else ending
        yield {"type": "message_delta", "delta": ending, "usage": counted}
        yield {"type": "message_stop"}
