"""The bodies of OpenAI's batch rows, as format 1 read them."""

from collections.abc import Mapping
from typing import Any

from framework.apps.jobs.row import Row
from framework.contract.errors import InvalidRequestError

_ROUTES = ("/chat/completions", "/completions")
_NO_BEARING = ("model", "user", "metadata", "store", "stream", "stream_options", "safety_identifier")


def body_fields(row: Row, body: Mapping[str, Any]) -> dict[str, Any]:
    """The body under the names of InferRequest and RequestConfig, and whatever else it holds under its own."""
    if not str(url := row.columns.get("url", _ROUTES[0])).endswith(_ROUTES):
        raise InvalidRequestError(f"the url is {url!r:.60}, and only {' and '.join(_ROUTES)} can be answered")
    fields = {name: value for name, value in body.items() if value is not None and name not in _NO_BEARING}
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    if isinstance(fields.get("messages"), list):
        fields["messages"] = [_as_system(message) for message in fields["messages"]]
    if isinstance(fields.get("prompt"), list):
        fields["prompt_token_ids"] = fields.pop("prompt")
    if type(fields.get("logprobs")) is int:  # the completions route's form
        fields.update(logprobs=True, top_logprobs=fields["logprobs"])
    if fields.get("echo") is False:
        del fields["echo"]
    match fields.pop("response_format", None):
        case None | {"type": "text"}:
            pass
        case {"type": "json_object"}:
            fields["json_schema"] = {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            fields["json_schema"] = schema
        case other:
            raise InvalidRequestError(f"response_format must be text, json_object or json_schema, not {other!r:.60}")
    return fields


def _as_system(message: Any) -> Any:
    """Templates do not know OpenAI's new name for a system message."""
    return message | {"role": "system"} if isinstance(message, dict) and message.get("role") == "developer" else message
