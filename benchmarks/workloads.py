"""The work that is timed, and the one definition of its figure."""

import random
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Workload:
    name: str
    requests: int
    prompt_tokens: int
    output_tokens: int
    counted: Literal["prompt", "output"]

    def tokens_per_second(self, seconds: float) -> float:
        """`seconds` runs from handing over the prompts to the last token, so an output rate includes the prefill."""
        tokens = self.prompt_tokens if self.counted == "prompt" else self.output_tokens
        return self.requests * tokens / seconds

    def random_prompts(self, vocab_size: int, rng: random.Random) -> list[list[int]]:
        return [rng.choices(range(vocab_size), k=self.prompt_tokens) for _ in range(self.requests)]

    def shortened(self, factor: int) -> "Workload":
        return replace(
            self,
            prompt_tokens=max(1, self.prompt_tokens // factor),
            output_tokens=max(1, self.output_tokens // factor),
        )


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("decode", requests=1, prompt_tokens=32, output_tokens=128, counted="output"),
        Workload("prefill", requests=1, prompt_tokens=512, output_tokens=1, counted="prompt"),
        Workload("batch", requests=16, prompt_tokens=128, output_tokens=64, counted="output"),
    )
}
