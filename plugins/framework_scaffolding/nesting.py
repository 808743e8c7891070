"""A controller as another's argument."""

from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

from pydantic import BeforeValidator

from framework_scaffolding.specs import parse_spec


def _from_spec(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return parse_spec(value[1:-1] if value.startswith("(") and value.endswith(")") else value)


Nested: TypeAlias = Annotated[Callable[..., Any], BeforeValidator(_from_spec)]
