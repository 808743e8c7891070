"""The native engine's peak memory, beside what it is allowed."""

import random
from contextlib import closing
from dataclasses import dataclass

from benchmarks.race import check_lengths
from benchmarks.variants import Setup, native_worker
from benchmarks.workloads import WORKLOADS

MB = 10**6
OVERHEAD_ALLOWANCE_BYTES = 600 * MB


@dataclass(frozen=True)
class Memory:
    peak_bytes: int
    weight_bytes: int
    kv_bytes: int

    @property
    def allowance_bytes(self) -> int:
        return self.weight_bytes + self.kv_bytes + OVERHEAD_ALLOWANCE_BYTES


def measure_native_memory(setup: Setup, vocab_size: int) -> Memory:
    """A fresh process loads and runs every workload once, so the figure does not depend on what was timed."""
    rng = random.Random(0)
    with closing(native_worker(setup)) as worker:
        for workload in WORKLOADS.values():
            _, lengths = worker.generate(workload.random_prompts(vocab_size, rng), workload.output_tokens)
            check_lengths(workload, lengths)
        return Memory(**worker.call("memory"))
