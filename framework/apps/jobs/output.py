"""A job's log, which is also its output in plain JSON Lines. Rows are appended as they finish, and ordered at the end.

A line that may be out of place starts with its row's number; any other is the row at its position. So the file alone
says which rows are done, whenever its writer was killed.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from framework.apps.jobs.locks import open_locked
from framework.contract.errors import InvalidRequestError

ROW_NUMBER = "_row"

_SYNC_SECONDS = 5
# What a terminal obeys, what some readers take for a line break, and what UTF-8 cannot hold.
_ESCAPED = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def encoded(values: Any) -> bytes:
    text = json.dumps(values, ensure_ascii=False, allow_nan=False)
    return _ESCAPED.sub(lambda match: f"\\u{ord(match[0]):04x}", text).encode() + b"\n"


def _opening(number_column: str) -> bytes:
    return encoded({number_column: 0})[:-3]


class _Offsets:
    """Where each row's latest line starts. It is a file, so that memory does not grow with the job."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.close = self._file.close
        self.length = 0

    def get(self, index: int) -> int | None:
        stored = int.from_bytes(os.pread(self._file.fileno(), 8, 8 * index)) if index < self.length else 0
        return stored - 1 if stored else None

    def set(self, index: int, offset: int) -> None:
        os.pwrite(self._file.fileno(), (offset + 1).to_bytes(8), 8 * index)
        self.length = max(self.length, index + 1)


class Output:
    """Holds the file's lock until it is closed. Nothing in the file changes before `begin`."""

    def __init__(self, path: Path, prefix: str) -> None:
        self.path = path
        self.number_column = prefix + ROW_NUMBER
        self._real_path = path.resolve()
        self._is_new = not path.exists()
        with contextlib.ExitStack() as held:
            self._offsets = held.enter_context(contextlib.closing(_Offsets()))
            self._file = open_locked(self._real_path, held)
            self._held = held.pop_all()
        self._end = 0  # of the last whole line
        self._in_order = True
        self._synced = time.monotonic()

    @property
    def is_empty(self) -> bool:
        return not os.fstat(self._file.fileno()).st_size

    @property
    def extent(self) -> int:
        """One past the last row that has a line."""
        return self._offsets.length

    def scan(self) -> None:
        self._file.seek(0)
        size, offset, position = os.fstat(self._file.fileno()).st_size, 0, 0
        for number, line in enumerate(self._file, start=1):
            start, offset = offset, offset + len(line)
            if not line.strip():
                continue
            values = parsed_line(line)
            index = position + 1 if values is None else values.get(self.number_column, position + 1)
            if values is None and (b"\0" in line or (offset == size and line.startswith(b"{"))):
                self._in_order = False  # torn by a kill, a full disk or a power cut; its row is done again
            elif values is None or type(index) is not int or not 0 < index < 1 << 40:
                raise InvalidRequestError(f"{self.path}, line {number}: this job did not write that line")
            else:
                self._offsets.set(index - 1, start)
                self._in_order &= self.number_column not in values
                self._end = offset
            position += 1

    def starts_as(self, first_row: Mapping[str, Any]) -> bool:
        """For a file with no whole line: whether it is a job's torn first one, and not someone's own text."""
        head = os.pread(self._file.fileno(), 64, 0)
        written, _, rest = head.partition(b"\0")  # a power cut leaves NULs
        openings = (_opening(self.number_column), encoded(first_row)[:-2])
        return not rest.strip(b"\0") and any(written[: len(each)] == each[: len(written)] for each in openings)

    def matching(self, stamps: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """The longest of the stamps, which `put_in_order` gave, that the file still starts with."""
        for stamp in sorted(stamps, key=lambda each: -each.get("bytes", 0)):
            total, size = hashlib.sha256(), stamp.get("bytes", 0)
            for offset in range(0, size, 1 << 20):
                total.update(os.pread(self._file.fileno(), min(1 << 20, size - offset), offset))
            if total.hexdigest() == stamp.get("sha256"):
                return [dict(stamp)]
        return []

    def holds_only(
        self,
        prefix: str,
        stamps: Sequence[Mapping[str, Any]],
        is_answer: Callable[[Mapping[str, Any]], bool] = lambda line: False,
    ) -> bool:
        """Whether a job wrote every byte: what it last put in order, and then numbered lines, some perhaps torn."""
        opening = _opening(prefix + ROW_NUMBER)
        self._file.seek(sum(stamp["bytes"] for stamp in self.matching(stamps)))
        for line in self._file:
            is_numbered = line.startswith(opening) or opening.startswith(line.rstrip(b"\0"))
            if not (is_numbered or line.startswith(b"\0" * 16) or is_answer(parsed_line(line) or {})):
                return False
        return True

    def get(self, index: int) -> dict[str, Any] | None:
        return None if (offset := self._offsets.get(index)) is None else parsed_line(self._line_at(offset))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return filter(None, map(self.get, range(self.extent)))

    def begin(self) -> None:
        """Drops a torn last line; or, if the file was not scanned, all of it."""
        self._is_new = False
        if os.fstat(self._file.fileno()).st_size != self._end:
            self._file.truncate(self._end)
        self._file = _rebuffered(self._file)
        if self._end and os.pread(self._file.fileno(), 1, self._end - 1) != b"\n":
            self._write(b"\n")

    def append(self, index: int, values: Mapping[str, Any]) -> None:
        start, self._in_order = self._end, False
        self._write(encoded({self.number_column: index + 1, **values}))
        self._offsets.set(index, start)
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()

    def put_in_order(self, note: Callable[[dict[str, Any]], None]) -> None:
        """Replaces the file in one step, once `note` has its size and digest. After this, no row can be added."""
        if self._in_order:
            return
        ordered = self._real_path.with_name(f".{self._real_path.name}.sorting")
        try:
            ordered.unlink(missing_ok=True)  # left by a kill
            with ordered.open("xb") as file:
                shutil.copymode(self._real_path, ordered)
                position, total = 0, hashlib.sha256()
                for index in range(self.extent):
                    if (values := self.get(index)) is not None:
                        values.pop(self.number_column, None)
                        line = encoded(values if index == position else {self.number_column: index + 1, **values})
                        file.write(line)
                        total.update(line)
                        position += 1
                file.flush()
                os.fsync(file.fileno())
                note({"bytes": file.tell(), "sha256": total.hexdigest()})
            ordered.replace(self._real_path)
        finally:
            ordered.unlink(missing_ok=True)

    def close(self) -> None:
        if self._is_new and self.is_empty:
            self._real_path.unlink(missing_ok=True)
        self._held.close()
        self._file.close()

    def _line_at(self, offset: int) -> bytes:
        self._file.seek(offset)
        return self._file.readline()

    def _write(self, data: bytes) -> None:
        while data:  # unbuffered, so that a row which has finished survives a kill
            written = os.pwrite(self._file.fileno(), data, self._end)
            self._end, data = self._end + written, data[written:]


def _rebuffered(file: BinaryIO) -> BinaryIO:
    """The same open file, and so the same lock, with nothing remembered of what it held."""
    with file:
        return os.fdopen(os.dup(file.fileno()), "r+b")


def parsed_line(line: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(values := json.loads(line), dict):
            return values
    return None
