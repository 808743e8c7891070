"""Where two engines part, and why. `framework.compare` and `framework.Comparison` are the public names."""

from framework.comparison.pairing import compare
from framework.comparison.results import Comparison

__all__ = ["Comparison", "compare"]
