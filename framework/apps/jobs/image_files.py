"""The content of the image files that a job's rows name, as one digest whose memory does not grow with the job."""

import contextlib
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_MAX_MISSING = 10_000


class ImageFiles:
    """A file that was missing may turn up, so that its failed row can be tried again."""

    def __init__(self, folder: Path, recorded: Mapping[str, Any]) -> None:
        """`recorded` is what `settings` gave in an earlier run."""
        self._folder, self._recorded = folder, recorded
        self.rows_before: int = recorded.get("rows", 0)
        self._missing_before = set(recorded.get("missing", ()))
        self._rows, self._missing = 0, set[str]()
        self._all, self._as_before = hashlib.sha256(), hashlib.sha256()

    def add(self, index: int, name: str) -> None:
        content = self._content(name)
        if not content and len(self._missing) < _MAX_MISSING:
            self._missing.add(name)
        if name not in self._missing:
            self._all.update(content or b"missing")
        if index < self.rows_before and name not in self._missing_before:
            self._as_before.update(content or b"missing")
        self._rows = index + 1

    @property
    def have_changed(self) -> bool:
        return bool(self._recorded) and self._recorded.get("sha256") != self._as_before.hexdigest()

    @property
    def settings(self) -> dict[str, Any]:
        known = {"rows": self._rows, "sha256": self._all.hexdigest(), "missing": sorted(self._missing)}
        return known if self._rows else {}

    def _content(self, name: str) -> bytes:
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            if (path := self._folder / Path(name).expanduser()).is_file():
                with path.open("rb") as file:
                    return hashlib.file_digest(file, "sha256").digest()
        return b""
