"""The host's time for one decoding step of the GPU path, with every launch stubbed: python -m benchmarks.host_time

It needs Triton and no GPU. The engine runs as it would on one, from the scheduler to the responses' text. The stub's
tokens are random, and the time is the CPU time of the engine's thread.
"""

import argparse
import contextlib
import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton

from benchmarks.checkpoint import DEFAULT_MODEL, checkpoint_folder, vocab_size
from benchmarks.gpu.shapes import SHAPES, write_checkpoint
from framework import InferEngine, InferRequest, load_engine
from framework_native.kernels.cuda.gpu import Ints

CONFIGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.8, "top_p": 0.95, "seed": 0},
    "sampled, with logprobs": {"temperature": 0.8, "top_p": 0.95, "seed": 0, "logprobs": True},
    "sampled, with a stop string": {"temperature": 0.8, "top_p": 0.95, "seed": 0, "stop": ["\nQuestion 1:"]},
}
_FIRST_PLAIN_TOKEN = 300  # those before may be special, or parts of characters
_DRAWN_TOKENS = 20_000


class StubGpu:
    """Copies are made in the host's memory, and a graph's replay does nothing."""

    device, name, multiprocessors, shared_bytes = torch.device("cpu"), "stub", 132, 227 << 10

    def __init__(self, vocab: int) -> None:
        self.steps: list[tuple[int, float]] = []  # each step's number of draws, and when it was queued
        self._tokens = np.random.default_rng(0).integers(_FIRST_PLAIN_TOKEN, min(vocab, _DRAWN_TOKENS), 1 << 20)

    def __getattr__(self, name: str) -> Callable[[], None]:
        return lambda: None

    def active(self) -> Any:
        return torch.inference_mode()

    def memory(self) -> tuple[int, int]:
        return 80 << 30, 80 << 30

    def capture(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        return lambda: None, work()

    def upload(self, values: Ints, into: torch.Tensor | None = None) -> torch.Tensor:
        pinned = torch.from_numpy(values.copy())
        return pinned if into is None else into.copy_(pinned)

    def download(self, tensor: torch.Tensor) -> Callable[[], Ints]:
        results = np.zeros(tensor.shape, np.int32)
        first = len(self.steps) * len(results) % (len(self._tokens) - len(results))
        results[:, 0] = self._tokens[first : first + len(results)]
        self.steps.append((len(results), time.thread_time()))
        return lambda: results


def skip_launch(kernel: Any, first: Any, *rest: Any, **settings: Any) -> None:
    if kernel.__name__ == "fill_placeholders":  # torch looks the ids up, and would refuse a negative one
        first.clamp_(min=0)


@contextlib.contextmanager
def stubbed_engine(gpu: StubGpu, tokenizer: Path, sequences: int, context: int) -> Iterator[InferEngine]:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("framework_native.engine.choose_gpu", return_value=0),
        mock.patch("framework_native.kernels.cuda.loading.Gpu", return_value=gpu),
        mock.patch("framework_native.kernels.cuda.loading.tune", create=True),
        mock.patch.object(triton.JITFunction, "run", skip_launch),
    ):
        write_checkpoint(SHAPES["tiny"] | {"vocab_size": vocab_size(tokenizer)}, Path(folder))
        options: dict[str, Any] = {"max_num_seqs": sequences, "num_blocks": sequences * (context // 64 + 2)}
        options |= {"tokenizer": str(tokenizer), "kernels": "triton", "dtype": "float32", "speculative": "off"}
        with load_engine(folder, "native", **options) as engine:
            yield engine


def step_milliseconds(engine: InferEngine, gpu: StubGpu, prompts: list[list[int]], config: dict[str, Any]) -> float:
    """The mean over the steps in which all the prompts decode, so it counts those that start a block too."""
    gpu.steps.clear()
    engine.infer([InferRequest(prompt_token_ids=prompt) for prompt in prompts], config, use_tqdm=False)
    full = [queued for draws, queued in gpu.steps if draws == len(prompts)]
    return 1000 * statistics.fmean(later - earlier for earlier, later in itertools.pairwise(full))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default=DEFAULT_MODEL, help="the model whose vocabulary spells the tokens")
    parser.add_argument("--sequences", type=int, default=256)
    parser.add_argument("--prompt-tokens", type=int, default=512, help="the longest; the shortest has half as many")
    parser.add_argument("--output-tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    tokenizer, longest = checkpoint_folder(arguments.tokenizer), arguments.prompt_tokens
    gpu, chance = StubGpu(vocab := vocab_size(tokenizer)), random.Random(0)
    prompts = [
        chance.choices(range(vocab), k=chance.randint(longest // 2, longest)) for _ in range(arguments.sequences)
    ]
    print(f"{arguments.sequences} sequences; ms a step, the median and range of {arguments.rounds} rounds")
    with stubbed_engine(gpu, tokenizer, arguments.sequences, longest + arguments.output_tokens) as engine:
        for name, config in CONFIGS.items():
            config = config | {"max_tokens": arguments.output_tokens, "ignore_eos": True}
            times = [step_milliseconds(engine, gpu, prompts, config) for _ in range(arguments.rounds)]
            print(f"{name:30}{statistics.median(times):.2f} ({min(times):.2f} to {max(times):.2f})")


if __name__ == "__main__":
    main()
