"""OpenAI's /v1/responses. Each part of the reply is one output item."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from framework.backend import TokenLogprob, TopLogprob
from framework.bodies import Arguments, Fields, messages_from_items, read_responses
from framework_server.apis.openai import reasoning_tokens
from framework_server.apis.single_choice import SingleChoiceHandler, build_call
from framework_server.failures import ErrorFormat, HttpError
from framework_server.handler import RequestContext
from framework_server.parts import Part, PartEvent
from framework_server.store import new_key

_ID_PREFIXES = {"thinking": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {"thinking": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_TEXTS = ("content", "reasoning_content")  # of a message, which a reply to a prefill goes on with
# A response repeats these as the request gave them.
_REPEATED: dict[str, Any] = {
    **dict.fromkeys(("instructions", "previous_response_id", "max_output_tokens", "reasoning", "prompt_cache_key")),
    "metadata": {},
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "truncation": "disabled",
    "background": False,
}


def _read(fields: Fields, context: RequestContext) -> Arguments:
    store, items = context.store, dict[str, Any]()

    def find_item(item_id: str) -> Any:
        if item_id not in items:
            items.update(store.items(item_id))
        return items[item_id]

    previous = fields.get("previous_response_id", str)
    earlier = [] if previous is None else store.messages(previous)
    for message in earlier:  # its images count against the limits as new ones do
        for part in message["content"] if isinstance(message["content"], list) else ():
            if part["type"] == "image_url":
                context.policy.read_image(part["image_url"]["url"])
    return read_responses(fields, context.policy, earlier, find_item)


def count_input_tokens(fields: Fields, context: RequestContext) -> dict[str, Any]:
    call = build_call(fields, _read(fields, context), context.model)
    return {"object": "response.input_tokens", "input_tokens": len(context.model.tokenize(call.request))}


class ResponsesHandler(SingleChoiceHandler):
    def __init__(self, fields: Fields, context: RequestContext) -> None:
        arguments = _read(fields, context)
        self._stores = fields.get("store", bool, True)
        fields.get("metadata", dict)
        super().__init__(call := build_call(fields, arguments, context.model), context.model)
        self._context, self._key = context, new_key()
        self._conversation = arguments.request["messages"][1 if fields.get("instructions") else 0 :]
        self._header = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self._model_name,
            **{name: fields.get(name, default=default) for name, default in _REPEATED.items()},
            "tools": [
                {"type": "function", "parameters": None, "strict": False} | tool for tool in fields.get("tools") or ()
            ],
            "temperature": call.config.temperature,
            "top_p": call.config.top_p,
        }
        self._items: dict[int, dict[str, Any]] = {}  # those that are done
        self._sequence_number = -1
        self._logprobs_sent = self._logprobs_done = 0

    def _first_events(self) -> Iterable[Any]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response("in_progress"))

    def _part_events(self, event: PartEvent) -> Iterator[Any]:
        part = event.part
        place = {"item_id": self._item_id(part), "output_index": part.index}
        place |= {} if part.kind == "call" else {"content_index": 0}
        name = _EVENT_NAMES[part.kind]
        if event.action == "open":
            yield self._event("output_item.added", output_index=part.index, item=self._item(part, "in_progress", None))
            if part.kind != "call":
                yield self._event("content_part.added", **place, part=_content(part, "", []))
        elif event.action == "delta":
            scores = {}
            if part.kind == "text":
                scores = {"logprobs": _logprobs(self._logprobs[self._logprobs_sent :])}
                self._logprobs_sent = len(self._logprobs)
            yield self._event(f"{name}.delta", **place, delta=event.delta, **scores)
        else:
            yield from self._closing_events(part, name, place)

    def _closing_events(self, part: Part, name: str, place: dict[str, Any]) -> Iterator[Any]:
        if part.kind == "call":
            item = self._item(part, "incomplete" if part.is_broken else "completed", None)
            yield self._event(f"{name}.done", **place, name=part.name, arguments=part.text)
        else:
            entries = self._logprobs[self._logprobs_done :] if part.kind == "text" else []
            self._logprobs_done += len(entries)
            self._logprobs_sent = max(self._logprobs_sent, self._logprobs_done)
            content = _content(part, part.text, _logprobs(entries))
            is_cut = self._finish_reason in _INCOMPLETE and part is self._stream.parts[-1]
            item = self._item(part, "incomplete" if is_cut else "completed", content)
            scores = {"logprobs": content["logprobs"]} if part.kind == "text" else {}
            yield self._event(f"{name}.done", **place, text=content["text"], **scores)
            yield self._event("content_part.done", **place, part=content)
        self._items[part.index] = item
        yield self._event("output_item.done", output_index=part.index, item=item)

    def _close_parts(self) -> Iterator[Any]:
        if not self._stream.parts:  # clients expect a message, even an empty one
            for event in self._stream.open_empty_text():
                yield from self._part_events(event)
        yield from super()._close_parts()

    def _final_body(self) -> dict[str, Any]:
        reason, usage = _INCOMPLETE.get(self._finish_reason or ""), self._usage
        cached = {"cached_tokens": usage.prompt_tokens_details.cached_tokens, "cache_write_tokens": 0}
        body: dict[str, Any] = self._response("incomplete" if reason else "completed") | {
            "incomplete_details": {"reason": reason} if reason else None,
            "completed_at": None if reason else int(time.time()),
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": cached,
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": reasoning_tokens(usage) or 0},
                "total_tokens": usage.total_tokens,
            },
        }
        if self._stores:
            said = messages_from_items([Fields(item) for item in body["output"]], self._context.policy)
            earlier = self._conversation
            if self.calls[0].request.continue_final_message and earlier and earlier[-1]["role"] == "assistant":
                *earlier, prefill = earlier
                rest = {name: prefill.get(name, "") + text for name, text in said[0].items() if name in _TEXTS}
                said[0] = prefill | said[0] | rest
            body["store"] = self._context.store.put(self._key, body, earlier + said)
        return body

    def _final_events(self) -> Iterable[Any]:
        body = self._final_body()
        yield self._event(body["status"], response=body)

    def error_events(self, error: HttpError, error_format: ErrorFormat) -> Iterable[Any]:
        code = (
            "rate_limit_exceeded"
            if error.status == 429
            else "server_error"
            if error.status >= 500
            else "invalid_prompt"
        )
        problem = {"code": code, "message": error.message}
        yield self._event("failed", response=self._response("failed") | {"error": problem, "store": False})
        # OpenAI's client raises only for an event that has an `error`.
        yield self._event("", **problem, param=None, error=error_format(error)[1]["error"]) | {"type": "error"}

    def _response(self, status: str) -> dict[str, Any]:
        output = [self._items[index] for index in sorted(self._items)]
        state = {"status": status, "error": None, "incomplete_details": None, "output": output, "store": self._stores}
        return self._header | state | self._extras

    def _event(self, name: str, /, **fields: Any) -> dict[str, Any]:
        self._sequence_number += 1
        return {"type": f"response.{name}", "sequence_number": self._sequence_number, **fields}

    def _item_id(self, part: Part) -> str:
        return f"{_ID_PREFIXES[part.kind]}_{self._key}{part.index:02x}"

    def _item(self, part: Part, status: str, content: dict[str, Any] | None) -> dict[str, Any]:
        item = {"id": self._item_id(part), "status": status}
        if part.kind == "call":
            arguments = "" if status == "in_progress" else part.text
            return item | {"type": "function_call", "call_id": part.call_id, "name": part.name, "arguments": arguments}
        kind = {"type": "message", "role": "assistant"} if part.kind == "text" else {"type": "reasoning", "summary": []}
        return {**item, **kind, "content": [content] if content else []}


def _content(part: Part, text: str, logprobs: list[dict[str, Any]]) -> dict[str, Any]:
    if part.kind == "thinking":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def _logprobs(entries: Sequence[TokenLogprob]) -> list[dict[str, Any]]:
    def token(entry: TopLogprob) -> dict[str, Any]:
        return {"token": entry.token, "logprob": entry.logprob, "bytes": entry.bytes}

    return [token(entry) | {"top_logprobs": [*map(token, entry.top_logprobs)]} for entry in entries]
