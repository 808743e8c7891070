"""The time of a majority vote, next to that of the very same samples requested one after another.

The two take turns, round by round, and each starts from a cold prefix cache.
"""

import argparse

from benchmarks.errors import BenchmarkError
from benchmarks.machine import cpu_name
from benchmarks.timing import (
    Ratio,
    add_counts,
    print_header,
    print_row,
    run_command,
    timed,
)
from framework import InferEngine, RequestConfig, load_engine
from framework_scaffolding import MajorityVote, ScaffoldingLlm

PROBLEM = "A baker fills 4 trays with 6 rolls each. How many is that? Think step by step, and end with the number."


def one_round(engine: InferEngine, n: int, config: RequestConfig) -> float:
    with (
        ScaffoldingLlm(MajorityVote(n=n), engine) as whole,
        ScaffoldingLlm(MajorityVote(n=n, early_stop=True), engine) as stopping,
    ):
        vote = timed(lambda: whole.generate(PROBLEM, config), engine.flush_cache)
        steps = vote.result.task_collections["trace"]
        in_turn = timed(lambda: [engine.submit(PROBLEM, s.task.config).result() for s in steps], engine.flush_cache)
        early = timed(lambda: stopping.generate(PROBLEM, config), engine.flush_cache)
    if engine.info.batch_invariant:
        if [each.text for each in in_turn.result] != [step.result.text for step in steps]:
            raise BenchmarkError("the requests in turn did not write the vote's samples")
        if early.result.text != vote.result.text:
            raise BenchmarkError("the early stop picked another winner")
    usage, ratio = vote.result.usage, vote.seconds / in_turn.seconds
    computed = f"{usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens} of {usage.prompt_tokens}"
    times = f"{in_turn.seconds:.2f}", f"{vote.seconds:.2f}", f"{ratio:.3f}"
    written = usage.completion_tokens, early.result.usage.completion_tokens
    print_row(config.seed, *times, computed, *written, f"{early.seconds:.2f}")
    return ratio


def run(args: argparse.Namespace) -> None:
    with load_engine(args.model, "native", threads=args.threads) as engine:
        print(f"{engine.info.model}, {engine.info.dtype}, {engine.info.threads} threads; {cpu_name()}")
        print(f"{args.samples} samples of up to {args.tokens} tokens\n")
        times = "In turn, s", "Vote, s", "Ratio"
        print_header("Seed", *times, "Prompt tokens run", "Written", "With early stop", "Its time, s")
        engine.infer([PROBLEM], {"max_tokens": 8, "n": args.samples})
        configs = (RequestConfig(max_tokens=args.tokens, temperature=0.7, seed=seed) for seed in range(args.rounds))
        ratios = [one_round(engine, args.samples, config) for config in configs]
    print(f"\nVote / in turn: {Ratio(ratios)}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.voting", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="default: %(default)s")
    parser.add_argument("--threads", type=int, help="default: every core")
    add_counts(parser, samples=16, tokens=96, rounds=3)
    run_command(parser, run)


if __name__ == "__main__":
    main()
