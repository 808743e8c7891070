"""The most memory that this process and its children hold while something runs."""

import contextlib
import threading
from typing import Self

import psutil

_INTERVAL_SECONDS = 0.1


class PeakMemory:
    """Sampled, because the system's own peak cannot be reset everywhere, and leaves out children."""

    def __enter__(self) -> Self:
        self.bytes = 0
        own = psutil.Process()
        self._processes = [own, *own.children(recursive=True)]  # found once, since it reads every process
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._done.wait(_INTERVAL_SECONDS):
            self._sample()
        self._sample()

    def _sample(self) -> None:
        total = 0
        for process in self._processes:
            with contextlib.suppress(psutil.Error):  # a child has ended
                total += process.memory_info().rss
        self.bytes = max(self.bytes, total)
