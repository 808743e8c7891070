"""What a plugin registers to add a family of models. It imports nothing heavy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from framework_native.describing import Architecture, Settings


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str  # as in config.json
    # Called as describe(settings, max_model_len). As "module:function", it is imported only when a model needs it.
    describe: "str | Callable[[Settings, int | None], Architecture]"
