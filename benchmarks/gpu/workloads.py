"""The work that is timed. Both figures are output tokens over the time from the first prompt to the last token."""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Job:
    prompts: list[list[int]]
    lengths: list[int]  # of the outputs


@dataclass(frozen=True)
class Workload:
    requests: int
    prompt_tokens: tuple[int, int]  # the fewest and the most
    output_tokens: tuple[int, int]

    def job(self, vocab_size: int, seed: str) -> Job:
        rng = random.Random(seed)
        prompts = [rng.choices(range(vocab_size), k=rng.randint(*self.prompt_tokens)) for _ in range(self.requests)]
        return Job(prompts, [rng.randint(*self.output_tokens) for _ in prompts])


WORKLOADS = {"decode": Workload(1, (32, 32), (256, 256)), "batch": Workload(256, (100, 1024), (100, 1024))}
# Not timed. Between them they reach every kernel that an engine compiles on first use.
WARM_UPS = (Workload(72, (100, 300), (2, 8)), Workload(1, (32, 32), (8, 8)))
