"""Text from a file or a pipe, whichever system saved it."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import TextIO

from framework.contract.errors import InvalidRequestError

MAX_ROW_LENGTH = 64 << 20  # characters

NOT_UTF8 = "this is not UTF-8 text, or holds a NUL; save the file as UTF-8"
_UNDECODED = re.compile("[\udc80-\udcff]")
_PACKED = {b"PK\x03\x04": "a workbook or a zip file", b"\xd0\xcf\x11\xe0": "a workbook", b"\x1f\x8b": "compressed"}


def encoding_of(head: bytes) -> str:
    return "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def as_text(stream: io.BufferedReader, name: str) -> TextIO:
    """Every line ending reads as a newline. Bytes that are not UTF-8 are kept, for `is_undecoded` to find."""
    head = stream.peek(4096)[:4096]
    for signature, kind in _PACKED.items():
        if head.startswith(signature):
            raise InvalidRequestError(f"{name} is {kind}; save its rows as CSV or JSON Lines")
    encoding = encoding_of(head)
    if "\0" in head.decode(encoding, errors="ignore")[:64]:
        raise InvalidRequestError(f"{name} holds NUL bytes, so it is not UTF-8 text; save it as UTF-8")
    return io.TextIOWrapper(stream, encoding, errors="strict" if encoding == "utf-16" else "surrogateescape")


def is_undecoded(text: str) -> bool:
    return "\0" in text or (not text.isascii() and _UNDECODED.search(text) is not None)


def numbered_lines(text: TextIO, name: str, head: str = "") -> Iterator[tuple[int, str]]:
    """Each line with its newline. `head` is what has been read from `text` already."""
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
        yield number, line.lstrip("\ufeff")  # files that were joined keep their byte-order marks
