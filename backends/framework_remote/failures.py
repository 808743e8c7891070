"""What a server's refusal means, and whether asking again can help."""

import email.utils
import math
import re
import time
from collections.abc import Mapping
from typing import Any

from framework import AccessError, EngineError, InferError, InvalidRequestError, UnsupportedError

_STATUSES = {
    **dict.fromkeys(("invalid_request_error", "invalid_prompt", "context_length_exceeded", "invalid_image"), 400),
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "validation": 422,
    "generation": 424,
    **dict.fromkeys(("overloaded", "rate_limit_error", "rate_limit_exceeded"), 429),
}
_NO_ACCESS = {"insufficient_quota", "invalid_api_key", "billing_error", "billing_hard_limit_reached"}
_NO_ACCESS_AS_400 = re.compile(r"credit balance is too low|API key (not valid|expired)")  # Anthropic's and Gemini's
_MODERATED = {"content_filter", "content_policy_violation", "moderation_blocked"}


class TransientError(EngineError):
    """It may go well next time. Callers see a plain EngineError, once the retries are spent."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class UnreachableError(TransientError):
    """No request reached the model."""


class ModelChangedError(UnreachableError):
    """The server runs another model than at load. Callers see a LoadError, once no other server can answer."""


class ForbiddenError(AccessError):
    """A revoked key, or a route that a gateway keeps closed."""


class NoSuchRouteError(EngineError):
    """The server lacks the route."""


def error_for(status: int, message: str, reply: Any = None, retry_after: float | None = None) -> InferError:
    details = _details(reply)
    codes = {str(details.get(name)) for name in ("code", "type")}
    if status == 401:
        return AccessError(f"{message} (pass api_key or api_key_env)")
    if status == 402 or codes & _NO_ACCESS or (status == 400 and _NO_ACCESS_AS_400.search(message)):
        return AccessError(message)
    is_moderated = codes & _MODERATED or "flagged_input" in str(details.get("metadata"))  # the second is OpenRouter's
    if status in (400, 413, 422) or (status == 403 and is_moderated):
        return InvalidRequestError(message)
    if status == 403:
        return ForbiddenError(message)
    if status in (404, 405, 501):
        return NoSuchRouteError(message)
    if status in (408, 425, 429) or status >= 500:
        return TransientError(message, retry_after)
    return EngineError(message)


def missing_logprobs(what: str = "logprobs", hint: str = "") -> UnsupportedError:
    return UnsupportedError(f"the server left out the {what} that were asked for{hint}")


def _details(reply: Any) -> Mapping[str, Any]:
    if isinstance(reply, list) and len(reply) == 1:  # Gemini's
        reply = reply[0]
    if not isinstance(reply, Mapping):
        return {}
    return _failed_part(reply) or reply


def _failed_part(reply: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """An error may be the reply, or lie in it, in its choice, or in the response that an event holds."""
    choices = reply.get("choices")
    for part in (reply, reply.get("response"), *(choices if isinstance(choices, list) else ())):
        if isinstance(part, Mapping) and (error := part.get("error")):
            return error if isinstance(error, Mapping) else part
    return reply if "error" in (reply.get("object"), reply.get("type")) else None


def message_in(reply: Any) -> str:
    details = _details(reply)
    return str(next((details[name] for name in ("message", "error", "detail") if details.get(name)), reply))


def status_in(reply: Any) -> int | None:
    """The status of an error that came inside a reply with status 200, or None if it is no error."""
    if not isinstance(reply, Mapping) or (details := _failed_part(reply)) is None:
        return None
    for name in ("code", "http_status_code", "status_code"):
        if isinstance(details.get(name), int):
            return int(details[name])
    names = (str(details.get(name)) for name in ("code", "type", "error_type"))
    return next((_STATUSES[name] for name in names if name in _STATUSES), 500)


def retry_after_in(headers: Mapping[str, str]) -> float | None:
    """Seconds, from a number or an HTTP date."""
    text = headers.get("retry-after", "")
    try:
        seconds = float(text)
    except ValueError:
        date = email.utils.parsedate_tz(text)
        seconds = email.utils.mktime_tz(date) - time.time() if date else math.nan
    return None if math.isnan(seconds) else max(seconds, 0)
