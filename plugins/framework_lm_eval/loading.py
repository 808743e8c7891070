"""The model's class, which is imported only when it is wanted, since lm-eval is slow to import and may be missing."""

import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from framework_lm_eval.model import FrameworkLM


def model_class() -> "type[FrameworkLM]":
    if importlib.util.find_spec("lm_eval") is None:
        from framework.backend import missing_extra

        raise missing_extra("lm-eval", "lm-eval")
    from framework_lm_eval.model import FrameworkLM

    return FrameworkLM
