"""What a comparison found. docs/compare.md describes each field."""

import math
from collections import Counter
from typing import Any, Literal, TypeAlias, get_args

from pydantic import computed_field

from framework.apps.reporting.records import EngineSummary, Record, Report

Verdict: TypeAlias = Literal[
    "identical", "rounding", "sampling", "options", "template", "tokenizer", "fault", "unknown", "error"
]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)


def distance(one: float, other: float) -> float:
    """Infinite for NaN, which would otherwise pass every test of size."""
    return math.inf if math.isnan(one - other) else abs(one - other)


class ComparedToken(Record):
    """A token of one answer, with the raw logprob that each engine gives it after that answer's earlier tokens."""

    text: str
    token_id: int | None
    logprob_a: float | None
    logprob_b: float | None

    @property
    def difference(self) -> float | None:
        return None if self.logprob_a is None or self.logprob_b is None else distance(self.logprob_a, self.logprob_b)


class ComparedAnswer(Record):
    text: str
    finish_reason: str | None
    tokens: list[ComparedToken]
    prompt_token_ids: list[int] | None
    config: dict[str, Any]
    inexact: list[str]


class Divergence(Record):
    """The first token that differs. A margin is how far that engine put its own token above the other's."""

    position: int
    token_a: str | None  # None where the answer had ended
    token_b: str | None
    margin_a: float | None
    margin_b: float | None


class PromptComparison(Record):
    prompt: str
    request_id: str | int | None = None
    verdict: Verdict
    explanation: str
    divergence: Divergence | None = None
    max_difference: float | None = None
    mean_difference: float | None = None
    a: ComparedAnswer | None = None
    b: ComparedAnswer | None = None


class ComparisonRecord(Report):
    format_version: Literal[1] = 1
    a: EngineSummary
    b: EngineSummary
    tolerance: float
    accept: list[Verdict]
    prompts: list[PromptComparison]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        """Every prompt's verdict is among those accepted."""
        return all(prompt.verdict in self.accept for prompt in self.prompts)

    def summary(self) -> str:
        counts = Counter(prompt.verdict for prompt in self.prompts)
        tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS if counts[verdict])
        return f"{'OK' if self.ok else 'DIFFERENT'}: {tally} (tolerance {self.tolerance:g})"
