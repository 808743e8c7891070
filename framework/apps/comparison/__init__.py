"""Where two engines part, and why. `framework.compare` and `framework.Comparison` are the public names."""

from framework.apps.comparison.pairing import compare
from framework.apps.comparison.report import Comparison

__all__ = ["Comparison", "compare"]
