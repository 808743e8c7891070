"""Seeds, and the keys of the counter-based noise. No generator has state, so nothing depends on what ran before."""

import hashlib
import secrets
import struct
from collections import Counter
from collections.abc import Sequence

_SEED_BITS = 53  # survives JSON readers that hold numbers as doubles
_NOISE = hashlib.blake2b(digest_size=8, person=b"noise")
_pack_counters = struct.Struct("<QQQ").pack


def _hash(purpose: bytes, data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8, person=purpose).digest(), "little")


def fresh_seed() -> int:
    return secrets.randbits(_SEED_BITS)


def request_key(seed: int, prompt_token_ids: Sequence[int]) -> int:
    ids = struct.pack(f"<{len(prompt_token_ids)}I", *prompt_token_ids)
    return _hash(b"request", seed.to_bytes(9, "little", signed=True) + ids)


def noise_key(key: int, choice: int, position: int) -> int:
    """Where the noise for one output token starts; a token id is the counter from there."""
    hasher = _NOISE.copy()  # it runs for every token, and this takes half the time of making one
    hasher.update(_pack_counters(key, choice, position))
    return int.from_bytes(hasher.digest(), "little")


class RepeatSeeds:
    """Gives the repeats of a prompt under one config their own seeds. The first keeps the seed it was given."""

    def __init__(self) -> None:
        self._seen: Counter[int] = Counter()

    def next(self, seed: int, prompt_token_ids: Sequence[int]) -> int:
        key = request_key(seed, prompt_token_ids)
        repeat = self._seen[key]
        self._seen[key] += 1
        return _hash(b"repeat", struct.pack("<QQ", key, repeat)) >> (64 - _SEED_BITS) if repeat else seed
