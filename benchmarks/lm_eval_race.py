"""A multiple-choice task through our lm-eval model and through lm-eval's `hf`: python -m benchmarks.lm_eval_race"""

import argparse
import functools
import json
import random
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.checkpoint import DEFAULT_MODEL, checkpoint_folder
from benchmarks.timing import (
    Ratio,
    add_counts,
    in_turns,
    median_seconds,
    print_header,
    print_row,
    run_command,
    timed,
)
from framework.backend import available_cores

# The two ways in which tasks ask. With letters, `hf` too reads a question once for all four choices.
STYLES: dict[str, dict[str, Any]] = {
    "text": {"doc_to_text": "Question: {{question}}\nAnswer:", "doc_to_choice": "choices"},
    "letters": {
        "doc_to_text": "Question: {{question}}\n{% for each in choices %}{{'ABCD'[loop.index0]}}. {{each}}\n"
        "{% endfor %}Answer:",
        "doc_to_choice": list("ABCD"),
    },
}
_NAMES = ("Ada", "Bashir", "Chen", "Dara", "Emil")
_GOODS = ("apples", "stamps", "marbles", "pencils", "tickets")


class Evaluation(NamedTuple):
    accuracy: float
    scores: list[float]


def problems(gsm8k: Path | None, count: int, rng: random.Random) -> list[tuple[str, int]]:
    if gsm8k is not None:
        rows = [json.loads(line) for line in gsm8k.read_text(encoding="utf-8").splitlines()[:count]]
        return [(row["question"], int(row["answer"].rpartition("####")[2].replace(",", ""))) for row in rows]
    made = []
    for _ in range(count):
        name, goods, (had, bought, lost) = rng.choice(_NAMES), rng.choice(_GOODS), rng.sample(range(10, 20), 3)
        story = f"{name} had {had} {goods} on Monday, bought {bought} more on Tuesday and lost {lost} on the way home."
        made.append((f"{story} How many {goods} does {name} have now?", had + bought - lost))
    return made


def as_choices(question: str, answer: int, rng: random.Random) -> dict[str, Any]:
    numbers = [answer, *(answer + step for step in rng.sample([*range(-9, 0), *range(1, 10)], 3))]
    rng.shuffle(numbers)
    choices = [f"The answer is {number}." for number in numbers]
    return {"question": question, "choices": choices, "label": numbers.index(answer)}


def build_task(folder: Path, style: str, shots: int, rows: list[dict[str, Any]]) -> Any:
    """Every question gets the same examples, as in MMLU."""
    from lm_eval.api.task import ConfigurableTask

    files = {split: folder / f"{split}-{shots}-{len(rows)}.jsonl" for split in ("dev", "test")}
    for split, part in (("dev", rows[: max(shots, 1)]), ("test", rows[shots:])):
        files[split].write_text("\n".join(map(json.dumps, part)), encoding="utf-8")
    data = {"data_files": {split: str(path) for split, path in files.items()}, "cache_dir": str(folder)}
    config = {
        "task": "race",
        "dataset_path": "json",
        "dataset_kwargs": data,
        "test_split": "test",
        "fewshot_split": "dev",
        "fewshot_config": {"sampler": "first_n"},
        "num_fewshot": shots,
        "output_type": "multiple_choice",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    return ConfigurableTask(config=config | STYLES[style])


def evaluated(model: Any, task: Any, limit: int | None = None) -> Evaluation:
    """The whole of lm-eval's evaluation is what gets timed."""
    from lm_eval import evaluate

    results = evaluate(model, {"race": task}, limit=limit, bootstrap_iters=0)
    scores = [score for sample in results["samples"]["race"] for score, _ in sample["filtered_resps"]]
    return Evaluation(results["results"]["race"]["acc,none"], scores)


def tuned(peers: dict[str, Any], task: Any, batch_sizes: list[int], trial: int) -> str:
    """The dtype at which `hf` is fastest on the first few questions. Each peer is left at its best batch size."""
    best = {}
    for dtype, peer in peers.items():
        evaluated(peer, task, 1)
        seconds = {}
        for size in batch_sizes:
            peer.batch_size_per_gpu = size
            seconds[size] = timed(functools.partial(evaluated, peer, task, trial)).seconds
        peer.batch_size_per_gpu = min(seconds, key=seconds.__getitem__)
        best[dtype] = min(seconds.values())
    return min(best, key=best.__getitem__)


def new_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--gsm8k", type=Path, help="a JSONL file of GSM8K problems; without it, problems are made up")
    parser.add_argument("--shots", type=int, nargs="+", default=[0, 5])
    parser.add_argument("--styles", nargs="+", choices=STYLES, default=list(STYLES))
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"], help="those that hf tries")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 4, 16], help="those that hf tries")
    parser.add_argument("--trial", type=int, default=8, help="the questions on which hf tries them")
    add_counts(parser, questions=32, rounds=3, threads=available_cores())
    return parser


def run(given: argparse.Namespace) -> None:
    import torch
    from lm_eval.models.huggingface import HFLM

    from framework_lm_eval import FrameworkLM

    torch.set_num_threads(given.threads)
    model, rng = checkpoint_folder(given.model), random.Random(0)
    peers = {dtype: HFLM(str(model), device="cpu", dtype=dtype) for dtype in given.dtypes}
    ours = {dtype: FrameworkLM(model, backend="native", dtype=dtype, threads=given.threads) for dtype in given.dtypes}
    rows = [as_choices(*each, rng) for each in problems(given.gsm8k, given.questions + max(given.shots), rng)]
    print(f"{given.model}, {given.questions} questions, {given.threads} threads; both sides use hf's best dtype\n")
    times = "hf, s", "Ours, s", "Ratio"
    print_header("Choices", "Shots", "dtype", "hf's batch", *times, "hf's accuracy", "Ours", "Largest gap")
    with tempfile.TemporaryDirectory() as folder:
        for style, shots in ((style, shots) for style in given.styles for shots in given.shots):
            task = build_task(Path(folder), style, shots, rows[: given.questions + shots])
            dtype = tuned(peers, task, given.batch_sizes, given.trial)
            evaluated(ours[dtype], task, 1)
            models = {"hf": peers[dtype], "ours": ours[dtype]}
            sides = {name: functools.partial(evaluated, each, task) for name, each in models.items()}
            theirs, own = in_turns(sides, given.rounds, before=ours[dtype].engine.flush_cache, warm_up=False).values()
            gap = max(
                abs(one - other) for one, other in zip(theirs[0].result.scores, own[0].result.scores, strict=True)
            )
            seconds = (f"{median_seconds(side):.1f}" for side in (theirs, own))
            accuracies = (f"{side[0].result.accuracy:.3f}" for side in (theirs, own))
            ratio = f"{Ratio.of(theirs, own).median:.2f}"
            print_row(style, shots, dtype, peers[dtype].batch_size, *seconds, ratio, *accuracies, f"{gap:.4f}")


def main() -> None:
    run_command(new_parser(), run)


if __name__ == "__main__":
    main()
