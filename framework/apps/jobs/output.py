"""A job's output. Rows are appended as they finish, and put in order at the end.

A line that may be out of place starts with its row's number; any other is the row at its position. So the file alone
says which rows are done, whenever its writer was killed.
"""

import contextlib
import fcntl
import json
import logging
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from framework.contract.errors import InvalidRequestError

logger = logging.getLogger(__name__)

ROW_NUMBER = "_row"

_SYNC_SECONDS = 5
_LINE_BREAKS = re.compile("[\x85\u2028\u2029\ud800-\udfff]")  # to some readers; and what UTF-8 cannot hold


def _encoded(values: Mapping[str, Any]) -> bytes:
    text = json.dumps(values, ensure_ascii=False, allow_nan=False)
    return _LINE_BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", text).encode() + b"\n"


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
        self._offsets = _Offsets()
        self._is_new = not path.exists()
        self._file = _locked(self._real_path)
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
            values = _parsed(line)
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

    def get(self, index: int) -> dict[str, Any] | None:
        return None if (offset := self._offsets.get(index)) is None else _parsed(self._line_at(offset))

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
        self._write(_encoded({self.number_column: index + 1, **values}))
        self._offsets.set(index, start)
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()

    def put_in_order(self) -> None:
        """Replaces the file in one step. After this, rows can be read but not added."""
        if self._in_order:
            return
        ordered = self._real_path.with_name(f".{self._real_path.name}.sorting")
        try:
            ordered.unlink(missing_ok=True)  # left by a kill
            with ordered.open("xb") as file:
                shutil.copymode(self._real_path, ordered)
                position = 0
                for index in range(self.extent):
                    if (values := self.get(index)) is not None:
                        values.pop(self.number_column, None)
                        file.write(_encoded(values if index == position else {self.number_column: index + 1, **values}))
                        position += 1
                file.flush()
                os.fsync(file.fileno())
            ordered.replace(self._real_path)
        finally:
            ordered.unlink(missing_ok=True)

    def close(self) -> None:
        if self._is_new and self.is_empty:
            self._real_path.unlink(missing_ok=True)
        self._offsets.close()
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


def _parsed(line: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(values := json.loads(line), dict):
            return values
    return None


def _locked(path: Path) -> BinaryIO:
    """The system frees the lock however its holder ends, so there is never a stale one."""
    while True:
        file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise InvalidRequestError(f"another job is writing {path}") from None
        except OSError as error:
            logger.warning("cannot lock %s (%s), so take care that no other job writes it", path, error.strerror)
        if path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno())):
            return file
        file.close()  # the job that held it has just replaced it
