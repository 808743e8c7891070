"""Joining the deltas of a streamed message, as OpenAI's protocol defines them."""

import copy
from collections.abc import Mapping
from typing import Any

_REPEATED = ("id", "type", "name")  # some servers send these whole in every delta


def merge_delta(whole: dict[str, Any], delta: Mapping[str, Any]) -> None:
    """Text is appended, objects are merged, and a list's items are matched by their `index`."""
    for name, value in delta.items():
        old = whole.get(name)
        if isinstance(old, str) and isinstance(value, str):
            whole[name] = (old or value) if name in _REPEATED else old + value
        elif isinstance(old, dict) and isinstance(value, Mapping):
            merge_delta(old, value)
        elif isinstance(value, list):
            whole[name] = old if isinstance(old, list) else []
            for item in value:
                _merge_item(whole[name], item)
        elif value is not None:
            whole[name] = copy.deepcopy(value)


def _merge_item(items: list[Any], item: Any) -> None:
    if isinstance(item, Mapping) and "index" in item:
        for earlier in items:
            if isinstance(earlier, dict) and earlier.get("index") == item["index"]:
                merge_delta(earlier, item)
                return
    items.append(copy.deepcopy(item))
