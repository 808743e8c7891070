"""Every check, in the order they run."""

from framework.apps.conformance.check import Check
from framework.apps.conformance.checks import (
    answers,
    batches,
    cancelling,
    constraints,
    logprobs,
    penalties,
    pooling,
    sampling,
    scores,
    seeds,
    stops,
    streams,
)

_MODULES = (
    answers,
    logprobs,
    scores,
    sampling,
    seeds,
    penalties,
    stops,
    constraints,
    streams,
    batches,
    cancelling,
    pooling,
)

CHECKS = {each.name: each for module in _MODULES for each in vars(module).values() if isinstance(each, Check)}
