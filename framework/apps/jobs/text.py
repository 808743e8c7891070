"""Text from a file or a pipe, whichever system saved it. All text that a command reads is decoded here."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import BinaryIO, TextIO

from framework.contract.errors import InvalidRequestError

MAX_ROW_LENGTH = 64 << 20  # characters

NOT_UTF8 = "this is not UTF-8 text, or holds a NUL; save the file as UTF-8"
_UNDECODED = re.compile("[\0\ud800-\udfff]")
_PACKED = {
    b"PK\x03\x04": "a workbook or a zip file",
    b"\xd0\xcf\x11\xe0": "an .xls workbook, or one with a password",
    b"ARROW1\0\0": "an Arrow file",
    **dict.fromkeys([b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh91AY&SY"], "compressed"),
}


def as_text(stream: io.BufferedReader, name: str, encoding: str | None = None) -> TextIO:
    """Every line ending reads as a newline. What is not valid text is kept, for `is_undecoded` to find."""
    head = stream.peek(64)[:64]
    for signature, kind in _PACKED.items():
        if head.startswith(signature):
            raise InvalidRequestError(f"{name} is {kind}; save it as plain text, such as CSV or JSON Lines")
    if encoding is not None and codecs.lookup(encoding).name not in ("utf-8", "utf-8-sig"):
        if head.startswith(codecs.BOM_UTF8):
            raise InvalidRequestError(f"{name} is marked as UTF-8, so leave out --encoding")
        return io.TextIOWrapper(stream, encoding)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return io.TextIOWrapper(stream, "utf-16")
    if b"\0" in head:
        raise InvalidRequestError(f"{name} holds NUL bytes, so it is not UTF-8 text; save it as UTF-8")
    return io.TextIOWrapper(stream, "utf-8-sig", errors="surrogateescape")


def is_undecoded(text: str) -> bool:
    return "\0" in text or (not text.isascii() and _UNDECODED.search(text) is not None)


def not_utf16(name: object) -> InvalidRequestError:
    return InvalidRequestError(f"{name} starts as UTF-16 text but does not go on so; save it as UTF-8")


def read_text(stream: BinaryIO, name: str) -> str:
    """All of it, as one prompt or option. Whether it ends in a newline must not change the answer."""
    if len(data := stream.read(MAX_ROW_LENGTH + 1)) > MAX_ROW_LENGTH:
        raise InvalidRequestError(f"{name} holds more than {MAX_ROW_LENGTH >> 20} MiB")
    try:
        text = as_text(io.BufferedReader(io.BytesIO(data)), name).read()
    except UnicodeError:
        raise not_utf16(name) from None
    if found := _UNDECODED.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise InvalidRequestError(f"{name}, line {line}: {NOT_UTF8}")
    return text.rstrip("\n")


def bounded_lines(text: TextIO, name: str) -> Iterator[str]:
    """Each line from the start of the text, with its newline."""
    text.seek(0)
    yield from _lines(text, name, "")


def numbered_lines(text: TextIO, name: str, head: str = "") -> Iterator[tuple[int, str]]:
    """Each line with its newline. `head` is what has been read from `text` already."""
    # Files that were joined keep their byte-order marks.
    return enumerate((line.lstrip("\ufeff") for line in _lines(text, name, head)), start=1)


def _lines(text: TextIO, name: str, head: str) -> Iterator[str]:
    start, number = io.StringIO(head), 0
    while True:
        line = start.readline()
        if not line.endswith("\n"):
            line += text.readline(MAX_ROW_LENGTH + 1)
        if not line:
            return
        number += 1
        if len(line) > MAX_ROW_LENGTH:
            raise InvalidRequestError(f"{name}, line {number}: a line may have {MAX_ROW_LENGTH} characters at most")
        yield line
