"""The native engine's speed with LoRA adapters, as a share of its speed without: python -m benchmarks.lora"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.checkpoint import DEFAULT_MODEL, checkpoint_folder, vocab_size
from benchmarks.race import check_lengths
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


def rate(engine: InferEngine, workload: Workload, prompts: list[list[int]], mix: list[str | None]) -> float:
    requests = [InferRequest(prompt_token_ids=ids, adapter=mix[index % len(mix)]) for index, ids in enumerate(prompts)]
    config = RequestConfig(temperature=0, max_tokens=workload.output_tokens, ignore_eos=True)
    engine.flush_cache()
    start = time.perf_counter()
    responses = engine.infer(requests, config, use_tqdm=False)
    seconds = time.perf_counter() - start
    check_lengths(workload, [len(response.choices[0].token_ids or ()) for response in responses])
    return workload.tokens_per_second(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--shorten", type=int, default=1, help="divides the workloads' lengths")
    given = parser.parse_args()

    model, rng = checkpoint_folder(given.model), random.Random(0)
    engine = load_engine(model, "native", speculative="off", dtype=given.dtype, threads=given.threads)
    assert isinstance(engine, InferEngine)
    with engine, tempfile.TemporaryDirectory() as folder:
        for name in ("a", "b"):
            save_random_adapter(model, given.rank, Path(folder, name))
            engine.load_adapter(name, Path(folder, name))
        print(f"{given.model}, rank {given.rank}, {engine.info.dtype}, {engine.info.kernels} kernels\n")
        print("| Workload | Adapters | Tokens/s | Share of the base's |\n|---|---|---|---|")
        for whole in WORKLOADS.values():
            workload = whole.shortened(given.shorten)
            rates: dict[str, list[float]] = {name: [] for name, mix in MIXES.items() if len(mix) <= workload.requests}
            for _ in range(1 + given.rounds):  # the first warms up
                prompts = workload.random_prompts(vocab_size(model), rng)
                for name in rng.sample(list(rates), len(rates)):
                    rates[name].append(rate(engine, workload, prompts, MIXES[name]))
            for name, own in rates.items():
                share = statistics.median(mine / base for mine, base in zip(own[1:], rates["base"][1:], strict=True))
                print(f"| {workload.name} | {name} | {statistics.median(own[1:]):,.0f} | {share:.2f} |", flush=True)


if __name__ == "__main__":
    main()
