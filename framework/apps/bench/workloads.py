"""The work that is timed, and the one definition of each figure."""

import random
from dataclasses import dataclass, replace
from typing import Literal, Self

PROMPT_RATE, OUTPUT_RATE, SECONDS = "prompt tokens/s", "output tokens/s", "seconds"


@dataclass(frozen=True)
class Run:
    """One pass over a workload. Times are counted from handing over the prompts."""

    seconds: float
    lengths: list[int]  # of each output
    first_token_seconds: float | None = None


@dataclass(frozen=True)
class Workload:
    """All of its requests arrive at once."""

    name: str
    requests: int
    prompt_tokens: int | None  # of random ids; None where the prompts are text
    output_tokens: int
    counted: Literal["prompt", "output", "both", "seconds"]
    temperature: float = 0.0
    top_p: float = 1.0

    @property
    def ignore_eos(self) -> bool:
        """Random prompts get exactly `output_tokens`. Text gets up to that many."""
        return self.prompt_tokens is not None

    def random_prompts(self, vocab_size: int, rng: random.Random) -> list[list[int]]:
        assert self.prompt_tokens is not None
        return [rng.choices(range(vocab_size), k=self.prompt_tokens) for _ in range(self.requests)]

    def tokens_per_second(self, seconds: float) -> float:
        """For random prompts. `seconds` runs to the last token, so an output rate includes the prefill."""
        assert self.prompt_tokens is not None
        return self.requests * (self.prompt_tokens if self.counted == "prompt" else self.output_tokens) / seconds

    def figures(self, run: Run) -> dict[str, float]:
        if self.counted == "seconds":
            return {SECONDS: run.seconds}
        if self.counted == "output":
            return {OUTPUT_RATE: sum(run.lengths) / run.seconds}
        if self.counted == "prompt":
            return {PROMPT_RATE: self.tokens_per_second(run.seconds)}
        assert self.prompt_tokens is not None
        first = run.first_token_seconds
        if first is None or first >= run.seconds:  # a server may send all its tokens at once
            return {SECONDS: run.seconds}
        return {
            PROMPT_RATE: self.requests * self.prompt_tokens / first,
            OUTPUT_RATE: (sum(run.lengths) - self.requests) / (run.seconds - first),
        }

    def wrong_lengths(self, lengths: list[int]) -> str | None:
        """Why outputs of these lengths are not this workload's, if they are not."""
        least = self.output_tokens if self.ignore_eos else 0
        if len(lengths) == self.requests and all(least <= length <= self.output_tokens for length in lengths):
            return None
        wanted = f"{self.requests} outputs of {'' if self.ignore_eos else 'up to '}{self.output_tokens} tokens"
        return f"expected {wanted}, got {len(lengths)} of {min(lengths, default=0)} to {max(lengths, default=0)}"

    def shortened(self, factor: int) -> Self:
        """Text keeps its length, so there are fewer requests instead."""
        output_tokens = max(min(2, self.output_tokens), self.output_tokens // factor)
        if self.prompt_tokens is None:
            return replace(self, requests=max(1, self.requests // factor), output_tokens=output_tokens)
        return replace(self, prompt_tokens=max(1, self.prompt_tokens // factor), output_tokens=output_tokens)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("decode", requests=1, prompt_tokens=32, output_tokens=128, counted="output"),
        Workload("prefill", requests=1, prompt_tokens=512, output_tokens=1, counted="prompt"),
        Workload("batch", requests=16, prompt_tokens=128, output_tokens=64, counted="output"),
        Workload("long", requests=1, prompt_tokens=4096, output_tokens=64, counted="both"),
        Workload("chat", 80, prompt_tokens=None, output_tokens=128, counted="output", temperature=0.8, top_p=0.95),
        Workload("eval", requests=64, prompt_tokens=None, output_tokens=128, counted="seconds"),
        Workload("edit", requests=1, prompt_tokens=None, output_tokens=256, counted="output"),
    )
}
