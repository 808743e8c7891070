"""The `controller` backend: a ScaffoldingLlm that loads its own engine, and closes it."""

from typing import Any, ClassVar

from pydantic import Field

from framework import InvalidRequestError, load_engine
from framework_scaffolding.llm import Limits, ScaffoldingLlm
from framework_scaffolding.specs import as_controller
from framework_scaffolding.tasks import GENERATION


class _Options(Limits):
    field_noun: ClassVar[str] = "option"

    controller: Any = "plain"
    inner_backend: str = "auto"
    inner_options: dict[str, Any] = Field(default_factory=dict)
    workers: dict[str, Any] = Field(default_factory=dict)  # for the other roles


class ControllerEngine(ScaffoldingLlm):
    def __init__(self, model: Any, /, **given: Any) -> None:
        options = _Options(**given)
        if GENERATION in options.workers:
            raise InvalidRequestError(f"the {GENERATION} worker is the model; workers is for the other roles")
        controller = as_controller(options.controller)  # before the slow part
        inner = load_engine(model, options.inner_backend, **options.inner_options)
        try:
            workers = {GENERATION: inner, **options.workers}
            super().__init__(controller, workers, options.max_parallel_requests, timeout=options.timeout)
        except BaseException:
            inner.close()
            raise
        self._loaded.append(inner)
