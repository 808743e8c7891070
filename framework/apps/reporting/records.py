"""What the reports of `compare`, `check` and `bench` are built from."""

import json
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from framework.contract.base import BaseInferEngine
from framework.runtime.bare import as_engine


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Report(Record):
    """A record whose `str` is for people to read."""

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """What a notebook shows."""
        printer.text(str(self))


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
        facts = as_engine(engine).info.model_dump(include=set(cls.model_fields))
        return cls(**{name: value for name, value in facts.items() if value})

    def __str__(self) -> str:
        details = ", ".join(filter(None, (self.dtype, self.device, self.kernels)))
        return self.backend + (f" on {self.model}" if self.model else "") + (f" ({details})" if details else "")


def ascii_json(record: BaseModel) -> str:
    """Valid whatever stdout's encoding, and with no character that a terminal acts on."""
    return json.dumps(json.loads(record.model_dump_json()), indent=2)
