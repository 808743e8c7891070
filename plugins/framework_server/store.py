"""The responses that `previous_response_id` can name. They are kept in memory, and the least recently used go first."""

import re
import secrets
import threading
from collections import OrderedDict
from typing import Any, NamedTuple

import pydantic_core

from framework.bodies import shown
from framework_server.failures import HttpError

_KEY_BYTES = 20
_KEY = rf"_([0-9a-f]{{{2 * _KEY_BYTES}}})"  # in the id of a response, and of each of its items
_OVERHEAD_BYTES = 400  # of Python's objects, for each response


def new_key() -> str:
    """Knowing it is the only right to a stored response, so it cannot be guessed."""
    return secrets.token_hex(_KEY_BYTES)


class _Stored(NamedTuple):
    """As JSON, so that its size is known and no reader can change it."""

    body: bytes
    messages: bytes  # the whole conversation, so that it outlives the responses before it

    @property
    def size(self) -> int:
        return len(self.body) + len(self.messages) + _OVERHEAD_BYTES


class ResponseStore:
    def __init__(self, max_bytes: int) -> None:
        self.size = 0
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._stored: OrderedDict[str, _Stored] = OrderedDict()

    def put(self, key: str, body: dict[str, Any], messages: list[dict[str, Any]]) -> bool:
        """False for one that is larger than the whole store."""
        stored = _Stored(pydantic_core.to_json(body), pydantic_core.to_json(messages))
        if stored.size > self._max_bytes:
            return False
        with self._lock:
            self._stored[key] = stored
            self.size += stored.size
            while self.size > self._max_bytes:
                self.size -= self._stored.popitem(last=False)[1].size
        return True

    def body(self, response_id: str) -> bytes:
        return self._find(response_id.removeprefix("resp_"), "response", response_id).body

    def messages(self, response_id: str) -> list[dict[str, Any]]:
        stored = self._find(response_id.removeprefix("resp_"), "previous_response", response_id)
        return list(pydantic_core.from_json(stored.messages))

    def items(self, item_id: str) -> dict[str, Any]:
        """By their ids, the output items of the response that has this one."""
        key = found[1] if (found := re.search(_KEY, item_id)) else ""
        output = pydantic_core.from_json(self._find(key, "item", item_id).body)["output"]
        items = {item["id"]: item for item in output}
        if item_id not in items:
            raise _not_found("item", item_id)
        return items

    def delete(self, response_id: str) -> None:
        with self._lock:
            if (stored := self._stored.pop(response_id.removeprefix("resp_"), None)) is None:
                raise _not_found("response", response_id)
            self.size -= stored.size

    def size_named_in(self, body: bytes | bytearray) -> int:
        """How many stored bytes a request may bring in."""
        keys = {key.decode() for key in re.findall(_KEY.encode(), body)}
        return sum(stored.size for key in keys if (stored := self._stored.get(key)))

    def _find(self, key: str, what: str, name: str) -> _Stored:
        with self._lock:
            if key not in self._stored:
                raise _not_found(what, name)
            self._stored.move_to_end(key)
            return self._stored[key]


def _not_found(what: str, name: str) -> HttpError:
    cause = "it was not stored, the server has restarted, or newer ones have filled --max-store-bytes"
    return HttpError(404, f"there is no {what.replace('_', ' ')} {shown(name)}: {cause}", f"{what}_not_found")
