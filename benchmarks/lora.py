"""The native engine's speed with LoRA adapters, as a share of its speed without: python -m benchmarks.lora"""

import argparse
import functools
import random
import tempfile
from pathlib import Path

from benchmarks.checkpoint import DEFAULT_MODEL, checkpoint_folder, vocab_size
from benchmarks.runner import check_lengths
from benchmarks.timing import (
    Ratio,
    add_counts,
    in_turns,
    median_seconds,
    print_header,
    print_row,
    run_command,
)
from benchmarks.workloads import WORKLOADS, Workload
from framework import InferEngine, InferRequest, RequestConfig, load_engine

# The adapters that a workload's requests take in turn.
MIXES: dict[str, list[str | None]] = {"base": [None], "one adapter": ["a"], "two and the base": ["a", "b", None]}


def save_random_adapter(model: Path, rank: int, folder: Path) -> None:
    """On every projection of the attention and the MLP, which costs the most."""
    import peft
    import transformers

    config = peft.LoraConfig(r=rank, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(folder)


def answer(engine: InferEngine, workload: Workload, prompts: list[list[int]], mix: list[str | None]) -> None:
    requests = [InferRequest(prompt_token_ids=ids, adapter=mix[index % len(mix)]) for index, ids in enumerate(prompts)]
    config = RequestConfig(temperature=0, max_tokens=workload.output_tokens, ignore_eos=True)
    responses = engine.infer(requests, config, use_tqdm=False)
    check_lengths(workload, [len(response.choices[0].token_ids or ()) for response in responses])


def run(given: argparse.Namespace) -> None:
    model, rng = checkpoint_folder(given.model), random.Random(0)
    engine = load_engine(model, "native", speculative="off", dtype=given.dtype, threads=given.threads)
    with engine, tempfile.TemporaryDirectory() as folder:
        for name in ("a", "b"):
            save_random_adapter(model, given.rank, Path(folder, name))
            engine.load_adapter(name, Path(folder, name))
        print(f"{given.model}, rank {given.rank}, {engine.info.dtype}, {engine.info.kernels} kernels\n")
        print_header("Workload", "Adapters", "Tokens/s", "Share of the base's")
        for whole in WORKLOADS.values():
            workload = whole.shortened(given.shorten)
            ask = functools.partial(answer, engine, workload, workload.random_prompts(vocab_size(model), rng))
            sides = {name: functools.partial(ask, mix) for name, mix in MIXES.items() if len(mix) <= workload.requests}
            runs = in_turns(sides, given.rounds, before=engine.flush_cache)
            for name, own in runs.items():
                rate, share = workload.tokens_per_second(median_seconds(own)), Ratio.of(runs["base"], own).median
                print_row(workload.name, name, f"{rate:,.0f}", f"{share:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--shorten", type=int, default=1, help="divides the workloads' lengths")
    add_counts(parser, rank=16, rounds=5)
    run_command(parser, run)


if __name__ == "__main__":
    main()
