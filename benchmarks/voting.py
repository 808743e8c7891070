"""The time of a majority vote, next to that of the very same samples requested one after another.

The two take turns, round by round, and each starts from a cold prefix cache.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from typing import TypeVar

from benchmarks.errors import BenchmarkError
from benchmarks.machine import cpu_name
from framework import InferEngine, InferError, RequestConfig, load_engine
from framework_scaffolding import MajorityVote, ScaffoldingLlm

Result = TypeVar("Result")

PROBLEM = "A baker fills 4 trays with 6 rolls each. How many is that? Think step by step, and end with the number."


def timed(engine: InferEngine, work: Callable[[], Result]) -> tuple[float, Result]:
    engine.flush_cache()
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def one_round(engine: InferEngine, n: int, config: RequestConfig) -> float:
    with (
        ScaffoldingLlm(MajorityVote(n=n), engine) as whole,
        ScaffoldingLlm(MajorityVote(n=n, early_stop=True), engine) as stopping,
    ):
        vote_time, vote = timed(engine, lambda: whole.generate(PROBLEM, config))
        steps = vote.task_collections["trace"]
        turn_time, in_turn = timed(engine, lambda: [engine.submit(PROBLEM, s.task.config).result() for s in steps])
        early_time, early = timed(engine, lambda: stopping.generate(PROBLEM, config))
    if engine.info.batch_invariant:
        if [each.text for each in in_turn] != [step.result.text for step in steps]:
            raise BenchmarkError("the requests in turn did not write the vote's samples")
        if early.text != vote.text:
            raise BenchmarkError("the early stop picked another winner")
    computed = vote.usage.prompt_tokens - vote.usage.prompt_tokens_details.cached_tokens
    print(
        f"| {config.seed} | {turn_time:.2f} | {vote_time:.2f} | {vote_time / turn_time:.3f} "
        f"| {computed} of {vote.usage.prompt_tokens} | {vote.usage.completion_tokens} "
        f"| {early.usage.completion_tokens} | {early_time:.2f} |",
        flush=True,
    )
    return vote_time / turn_time


def run(args: argparse.Namespace) -> None:
    with load_engine(args.model, "native", threads=args.threads) as engine:
        print(f"{engine.info.model}, {engine.info.dtype}, {engine.info.threads} threads; {cpu_name()}")
        print(f"{args.samples} samples of up to {args.tokens} tokens\n")
        print("| Seed | In turn, s | Vote, s | Ratio | Prompt tokens run | Written | With early stop | Its time, s |")
        print("|---" * 8 + "|")
        engine.infer([PROBLEM], {"max_tokens": 8, "n": args.samples})
        configs = (RequestConfig(max_tokens=args.tokens, temperature=0.7, seed=seed) for seed in range(args.rounds))
        ratios = [one_round(engine, args.samples, config) for config in configs]
    print(f"\nVote / in turn: {statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.voting", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="default: %(default)s")
    parser.add_argument("--threads", type=int, help="default: every core")
    for name, default in {"samples": 16, "tokens": 96, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    args = parser.parse_args()
    if min(args.samples, args.tokens, args.rounds) < 1:
        parser.error("every count must be at least 1")
    try:
        run(args)
    except (BenchmarkError, InferError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
