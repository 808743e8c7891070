"""Counting votes."""

import math
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from framework import InvalidRequestError
from framework.backend import unknown_name
from framework_scaffolding.answers import EXTRACTORS, after_reasoning, by_pattern, stated_number
from framework_scaffolding.controller import Controller, Process, imported
from framework_scaffolding.controllers.scoring import MAX_SAMPLES
from framework_scaffolding.tasks import Output


class Ballot(NamedTuple):
    output: Output
    answer: Hashable | None  # None abstains
    weight: float = 1


def _totals(ballots: Sequence[Ballot]) -> dict[Hashable, float]:
    """In the order in which the answers first came, which settles ties."""
    weights: dict[Hashable, list[float]] = {}
    for ballot in ballots:
        if ballot.answer is not None:
            weights.setdefault(ballot.answer, []).append(ballot.weight)
    return {answer: math.fsum(each) for answer, each in weights.items()}


def ballots_needed(ballots: Sequence[Ballot], n: int) -> int:
    """The fewest more that could put the leader beyond reach, where each weighs at most 1. It is 0 once it is there."""
    totals, left = list(_totals(ballots).values()), n - len(ballots)
    if not totals:
        return (left + 1) // 2
    lead = max(totals)
    leader = totals.index(lead)
    earlier, later = totals[:leader], [*totals[leader + 1 :], 0.0]
    for more in range(left):
        mine, theirs = lead + more, left - more
        if all(mine > rival + theirs for rival in earlier) and all(mine >= rival + theirs for rival in later):
            return more
    return left


def _extractor(value: Any) -> Any:
    if not (callable(value := imported(value)) or (isinstance(value, str) and value in EXTRACTORS)):
        raise ValueError(unknown_name("way to extract", str(value), EXTRACTORS))
    return value


class Voting(Controller):
    n: int = Field(default=8, ge=1, le=MAX_SAMPLES)
    extract: Annotated[str | Callable[..., Any], BeforeValidator(_extractor)] = "numeric"
    pattern: str | None = None
    early_stop: bool = False

    @model_validator(mode="after")
    def _one_way_to_extract(self) -> Self:
        if self.pattern is not None and "extract" in self.model_fields_set:
            raise ValueError("give at most one of extract and pattern")
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise ValueError(f"pattern is not a regular expression: {error}") from None
        return self

    def answer_of(self, text: str) -> Hashable | None:
        """What a text votes for."""
        text = after_reasoning(text)
        if self.pattern is not None:
            return by_pattern(re.compile(self.pattern), text)
        return (EXTRACTORS[self.extract] if isinstance(self.extract, str) else self.extract)(text)

    def _vote(self, cast: Callable[[], Process[Ballot]], first: Sequence[Ballot] = ()) -> Process[Output]:
        """Stopping early, it draws in rounds whose sizes follow from the samples before, so none is ever cut off."""
        drawn, ballots = list(first), [*map(self._unless_fragment, first)]
        while count := ballots_needed(ballots, self.n) if self.early_stop else self.n - len(ballots):
            for ballot in (yield [cast() for _ in range(count)]):
                self._check_weight(ballot.weight)
                drawn.append(ballot)
                ballots.append(self._unless_fragment(ballot))
        ballots = ballots if _totals(ballots) else drawn
        totals = _totals(ballots)
        winner = max(totals, key=totals.__getitem__, default=None)
        sample = next(index for index, ballot in enumerate(ballots) if ballot.answer == winner)
        return ballots[sample].output.with_details(
            answer=None if winner is None else str(winner),
            votes={str(answer): total for answer, total in totals.items()},
            sample=sample,
            samples=len(ballots),
        )

    def _unless_fragment(self, ballot: Ballot) -> Ballot:
        """Samples that are cut off at "Step 2" would agree, and outvote one that reached its answer."""
        takes_any_number = self.pattern is None and self.extract == "numeric"
        is_cut = takes_any_number and ballot.output.finish_reason == "length"
        return (
            ballot._replace(answer=None)
            if is_cut and not stated_number(after_reasoning(ballot.output.text))
            else ballot
        )

    def _check_weight(self, weight: float) -> None:
        if not 0 <= weight <= (1 if self.early_stop else 1e100):
            limits = "from 0 to 1 with early_stop" if self.early_stop else "finite and not negative"
            raise InvalidRequestError(f"a vote's weight must be {limits}, not {weight}; a reward model takes sigmoid")
