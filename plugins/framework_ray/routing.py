"""Which replica gets a request: the one that has its prefix, unless that one is too far behind."""

import itertools
import json
from collections.abc import Sequence

from framework.backend import PreparedRequest

_BLOCK_TOKENS = 16
_CHARACTERS_A_TOKEN = 4
_LONGEST_PREFIX = 512  # blocks
_REMEMBERED = 1 << 15  # blocks, for each replica
_BLOCKS_A_REQUEST = 4  # the prefix that is worth a queue one request longer


def prefix_keys(request: PreparedRequest) -> list[int]:
    """One for each whole block of the prompt, and all that comes before it."""
    source = request.source
    prompt: Sequence[object] = request.prompt_token_ids
    size = _BLOCK_TOKENS
    if not prompt:
        prompt, size = source.prompt or json.dumps(source.messages), size * _CHARACTERS_A_TOKEN
    keys = [hash((source.adapter, *source.images))]
    for start in range(0, min(len(prompt) // size, _LONGEST_PREFIX) * size, size):
        keys.append(hash((keys[-1], *prompt[start : start + size])))
    return keys[1:]


class Prefixes:
    """What one replica was sent lately, and so is likely to have cached."""

    def __init__(self) -> None:
        self._keys: dict[int, None] = {}

    def cost(self, keys: Sequence[int], load: int) -> tuple[int, int]:
        shared = sum(1 for _ in itertools.takewhile(self._keys.__contains__, keys))
        return load * _BLOCKS_A_REQUEST - shared, load

    def add(self, keys: Sequence[int]) -> None:
        for key in reversed(keys):  # a prefix's start is forgotten last
            self._keys.pop(key, None)
            self._keys[key] = None
        if len(self._keys) > 2 * _REMEMBERED:
            self._keys = dict.fromkeys(list(self._keys)[-_REMEMBERED:])
