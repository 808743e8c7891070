"""Inference-time compute on any engine. This is also the plugin's entry point, so its names load on first use."""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from framework import Backend, hookimpl

_HOMES = {
    "BestOfN": "controllers.best_of_n",
    "Call": "tasks",
    "ConfidenceVote": "controllers.confidence",
    "Controller": "controller",
    "Generate": "tasks",
    "Likelihood": "tasks",
    "MajorityVote": "controllers.voting",
    "Output": "tasks",
    "Plain": "controller",
    "Reward": "tasks",
    "RewardModel": "reward",
    "ScaffoldingLlm": "llm",
    "ScaffoldingResult": "result",
    "StepBeamSearch": "controllers.step_search",
    "ToolLoop": "controllers.tool_loop",
}

__all__ = [
    "BestOfN",
    "Call",
    "ConfidenceVote",
    "Controller",
    "Generate",
    "Likelihood",
    "MajorityVote",
    "Output",
    "Plain",
    "Reward",
    "RewardModel",
    "ScaffoldingLlm",
    "ScaffoldingResult",
    "StepBeamSearch",
    "ToolLoop",
]


def _load(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


if TYPE_CHECKING:
    from framework_scaffolding.controller import Controller, Plain
    from framework_scaffolding.controllers.best_of_n import BestOfN
    from framework_scaffolding.controllers.confidence import ConfidenceVote
    from framework_scaffolding.controllers.step_search import StepBeamSearch
    from framework_scaffolding.controllers.tool_loop import ToolLoop
    from framework_scaffolding.controllers.voting import MajorityVote
    from framework_scaffolding.llm import ScaffoldingLlm
    from framework_scaffolding.result import ScaffoldingResult
    from framework_scaffolding.reward import RewardModel
    from framework_scaffolding.tasks import Call, Generate, Likelihood, Output, Reward
else:
    __getattr__ = _load  # with no __dir__, since pluggy reads every name that a plugin lists


@hookimpl
def register_backends(register: Callable[[Backend], None]) -> None:
    register(
        Backend(
            name="controller",
            engine="framework_scaffolding.backend:ControllerEngine",
            summary="Voting, best-of-N or another controller in front of any backend, whose options it honours",
        )
    )


@hookimpl
def register_controllers(register: Callable[[Any], None]) -> None:
    for name in ("Plain", "MajorityVote", "BestOfN", "StepBeamSearch", "ConfidenceVote", "ToolLoop"):
        register(_load(name))
