"""`reasoning_effort` as the variables that a chat template reads."""

import functools
import re
from typing import Any, NamedTuple, get_args

from framework.contract.requests import InferRequest, ReasoningEffort

_LEVELS: tuple[str, ...] = get_args(ReasoningEffort)
_SWITCHES = {"enable_thinking": r"\benable_thinking\b", "thinking": r"(?<![\w.])thinking is (not )?defined"}


class EffortVariables(NamedTuple):
    values: dict[str, Any]
    shortfall: str | None = None  # why they only come near what was asked


def effort_for(request: InferRequest, template: str) -> str | None:
    """Clients send `enable_thinking=False` to every model. Where the template lacks that switch, it is an effort."""
    is_off = request.chat_template_kwargs.get("enable_thinking") is False
    return "none" if is_off and not re.search(_SWITCHES["enable_thinking"], template) else request.reasoning_effort


@functools.lru_cache(64)
def effort_variables(effort: str | None, template: str) -> EffortVariables:
    if effort is None:
        return EffortVariables({})
    switches = {name: effort != "none" for name, sign in _SWITCHES.items() if re.search(sign, template)}
    if not re.search(r"\breasoning_effort\b", template):
        return EffortVariables(switches, None if switches else "the chat template has no setting for it")
    lines = "".join(line for line in template.splitlines() if "effort" in line)
    named = [level for level in _LEVELS if re.search(rf"""['"]{level}['"]""", lines)]
    if effort == "none" and effort not in named and switches:
        return EffortVariables(switches)
    if effort in named or len(named) < 2:  # such a template only writes the word into the prompt
        shortfall = "the chat template cannot turn thinking off" if effort == "none" and effort not in named else None
        return EffortVariables({**switches, "reasoning_effort": effort}, shortfall)
    thinking = [level for level in reversed(named) if level != "none"]
    nearest = min(thinking, key=lambda level: abs(_LEVELS.index(level) - _LEVELS.index(effort)))
    shortfall = f"the chat template knows only {', '.join(named)}, so {effort} is taken as {nearest}"
    return EffortVariables({**switches, "reasoning_effort": nearest}, shortfall)
