"""What a controller is."""

import pkgutil
from abc import abstractmethod
from collections.abc import Callable, Generator
from typing import Any, ClassVar, TypeAlias, TypeVar

from pydantic import ConfigDict

from framework import InferRequest, RequestConfig
from framework.backend import StrictModel, one_line
from framework_scaffolding.tasks import Generate, Output

Result = TypeVar("Result")
Process: TypeAlias = Generator[Any, Any, Result]
ControllerLike: TypeAlias = Callable[[InferRequest, RequestConfig], Process[Output | str]]


class Controller(StrictModel):
    """A generator function with a name and checked arguments. One object serves every problem, so it is frozen."""

    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True)
    field_noun: ClassVar[str] = "argument"
    name: ClassVar[str] = ""  # in a spec

    @abstractmethod
    def process(self, request: InferRequest, config: RequestConfig) -> Process[Output | str]:
        """Yields a task, another controller's generator, or a list of these to run at once. Returns the answer."""

    def __call__(self, request: InferRequest, config: RequestConfig) -> Process[Output | str]:
        return self.process(request, config)

    def add_workers(self, workers: dict[str, Any]) -> None:
        """Before any problem: loads the models that its arguments name, each under the role its tasks will ask for."""
        for _, value in self:
            for each in value if isinstance(value, list | tuple) else [value]:
                if isinstance(each, Controller):
                    each.add_workers(workers)


class Plain(Controller):
    """One answer, as the engine alone would give it."""

    name = "plain"

    def process(self, request: InferRequest, config: RequestConfig) -> Process[Output]:
        output: Output = yield Generate(request, config)
        return output


def imported(value: Any) -> Any:
    """The function that `module:function` names. Any other value passes."""
    if not (isinstance(value, str) and ":" in value):
        return value
    try:
        return pkgutil.resolve_name(value)
    except Exception as error:
        raise ValueError(f"cannot import {value!r:.80}: {one_line(error)}") from None
