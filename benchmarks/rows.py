"""The rows of the race: what runs in each, against what, and the ratio that native aims for."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.errors import NotInstalledError
from benchmarks.limits import Limits
from benchmarks.other_runners import PERPLEXITY, Command, Crowded, Perplexity
from benchmarks.runner import Runner
from benchmarks.variants import PEERS, Setup, Variants, llama_bench, native
from framework.apps.bench.workloads import OUTPUT_RATE, PROMPT_RATE, SECONDS, WORKLOADS, Workload

BEST_PEER, LIMIT = "best peer", "limit"
_FIRST_TOKEN = Workload("first token", requests=1, prompt_tokens=1, output_tokens=1, counted="seconds")
_QUEUE = Workload("queue", requests=10_000, prompt_tokens=2, output_tokens=2, counted="output")
_PROMPT = "Why is the sky blue?"
_PERPLEXITY_TEXTS = 24  # of each kind
_GGUF_PATHS: dict[str, dict[str, Any]] = {"": {}, "-int8": {"quantization": "int8"}}


@dataclass(frozen=True)
class Row:
    workload: Workload
    targets: Mapping[str, float]  # by what native is compared with; above 1, native is ahead
    native: Callable[[Setup], Runner] = native
    peers: Mapping[str, Callable[[Setup, Workload], Variants]] = field(default_factory=lambda: PEERS)
    references: Mapping[str, Callable[[Setup], Runner]] = field(default_factory=dict)  # the limit, or native otherwise
    unit: str | None = None  # where it is not the workload's
    slow: bool = False
    trial_factor: int = 4  # how many times shorter a trial is

    @property
    def units(self) -> list[str]:
        usual = {"prompt": [PROMPT_RATE], "output": [OUTPUT_RATE], "both": [PROMPT_RATE, OUTPUT_RATE]}
        return [self.unit] if self.unit else usual.get(self.workload.counted, [SECONDS])


def _plain(**options: Any) -> Callable[[Setup], Runner]:
    """With no speculation, which would profit from the loops that a model falls into after random ids."""
    return partial(native, speculative="off", **options)


def _on_random_ids(name: str, targets: Mapping[str, float], **settings: Any) -> Row:
    limit = {LIMIT: lambda setup: Limits(setup.folder, setup.threads)}
    return Row(WORKLOADS[name], targets, _plain(), references=limit, **settings)


def _int8(name: str, target: float) -> Row:
    peers = {"llama.cpp": lambda setup, _: llama_bench(setup, ("q8_0",))}
    return Row(WORKLOADS[name], {BEST_PEER: target}, _plain(quantization="int8"), peers)


def _on_gguf(weight_type: str, name: str, target: float, **options: Any) -> Row:
    peers = {"llama.cpp": lambda setup, _: llama_bench(setup, (weight_type,))}
    trial_factor = 1 if name == "prefill" else 4
    return Row(
        WORKLOADS[name], {BEST_PEER: target}, _plain(gguf=weight_type, **options), peers, trial_factor=trial_factor
    )


def _avx2(name: str, **settings: Any) -> Row:
    peers = {"llama.cpp": lambda setup, _: llama_bench(setup, avx2=True)}
    return Row(WORKLOADS[name], {BEST_PEER: 1.0}, _plain(kernels="avx2"), peers, **settings)


def _perplexity(setup: Setup, **options: Any) -> Runner:
    problems = [f"{question}\n{answer}" for question, answer in setup.texts.problems[:_PERPLEXITY_TEXTS]]
    if not problems or not setup.texts.questions:
        raise NotInstalledError("it needs --chat-data and --eval-data")
    return Perplexity(native(setup, **options), (*problems, *setup.texts.questions[:_PERPLEXITY_TEXTS]))


def _run_command(setup: Setup) -> Runner:
    command = (sys.executable, "-m", "framework.apps.cli", "run", "--model", str(setup.folder), "--backend", "native")
    return Command("framework-infer run", (*command, "--max-tokens", "1", "--temperature", "0", _PROMPT))


def _plain_script(setup: Setup, _: Workload) -> Variants:
    python, script = setup.peers.python("transformers"), Path(__file__).parent / "workers" / "plain_transformers.py"
    setup.peers.require("transformers", setup.model, python)
    return {"a plain script": Command(script.name, (str(python), str(script), str(setup.folder), _PROMPT))}


ROWS = {
    "decode": _on_random_ids("decode", {BEST_PEER: 1.3, LIMIT: 0.9}),
    "prefill": _on_random_ids("prefill", {BEST_PEER: 1.1}, trial_factor=1),
    "batch": _on_random_ids("batch", {BEST_PEER: 1.6}),
    "long": _on_random_ids("long", {BEST_PEER: 1.1}, slow=True, trial_factor=2),
    "chat": Row(
        WORKLOADS["chat"],
        {BEST_PEER: 1.6, "native, greedy": 0.9},
        references={"native, greedy": lambda setup: native(setup).changing(temperature=0, top_p=1)},
        slow=True,
    ),
    "eval": Row(WORKLOADS["eval"], {BEST_PEER: 1.6}, slow=True),
    "edit": Row(
        WORKLOADS["edit"],
        {BEST_PEER: 2.0, "native, no speculation": 2.0},
        partial(native, speculative="ngram"),
        references={"native, no speculation": _plain()},
        trial_factor=2,
    ),
    "int8-decode": _int8("decode", 1.3),
    "int8-batch": _int8("batch", 2.0),
    "int8-perplexity": Row(
        _FIRST_TOKEN,
        {"native, float32": 1 / 1.01},
        partial(_perplexity, quantization="int8"),
        peers={},
        references={"native, float32": partial(_perplexity, dtype="float32")},
        unit=PERPLEXITY,
    ),
    **{
        f"{weight_type}{path}-{name}": _on_gguf(weight_type, name, target, **options)
        for weight_type in ("q4_k_m", "q8_0")
        for path, options in _GGUF_PATHS.items()
        for name, target in (("decode", 1.1), ("batch", 1.5), ("prefill", 1.0))
    },
    "avx2-decode": _avx2("decode"),
    "avx2-prefill": _avx2("prefill", trial_factor=1),
    "avx2-batch": _avx2("batch"),
    "start": Row(_FIRST_TOKEN, {BEST_PEER: 1 / 0.75}, _run_command, {"transformers": _plain_script}),
    "neighbour": Row(
        WORKLOADS["decode"],
        {"native, alone": 0.5},
        lambda setup: Crowded(native(setup, speculative="off")),
        peers={},
        references={"native, alone": _plain()},
    ),
    "queue": Row(
        _QUEUE,
        {"native, 1,000 queued": 0.95},
        peers={},
        references={"native, 1,000 queued": lambda setup: native(setup).changing(requests=1000)},
        slow=True,
    ),
}
