"""Compressed files, read and written as streams."""

import bz2
import gzip
import io
import lzma
import zlib
from pathlib import Path
from typing import Any, BinaryIO

from framework.apps.jobs.extras import import_extra
from framework.contract.errors import InvalidRequestError, one_line

CODECS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bzip2", ".xz": "xz"}

_SIGNATURES = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x50\x2a\x4d\x18": "zstd",  # a skippable frame, with which pzstd starts
    b"\xfd7zXZ\0": "xz",
    **{b"BZh%d1AY&SY" % level: "bzip2" for level in range(1, 10)},
}


def plain_suffix(path: Path) -> str:
    """`.csv`, for `a.CSV` and for `a.csv.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in CODECS else path).suffix.lower()


def open_decompressed(path: Path) -> io.BufferedReader:
    """Goes by the file's content, since a browser may unpack a download and keep its name."""
    stream = path.open("rb")
    codec = next((codec for start, codec in _SIGNATURES.items() if stream.peek(16).startswith(start)), None)
    if codec is None:
        return stream
    stream.close()
    return io.BufferedReader(_Decompressed(path, codec), 1 << 16)


def compressing(file: BinaryIO, codec: str) -> Any:
    """The same rows always give the same bytes."""
    if codec == "zstd":
        return import_extra("pyarrow", "zstd").CompressedOutputStream(file, "zstd")
    if codec == "gzip":
        return gzip.GzipFile("", "wb", 6, file, mtime=0)
    return bz2.open(file, "wb") if codec == "bzip2" else lzma.open(file, "wb")


class _Decompressed(io.RawIOBase):
    """It can go back to its start, which pyarrow's stream cannot."""

    def __init__(self, path: Path, codec: str) -> None:
        self._path, self._codec, self._position = path, codec, 0
        self._stream: Any = None
        self.seek(0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        if offset or whence != io.SEEK_SET:
            raise InvalidRequestError(f"{self._path} cannot be read while it is compressed; unpack it")
        if self._stream is not None:
            self._stream.close()
        if self._codec == "zstd":
            self._stream = import_extra("pyarrow", "zstd").input_stream(str(self._path), compression="zstd")
        else:
            self._stream = {"gzip": gzip.GzipFile, "bzip2": bz2.BZ2File, "xz": lzma.LZMAFile}[self._codec](self._path)
        self._position = 0
        return 0

    def readinto(self, buffer: Any, /) -> int:
        try:
            data = self._stream.read(len(buffer))
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            problem = f"{self._path} is cut short, or is damaged {self._codec} ({one_line(error)})"
            raise InvalidRequestError(problem) from None
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
        super().close()
