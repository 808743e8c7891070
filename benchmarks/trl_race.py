"""GRPO steps with our trainer and with TRL's default generation: python -m benchmarks.trl_race"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from typing import Any, NamedTuple

from benchmarks.checkpoint import DEFAULT_MODEL, checkpoint_folder
from benchmarks.timing import add_counts, print_header, print_row, run_command
from framework.backend import available_cores

_TOPICS = ("rivers flood", "bread rises", "metal rusts", "birds migrate", "ice floats", "leaves fall", "tides turn")


class StepTimes(NamedTuple):
    generating: float  # with the sync, the wake and the sleep
    whole: float


def time_steps(trainer_class: Any, folder: str, arguments: argparse.Namespace) -> StepTimes:
    """Medians in seconds, over every step but the first, which loads the engine."""
    import datasets
    import peft
    import transformers
    import trl

    generating: list[float] = []
    ends: list[float] = []

    class Timed(trainer_class):  # type: ignore[misc]
        def _generate(self, prompts: list[Any]) -> Any:
            start = time.perf_counter()
            completions = super()._generate(prompts)
            generating.append(time.perf_counter() - start)
            return completions

    class Clock(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    def length(completions: list[Any], **_: Any) -> list[float]:
        return [float(len(turns[0]["content"])) for turns in completions]

    chats = [[{"role": "user", "content": f"Explain why {topic}."}] for topic in _TOPICS * arguments.prompts]
    with tempfile.TemporaryDirectory() as output:
        args = trl.GRPOConfig(
            output,
            max_steps=arguments.steps + 1,
            per_device_train_batch_size=arguments.prompts * arguments.generations,
            num_generations=arguments.generations,
            max_completion_length=arguments.tokens,
            generation_kwargs={"min_new_tokens": arguments.tokens},  # so that both sides write as many
            temperature=0.7,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
        )
        lora = peft.LoraConfig(r=8, target_modules="all-linear") if arguments.lora else None
        data = datasets.Dataset.from_dict({"prompt": chats})
        trainer = Timed(folder, length, args, data, callbacks=[Clock()], peft_config=lora)
        trainer.remove_callback(transformers.ProgressCallback)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    steps = [end - start for start, end in itertools.pairwise(ends)]
    return StepTimes(statistics.median(generating[1:]), statistics.median(steps))


def run(arguments: argparse.Namespace) -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import huggingface_hub
    import torch
    import trl

    import framework_trl

    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # it may have read its environment already
    torch.set_num_threads(arguments.threads)
    folder = str(checkpoint_folder(arguments.model))
    theirs, ours = (time_steps(each.GRPOTrainer, folder, arguments) for each in (trl, framework_trl))
    print_header("seconds a step", "TRL's default", "framework_trl", "ours / TRL's")
    for name, their, our in zip(("generating", "whole step"), theirs, ours, strict=True):
        print_row(name, f"{their:.2f}", f"{our:.2f}", f"{our / their:.2f}")


def new_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--lora", action="store_true", help="train a LoRA adapter of rank 8")
    add_counts(parser, steps=2, prompts=1, generations=8, tokens=64, threads=available_cores())
    return parser


def main() -> None:
    run_command(new_parser(), run)


if __name__ == "__main__":
    main()
