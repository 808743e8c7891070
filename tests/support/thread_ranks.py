"""Tensor-parallel ranks as threads of this process. Real ones take seconds to start, too long for every family."""

import threading
from concurrent.futures import ThreadPoolExecutor

import runners
import torch

from framework_native.loading import load_rank
from framework_native.parallel import collectives


def on_thread_ranks(monkeypatch, count, work):
    """Runs `work` once for each rank. A `runners.driver` that it opens with that many ranks holds this rank alone."""
    own, barrier, given = threading.local(), threading.Barrier(count, timeout=60), [None] * count

    def exchange(value):
        given[own.rank] = value
        barrier.wait()
        everyone = [each.clone() for each in given]
        barrier.wait()
        return everyone

    def run(rank):
        own.rank = rank
        try:
            return work()
        except Exception:
            barrier.abort()
            raise

    monkeypatch.setattr(collectives, "all_gather", lambda rows, widths: torch.cat(exchange(rows), dim=1))
    monkeypatch.setattr(collectives, "all_reduce", lambda rows: sum(exchange(rows)))
    monkeypatch.setattr(collectives, "all_reduce_min", lambda number: number)
    monkeypatch.setattr(runners, "start_ranks", lambda blueprint: load_rank(blueprint, own.rank))
    with ThreadPoolExecutor(count) as threads:
        futures = [threads.submit(run, rank) for rank in range(count)]
    futures.sort(key=lambda each: isinstance(each.exception(), threading.BrokenBarrierError))  # the cause first
    return [each.result() for each in futures]
