"""Collecting one layer's activations over prompts of mixed length, next to padded batches with a forward hook.

transformers runs without its LM head and KV cache. The prompts are random ids, so they share no prefix.
"""

import argparse
import random
from typing import Any

import numpy as np
import torch
from transformers import AutoModel

from benchmarks.errors import BenchmarkError
from benchmarks.machine import cpu_name
from benchmarks.timing import Ratio, add_counts, in_turns, median_seconds, print_header, print_row, run_command
from framework import Activations, InferEngine, InferRequest, RequestConfig, load_engine

TOLERANCE = 1e-3  # of a row's largest value, or of 1 where that is less


def with_native(engine: InferEngine, prompts: list[list[int]], layer: int) -> list[Any]:
    config = RequestConfig(max_tokens=0, activations=Activations(layers=(layer,)))
    responses = engine.infer([InferRequest(prompt_token_ids=each) for each in prompts], config, use_tqdm=False)
    return [response.activations[layer] for response in responses]


@torch.inference_mode()
def with_hook(model: Any, prompts: list[list[int]], layer: int, batch_size: int, sort: bool) -> list[Any]:
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]) * sort)
    outputs: list[Any] = []
    found = {}
    with model.layers[layer].register_forward_hook(lambda module, inputs, output: outputs.append(output)):
        for first in range(0, len(order), batch_size):
            batch = order[first : first + batch_size]
            ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(prompts[index]) for index in batch], batch_first=True)
            model(ids.to(model.device), attention_mask=(ids > 0).to(model.device), use_cache=False)
            for index, rows in zip(batch, outputs.pop().float().cpu().numpy(), strict=True):
                found[index] = rows[: len(prompts[index])]
    return [found[index] for index in range(len(prompts))]


def run(args: argparse.Namespace) -> None:
    with load_engine(args.model, "native", threads=args.threads, dtype=args.dtype) as engine:
        info = engine.info
        torch.set_num_threads(info.threads or torch.get_num_threads())
        model = AutoModel.from_pretrained(args.model, dtype=args.dtype).to(info.device).eval()
        layer, chance = model.config.num_hidden_layers // 2, random.Random(0)
        lengths = [chance.randint(min(4, args.longest), args.longest) for _ in range(args.prompts)]
        prompts = [[chance.randrange(1, model.config.vocab_size) for _ in range(length)] for length in lengths]
        with_native(engine, prompts[:4], layer)
        with_hook(model, prompts[:4], layer, args.batch, sort=False)

        sides = {
            "native": lambda: with_native(engine, prompts, layer),
            "padded batches with a hook": lambda: with_hook(model, prompts, layer, args.batch, sort=False),
        }
        if args.sorted:
            sides["the same, sorted by length"] = lambda: with_hook(model, prompts, layer, args.batch, sort=True)
        runs = in_turns(sides, args.rounds, before=engine.flush_cache, warm_up=False)

    print(f"{info.model}, layer {layer}, {info.dtype}, {info.device}, {info.threads} threads; {cpu_name()}")
    print(f"{args.prompts} prompts of {min(lengths)} to {max(lengths)} tokens, {sum(lengths)} in all\n")
    print_header("Side", "Seconds", "Prompt tokens/s", "Its time over native's")
    for name, own in runs.items():
        seconds = median_seconds(own)
        print_row(name, f"{seconds:.2f}", f"{sum(lengths) / seconds:.0f}", Ratio.of(own, runs["native"]))
    ours, theirs = (np.concatenate(runs[name][0].result) for name in list(sides)[:2])
    gaps = np.abs(ours - theirs).max(1)
    relative = (gaps / np.maximum(np.abs(theirs).max(1), 1)).max()
    print(f"\nThe largest difference is {gaps.max():.1e}, or {relative:.1e} of a row's largest value.")
    if args.dtype == "float32" and not relative <= TOLERANCE:
        raise BenchmarkError("the activations differ")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.activations", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="default: %(default)s")
    parser.add_argument("--threads", type=int, help="default: every core")
    parser.add_argument("--sorted", action="store_true", help="also time batches that are sorted by length")
    add_counts(parser, prompts=1000, longest=32, batch=32, rounds=1)
    run_command(parser, run)


if __name__ == "__main__":
    main()
