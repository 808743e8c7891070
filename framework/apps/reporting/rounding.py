"""How far rounding alone may move a logprob."""

import math
from collections.abc import Iterable
from statistics import median_low

from framework.apps.reporting.traces import TracedToken
from framework.contract.base import BaseInferEngine
from framework.contract.errors import InvalidRequestError
from framework.runtime.bare import as_engine

_BY_DTYPE = {"float64": 0.01, "float32": 0.01, "float16": 0.15}
_OTHERWISE = 0.5  # bfloat16, and servers that do not say
_COARSE_SPACINGS = (2.0, 1.0, 0.5)


def tolerance_for(given: float | None, *engines: BaseInferEngine) -> float:
    """`given`, or else what the coarsest of the engines' dtypes needs."""
    if given is None:
        dtypes = [as_engine(engine).info.dtype for engine in engines]
        return max(_BY_DTYPE.get(str(dtype), _OTHERWISE) for dtype in dtypes)
    if isinstance(given, bool) or not isinstance(given, int | float) or not 0 <= given < math.inf:
        raise InvalidRequestError(f"tolerance must be a number of 0 or more, not {given!r:.60}")
    return float(given)


def widened(tolerance: float, steps: Iterable[TracedToken]) -> float:
    """Makes room for large logits held in bfloat16: GPT-2's lie near -100, where it has only halves."""
    spacings = [_logit_spacing(list(step.top.values())) for step in steps if len(step.top) >= 5]
    if tolerance < _OTHERWISE or not spacings:
        return tolerance
    return max(tolerance, 2 * median_low(spacings))


def _logit_spacing(logprobs: list[float]) -> float:
    """Logprobs are logits less a constant, so their gaps show the grid."""
    gaps = [logprobs[0] - value for value in logprobs if math.isfinite(logprobs[0] - value)]
    fits = (size for size in _COARSE_SPACINGS if all(abs(math.remainder(gap, size)) < 1e-3 for gap in gaps))
    return next(fits, 0.0) if any(gaps) else 0.0
