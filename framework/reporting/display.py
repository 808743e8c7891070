"""Reports as plain text, in which a model's or a server's words cannot act on the terminal."""

import json
import unicodedata
from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel, ConfigDict

from framework.base import BaseInferEngine


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class EngineSummary(Record):
    """The part of `info` that reports show. A backend's own fields are left out, since they may hold an address."""

    backend: str
    version: str | None = None
    model: str | None = None
    revision: str | None = None
    device: str | None = None
    dtype: str | None = None
    kernels: str | None = None

    @classmethod
    def of(cls, engine: BaseInferEngine) -> Self:
        info = getattr(engine, "info", None)
        known = {name: str(value) for name in cls.model_fields if (value := getattr(info, name, None)) is not None}
        return cls(**{"backend": type(engine).__name__, **known})

    def __str__(self) -> str:
        details = ", ".join(filter(None, (self.dtype, self.device, self.kernels)))
        return self.backend + (f" on {self.model}" if self.model else "") + (f" ({details})" if details else "")


def ascii_json(record: BaseModel) -> str:
    """Valid whatever stdout's encoding, and with no character that a terminal acts on."""
    return json.dumps(json.loads(record.model_dump_json()), indent=2)


def printable(text: str) -> str:
    """One line, with control and invisible characters escaped."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in cells
    )


def _width(text: str) -> int:
    spacing = (character for character in text if not unicodedata.combining(character))
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in spacing)
