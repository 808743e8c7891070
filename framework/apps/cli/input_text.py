"""All the text of a file or a pipe, as one prompt or option."""

from typing import BinaryIO

from framework.apps.jobs.text import encoding_of
from framework.contract.errors import InvalidRequestError

_MAX_BYTES = 64 << 20


def read_text(stream: BinaryIO, name: str) -> str:
    data = stream.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise InvalidRequestError(f"{name} holds more than {_MAX_BYTES >> 20} MiB")
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"{name} is not UTF-8 text (see byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise InvalidRequestError(f"{name} holds NUL bytes, so it is not UTF-8 text; save it as UTF-8")
    # Which system saved a file, and whether it ends in a newline, must not change the answer.
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\n")
