"""Keeps to a rate by spacing requests evenly, since providers enforce a minute's limit over shorter spans too."""

import asyncio
import time

_LONGEST_SLEEP = 0.25  # so that a refund is soon noticed


class RateLimiter:
    def __init__(self, per_minute: float | None) -> None:
        self._seconds_each = 60 / per_minute if per_minute else 0.0
        self._free_at = 0.0
        self._turn = asyncio.Lock()

    async def take(self, amount: float) -> None:
        """Waits until all that was taken before is paid off."""
        if not self._seconds_each:
            return
        async with self._turn:
            while (wait := self._free_at - time.monotonic()) > 0:
                await asyncio.sleep(min(wait, _LONGEST_SLEEP))
            self._free_at = time.monotonic() + amount * self._seconds_each

    def correct(self, amount: float) -> None:
        """Charges what an estimate fell short by, or refunds what it was over."""
        start = max(self._free_at, time.monotonic()) if amount > 0 else self._free_at
        self._free_at = start + amount * self._seconds_each
