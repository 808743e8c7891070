"""The ray backend's options. Any other goes to the replicas' engine."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import Field

from framework import InvalidRequestError
from framework.backend import StrictModel, unknown_name


class RayOptions(StrictModel):
    field_noun: ClassVar[str] = "option"

    address: str | None = Field(default=None, min_length=1)
    replicas: int | None = Field(default=None, ge=1, le=4096)
    gpus_per_replica: float | None = Field(default=None, ge=0, le=64)
    cpus_per_replica: int | None = Field(default=None, ge=1, le=1024)
    requests_per_replica: int = Field(default=512, ge=1)
    placement_timeout: float = Field(default=300, gt=0, le=1e6)
    inner_backend: str = "auto"
    inner_options: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def split(cls, given: Mapping[str, Any]) -> Self:
        options = cls(**{name: value for name, value in given.items() if name in cls.model_fields})
        others = {name: value for name, value in given.items() if name not in cls.model_fields}
        for name in others.keys() & options.inner_options.keys():
            raise InvalidRequestError(f"{name} is given twice: by itself, and in inner_options")
        for name in others.keys() & {"replica", "num_replicas", "num_gpus", "num_cpus", "gpus", "cpus"}:
            raise InvalidRequestError(unknown_name("option", name, cls.model_fields))
        if options.inner_backend == "ray":
            raise InvalidRequestError("inner_backend is what the replicas run, so it cannot be ray")
        if (gpus := options.gpus_per_replica or 0) > 1 and gpus % 1:
            raise InvalidRequestError(f"gpus_per_replica must be a whole number, or below 1, not {gpus}")
        inner = options.inner_options | others
        if "chat_template" in inner:
            inner["chat_template"] = _template_text(inner["chat_template"])
        if "tokenizer" in inner:
            inner["tokenizer"] = absolute(inner["tokenizer"])
        options.inner_options = inner
        return options

    @property
    def ranks(self) -> int:
        size = self.inner_options.get("tensor_parallel_size")
        return size if isinstance(size, int) and size > 0 else 1


def absolute(source: Any) -> Any:
    """A replica has another working directory. What is not a folder, `folder:Q4_K_M` or a file here stays as it is."""
    try:
        path = Path(source).expanduser()
        folder, has_tag, _ = str(path).rpartition(":")
        return str(path.absolute()) if source and (path.exists() or (has_tag and Path(folder).is_dir())) else source
    except (TypeError, ValueError, OSError):
        return source


def _template_text(template: Any) -> Any:
    """The file may be on this machine alone. If it cannot be read, the replicas' engine says why."""
    try:
        return Path(template).expanduser().read_text(encoding="utf-8-sig")
    except (TypeError, ValueError, OSError):
        return template
