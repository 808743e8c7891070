"""How far rounding alone may move a logprob."""

import math

from framework.base import BaseInferEngine
from framework.errors import InvalidRequestError

_BY_DTYPE = {"float64": 0.01, "float32": 0.01, "float16": 0.15}
_OTHERWISE = 0.5  # bfloat16, and servers that do not say


def tolerance_for(given: float | None, *engines: BaseInferEngine) -> float:
    """`given`, or else what the coarsest of the engines' dtypes needs."""
    if given is None:
        dtypes = [getattr(getattr(engine, "info", None), "dtype", None) for engine in engines]
        return max(_BY_DTYPE.get(str(dtype), _OTHERWISE) for dtype in dtypes)
    if isinstance(given, bool) or not isinstance(given, int | float) or not 0 <= given < math.inf:
        raise InvalidRequestError(f"tolerance must be a number of 0 or more, not {given!r:.60}")
    return float(given)
