"""What grammars, speculation, image caches and weight updates cost or save on the native engine. Sides take turns."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

from benchmarks.checkpoint import DEFAULT_MODEL
from benchmarks.machine import cpu_name
from benchmarks.timing import (
    Timed,
    add_counts,
    in_turns,
    median_seconds,
    run_command,
    timed,
)
from framework import load_engine

_FLAGS = ["has_running_water", "is_open_to_the_public", "needs_a_permit_to_visit", "was_surveyed_this_year"]
_FORM = {
    "schema_version": {"const": "river-survey-form, second edition"},
    "difficulty_of_the_crossing": {"enum": ["easy", "moderate", "hard"]},
    **{name: {"type": "boolean"} for name in _FLAGS},
}
MOSTLY_FIXED = {"type": "object", "properties": _FORM, "required": [*_FORM], "additionalProperties": False}
_PERSON = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
MOSTLY_FREE = {"type": "array", "items": _PERSON | {"required": ["name", "age"]}, "minItems": 100}


def medians(rounds: int, *sides: Callable[[], object]) -> list[float]:
    """Seconds, after a round to warm up."""
    runs = in_turns({str(number): side for number, side in enumerate(sides)}, rounds)
    return [median_seconds(own) for own in runs.values()]


def grammars(model: str, rounds: int) -> None:
    with (
        load_engine(model, "native") as jumping,
        load_engine(model, "native", enable_jump_forward=False, speculative="off") as masking,
    ):

        def answer(engine: Any, count: int, **config: Any) -> Callable[[], object]:
            prompts = [f"Describe river number {number} as JSON." for number in range(count)]
            return lambda: engine.infer(prompts, {"seed": 0, "temperature": 0.7, **config}, use_tqdm=False)

        for count in (1, 16):
            quick, slow = medians(
                rounds, *(answer(each, count, json_schema=MOSTLY_FIXED) for each in (jumping, masking))
            )
            print(f"jump-forward, {count} at once: {quick:.3f} s against {slow:.3f} s, {slow / quick:.2f}x")
            sides = ({"json_schema": MOSTLY_FREE}, {"ignore_eos": True})
            masked, free = medians(rounds, *(answer(masking, count, max_tokens=96, **side) for side in sides))
            print(f"masking, {count} at once: {masked:.3f} s against {free:.3f} s, {free / masked:.2f}x the speed")


def speculation(model: str, rounds: int) -> None:
    """Where there is nothing to copy, so that proposing draft tokens can only cost."""
    topics = ["the sea", "a train", "winter", "bread", "chess", "rain", "a garden", "glass"]
    config = {"seed": 0, "temperature": 1.0, "max_tokens": 64, "ignore_eos": True}
    with (
        load_engine(model, "native", speculative="ngram") as on,
        load_engine(model, "native", speculative="off") as off,
    ):
        for count in (1, 8):
            prompts = [f"Write about {topic}." for topic in topics[:count]]
            sides = (functools.partial(each.infer, prompts, config, use_tqdm=False) for each in (on, off))
            drafted, plain = medians(rounds, *sides)
            print(f"n-gram speculation on free text, {count} at once: {plain / drafted:.3f}x the speed")


def weights(model: str, rounds: int) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    for dtype in ("float32", "bfloat16"):
        state = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype)).state_dict()
        with load_engine(model, "native", dtype=dtype) as engine:
            (seconds,) = medians(rounds, lambda: engine.update_weights(state))  # noqa: B023 (called at once)
        print(f"update_weights in {dtype}: {seconds:.2f} s")


def images(model: str, rounds: int) -> None:
    from PIL import Image

    with load_engine(model, "native") as engine:
        first, second = list[Timed[Any]](), list[Timed[Any]]()
        for number in range(rounds):
            image = Image.new("RGB", (640, 480), (40 * number % 256, 90, 200))
            for runs, question in ((first, "What colour is this?"), (second, "Is there any text in it?")):
                request = {"messages": [{"role": "user", "content": question}], "images": [image]}
                runs.append(timed(functools.partial(engine.infer, [request], {"max_tokens": 1})))
    cold, warm = median_seconds(first), median_seconds(second)
    print(f"first token: {cold:.2f} s for a new image, {warm:.3f} s for a second question, {cold / warm:.0f}x")


PARTS = {"grammars": grammars, "speculation": speculation, "weights": weights, "images": images}


def run(given: argparse.Namespace) -> None:
    print(cpu_name())
    for name in given.only or PARTS:
        PARTS[name](given.image_model if name == "images" else given.model, given.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--image-model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    add_counts(parser, rounds=5)
    run_command(parser, run)


if __name__ == "__main__":
    main()
