"""What decides a controller's answers: its arguments, and each of its workers."""

from collections.abc import Mapping
from typing import Any

from framework import InferEngine
from framework.backend import unidentified
from framework_scaffolding.controller import Controller
from framework_scaffolding.reward import RewardModel
from framework_scaffolding.specs import arguments_of, name_of
from framework_scaffolding.tasks import GENERATION

# The fingerprints of the workers that these load stand for them.
_WORKER_ARGUMENTS = ("judge_model", "judge_options", "reward_model", "reward_options")


def controller_fingerprint(controller: object, by_role: Mapping[str, Any]) -> dict[str, Any]:
    inner = by_role[GENERATION]
    others = {role: worker for role, worker in by_role.items() if worker is not inner}
    arguments = {name: each for name, each in arguments_of(controller).items() if name not in _WORKER_ARGUMENTS}
    return dict(inner.fingerprint()) | {
        "controller": name_of(controller),
        "controller_arguments": arguments,
        "controller's code": unidentified() if _runs_callers_code(controller) else None,
        "workers": {f"{role} {name}": fact for role, worker in others.items() for name, fact in _facts(worker).items()},
    }


def _facts(worker: object) -> dict[str, Any]:
    if isinstance(worker, InferEngine):
        return {name: fact for name, fact in worker.fingerprint().items() if name != "max_model_len"}
    return worker.fingerprint() if isinstance(worker, RewardModel) else {"function": unidentified()}


def _runs_callers_code(value: object) -> bool:
    """A function's name does not tell what it does, unless it is one of this package's."""
    if isinstance(value, Controller):
        return any(_runs_callers_code(each) for _, each in value)
    if isinstance(value, Mapping | list | tuple):
        return any(map(_runs_callers_code, value.values() if isinstance(value, Mapping) else value))
    return callable(value) and not getattr(value, "__module__", "").startswith(f"{__package__}.")
