"""Each task's seed follows from its place in the run, so that it is the same whenever the task starts."""

import hashlib
from collections.abc import Sequence

_SEED_BITS = 53  # survives JSON readers that hold numbers as doubles


def derive_seed(seed: int, path: Sequence[int]) -> int:
    """A controller's first task inherits its seed, so wrapping a task in a controller does not change its draw."""
    steps = list(path)
    while steps and steps[-1] == 0:
        steps.pop()
    if not steps:
        return seed
    digest = hashlib.blake2b(repr((seed, steps)).encode(), digest_size=8, person=b"controller").digest()
    return int.from_bytes(digest, "little") >> (64 - _SEED_BITS)
