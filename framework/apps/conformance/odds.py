"""What samples should look like, given only the likeliest tokens' logprobs, each known to within a tolerance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

# Rarer than this is taken as impossible. A run makes about a hundred such tests.
_IMPOSSIBLE = 1e-8
_MOST_TAIL_TOKENS = 2000


@dataclass(frozen=True)
class Sampler:
    """The contract's temperature and cuts, written apart from any engine's sampler."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def share_range(self, logprobs: Sequence[float], count: int, tolerance: float) -> tuple[float, float]:
        """The least and the greatest chance of drawing one of the `count` likeliest tokens."""
        shares = [
            self._share([value + shift for value in logprobs[:count]], [*logprobs[count:], *tail])
            for shift in (-tolerance, tolerance)
            for tail in _tails(logprobs)
        ]
        return min(shares), max(shares)

    def _share(self, inside: Sequence[float], outside: Sequence[float]) -> float:
        ranked = sorted([*((value, True) for value in inside), *((value, False) for value in outside)], reverse=True)
        best = ranked[0][0]
        weights = [(math.exp((value - best) / self.temperature), mine) for value, mine in ranked[: self.top_k or None]]
        nucleus = self.top_p * sum(weight for weight, _ in weights)
        total = share = 0.0
        for weight, mine in weights:
            if total >= nucleus or weight < self.min_p:
                break
            total, share = total + weight, share + weight * mine
        return share / total


def _tails(logprobs: Sequence[float]) -> list[list[float]]:
    """The unlisted probability, in as few tokens as it could be, and in very many."""
    mass = 1 - sum(map(math.exp, logprobs))
    if mass <= 0:
        return [[]]
    fewest = math.ceil(mass / max(math.exp(logprobs[-1]), mass / _MOST_TAIL_TOKENS))
    return [[math.log(mass / count)] * count for count in (fewest, _MOST_TAIL_TOKENS)]


def is_plausible(hits: int, draws: int, shares: tuple[float, float]) -> bool:
    """Whether some chance within `shares` could give that many hits."""

    def chance(counts: range, share: float) -> float:
        return sum(math.comb(draws, count) * share**count * (1 - share) ** (draws - count) for count in counts)

    return min(chance(range(hits + 1), shares[0]), chance(range(hits, draws + 1), shares[1])) > _IMPOSSIBLE
