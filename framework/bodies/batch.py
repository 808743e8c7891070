"""A body in a batch file, read as the server would read it."""

from collections.abc import Callable, Mapping
from typing import Any

from framework.bodies.chat import read_chat, read_completion
from framework.bodies.common import Arguments, InputPolicy
from framework.bodies.fields import Fields, shown
from framework.bodies.messages import read_messages
from framework.bodies.responses import read_responses
from framework.contract.errors import InvalidRequestError

# These shape the server's reply, and a job's rows have a shape of their own.
_ABOUT_THE_REPLY = (
    *("model", "stream", "stream_options", "request_id"),
    *("return_token_ids", "return_tokens_as_token_ids", "return_details"),
)


def _one_completion(fields: Fields, policy: InputPolicy) -> Arguments:
    request, config = read_completion(fields)
    fields.refuse_unless({"echo": (False,), "add_special_tokens": (True,)})
    prompt = fields.require("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise InvalidRequestError(f"a row has one answer, so give each of its {len(prompt)} prompts a row")
        (prompt,) = prompt
    return Arguments(request | {"prompt_token_ids" if isinstance(prompt, list) else "prompt": prompt}, config)


def _chat_or_completion(fields: Fields, policy: InputPolicy) -> Arguments:
    """Batch files often leave the url out, so the body tells which it is."""
    return (_one_completion if "prompt" in fields else read_chat)(fields, policy)


_READERS: dict[str, Callable[[Fields, InputPolicy], Arguments]] = {
    "/completions": _chat_or_completion,
    "/responses": read_responses,
    "/messages": read_messages,
}


def body_fields(url: str, body: Mapping[str, Any]) -> dict[str, Any]:
    """What the body gives, under the names of InferRequest and RequestConfig, and its other fields under their own."""
    if (read := _READERS.get(url[url.rfind("/") :])) is None:
        routes = "/chat/completions, /completions, /responses and /messages"
        raise InvalidRequestError(f"the url is {shown(url)}, and only {routes} can be answered")
    fields = Fields(dict(body), trusted=True)
    fields.allow(*_ABOUT_THE_REPLY)
    request, config = read(fields, InputPolicy())
    return fields.finish() | request | config
