"""The base of everything a user fills in: it refuses unknown names and bad values in one line."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from framework.contract.errors import InvalidRequestError, unknown_name


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", validate_assignment=True, allow_inf_nan=False, defer_build=True)
    field_noun: ClassVar[str] = "field"

    def __init__(self, /, **fields: Any) -> None:
        known = type(self).model_fields  # None means unset, as it does in OpenAI's requests
        try:
            super().__init__(
                **{name: value for name, value in fields.items() if value is not None or name not in known}
            )
        except ValidationError as error:
            raise self._explain(error) from None

    def __setattr__(self, name: str, value: Any) -> None:
        before = dict(self.__dict__)
        try:
            super().__setattr__(name, value)
        except ValidationError as error:
            self.__dict__.update(before)  # pydantic checks fields against each other only after it has assigned
            raise self._explain(error) from None

    @classmethod
    def snapshot(cls, value: object) -> Self:
        """A checked copy of an instance or a dict, which later changes to the original cannot reach."""
        if isinstance(value, cls):
            return cls(**dict(value))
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
