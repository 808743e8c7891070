"""The base of everything a user fills in: it refuses unknown names and bad values in one line."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from framework.errors import InvalidRequestError, unknown_name


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", validate_assignment=True, allow_inf_nan=False, defer_build=True)
    field_noun: ClassVar[str] = "field"

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise self._explain(error) from None

    def __setattr__(self, name: str, value: Any) -> None:
        try:
            super().__setattr__(name, value)
        except ValidationError as error:
            raise self._explain(error) from None

    @classmethod
    def snapshot(cls, value: object) -> Self:
        """A checked copy of an instance or a dict, which later changes to the original cannot reach."""
        if isinstance(value, cls):
            return cls(**{name: field for name, field in value if field is not None})
        if isinstance(value, Mapping):
            return cls(**{str(name): field for name, field in value.items()})
        raise InvalidRequestError(f"expected {cls.__name__} or dict, not {type(value).__name__}")

    @classmethod
    def _explain(cls, error: ValidationError) -> InvalidRequestError:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        if problem["type"] in ("extra_forbidden", "no_such_attribute"):
            return InvalidRequestError(unknown_name(cls.field_noun, where, cls.model_fields))
        if problem["type"] == "value_error":
            message = str(problem["ctx"]["error"])
        else:
            message = f"{problem['msg'][0].lower()}{problem['msg'][1:]} (got {problem['input']!r:.60})"
        return InvalidRequestError(f"{where}: {message}" if where else message)
