"""Options that prove to be inexact only once the server has answered."""

import logging

from framework import UnsupportedError

logger = logging.getLogger("framework.remote")


class InexactOptions:
    def __init__(self, backend: str, *, refuses: bool) -> None:
        self._backend = backend
        self._refuses = refuses
        self._warned: set[str] = set()

    def report(self, name: str, reason: str) -> None:
        """Warns once, or with `on_inexact="error"` raises."""
        if self._refuses:
            raise UnsupportedError(f"the {self._backend} backend cannot do {name:.80} as written ({reason})")
        if name not in self._warned:
            self._warned.add(name)
            logger.warning("%.80s is inexact on the %s backend: %s", name, self._backend, reason)
