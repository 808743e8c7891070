"""Keeps clients from filling the log."""

import logging
import time

_LOGGERS = ("framework.server", "uvicorn.error", "asyncio")
_WINDOW_SECONDS = 60
_MOST_IN_A_WINDOW = 10


class RepeatFilter(logging.Filter):
    """Passes a few records a minute from each line of code, and then says how many it left out."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[tuple[str, int], tuple[float, int]] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        source, now = (record.pathname, record.lineno), time.monotonic()
        since, count = self._seen.get(source, (now, 0))
        if now - since >= _WINDOW_SECONDS:
            if count > _MOST_IN_A_WINDOW:
                record.msg = f"{record.msg} ({count - _MOST_IN_A_WINDOW} like it were left out)"
            since, count = now, 0
        self._seen[source] = since, count + 1
        return count < _MOST_IN_A_WINDOW


def limit_repeats() -> None:
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(RepeatFilter())
