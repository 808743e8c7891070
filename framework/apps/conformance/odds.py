"""What samples should look like, given only the likeliest tokens' logprobs, each known to within a tolerance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

# Rarer than this is taken as impossible. A run makes about a hundred such tests.
_IMPOSSIBLE = 1e-8
_MOST_TAIL_TOKENS = 1 << 20  # more than any vocabulary, over all of which a random model spreads its probability
_LEAST_WEIGHT = 1e-100  # below which a token cannot matter, and dividing by its weight could overflow


class _Tokens(NamedTuple):
    """Some that are equally likely."""

    logprob: float  # of each
    number: int
    is_inside: bool  # whether they are among those whose share is asked for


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
            self._share(
                [_Tokens(value + shift, 1, True) for value in logprobs[:count]]
                + [_Tokens(value, 1, False) for value in logprobs[count:]]
                + tail
            )
            for shift in (-tolerance, tolerance)
            for tail in _tails(logprobs)
        ]
        return min(shares), max(shares)

    def _share(self, groups: Sequence[_Tokens]) -> float:
        best, room = max(groups).logprob, self.top_k or math.inf
        weighted = []
        for group in sorted(groups, reverse=True):
            count = min(group.number, room)
            weighted.append((math.exp((group.logprob - best) / self.temperature), count, group.is_inside))
            room -= count
        nucleus = self.top_p * sum(weight * count for weight, count, _ in weighted)
        total = share = 0.0
        for weight, count, is_inside in weighted:
            if total >= nucleus or weight < max(self.min_p, _LEAST_WEIGHT):
                break
            kept = weight * min(count, math.ceil((nucleus - total) / weight))
            total, share = total + kept, share + kept * is_inside
        return share / total


def _tails(logprobs: Sequence[float]) -> list[list[_Tokens]]:
    """The unlisted probability, in as few tokens as it could be, and in very many. None is above a listed token."""
    mass = 1 - sum(map(math.exp, logprobs))
    if mass <= 0:
        return [[]]
    fewest = math.ceil(mass / max(math.exp(logprobs[-1]), mass / _MOST_TAIL_TOKENS))
    return [[_Tokens(math.log(mass / count), count, False)] for count in (fewest, _MOST_TAIL_TOKENS)]


def is_plausible(hits: int, draws: int, shares: tuple[float, float]) -> bool:
    """Whether some chance within `shares` could give that many hits."""

    def chance(counts: range, share: float) -> float:
        return sum(math.comb(draws, count) * share**count * (1 - share) ** (draws - count) for count in counts)

    return min(chance(range(hits + 1), shares[0]), chance(range(hits, draws + 1), shares[1])) > _IMPOSSIBLE
