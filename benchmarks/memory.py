"""The native engine's peak memory."""

from contextlib import closing
from dataclasses import replace

from benchmarks.results import Memory
from benchmarks.runner import Pool
from benchmarks.tasks import Tasks
from benchmarks.variants import Setup, native
from benchmarks.workloads import WORKLOADS


def measure_native_memory(setup: Setup) -> Memory:
    """A fresh process loads and runs decode, prefill and batch, so the figure does not depend on what was timed."""
    tasks = Tasks(setup.folder, setup.texts)
    with closing(native(replace(setup, pool=Pool()))) as worker:
        for workload in WORKLOADS.values():
            worker.measure(tasks.draw(workload))
        return Memory(**worker.process.call_and_pause("memory"))
