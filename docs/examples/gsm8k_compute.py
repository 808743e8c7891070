"""Plots accuracy on GSM8K against tokens spent, for greedy decoding, voting and best-of-N.

Each problem is sampled once, into a cache file, so an interrupted run goes on where it stopped. The controllers then
choose among those same samples: n in a row, starting from each in turn, which narrows the error bars for free.
"""

import argparse
import functools
import inspect
import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from framework import InferError, InferRequest, RequestConfig, load_engine
from framework_scaffolding import BestOfN, Generate, MajorityVote, Output, RewardModel, ScaffoldingLlm

CACHE_VERSION = 1
INSTRUCTION = "\nThink step by step, and end with the final number."
answer_of = MajorityVote().answer_of


def read_problems(path, limit):
    """Each problem's prompt, with its right answer."""
    problems = {}
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if len(problems) == limit:
                break
            if line.strip():
                try:
                    row = json.loads(line)
                    prompt, right = row["question"] + INSTRUCTION, answer_of(str(row["answer"]))
                except (ValueError, KeyError, TypeError):
                    right = None
                if right is None:
                    raise ValueError(f"line {number} of {path} is not JSON with a question and a numeric answer")
                problems[prompt] = right
    if len(problems) < 2:
        raise ValueError(f"{path} must hold at least two problems")
    return problems


def read_cache(path, settings):
    rows = {}
    for line in path.read_text().splitlines() if path.exists() else []:
        try:
            row = json.loads(line)
        except ValueError:  # the run was interrupted here
            continue
        if row.get("settings") == settings:
            for stored in row["outputs"]:
                stored["end"] = "length" if len(stored["logprobs"]) == settings["max_tokens"] else "stop"
            rows[row["prompt"]] = row["outputs"]
    return rows


def sample(prompts, settings, cache, threads):
    """Appends each problem's samples to the cache, with its greedy answer last."""

    def draw(request, config):
        outputs = yield [*[Generate(request, config)] * settings["samples"], Generate(request, config, temperature=0)]
        stored = [{"text": each.text, "logprobs": [t.logprob for t in each.logprobs.content]} for each in outputs]
        return outputs[-1].with_details(stored=stored)

    config = RequestConfig(logprobs=True, **{name: settings[name] for name in ("max_tokens", "temperature", "seed")})
    options = {"generation_config": "neutral", "dtype": settings["dtype"], "threads": threads}
    with load_engine(settings["model"], "native", **options) as engine, cache.open("a") as file:
        print(file=file)  # ends a line that was cut off
        with ScaffoldingLlm(draw, engine, max_parallel_requests=12) as llm:
            for index, response in llm.infer_iter(prompts, config, use_tqdm=True):
                if isinstance(response, InferError):
                    raise response
                row = {"settings": settings, "prompt": prompts[index], "outputs": response.outputs[0].details["stored"]}
                print(json.dumps(row), file=file, flush=True)


def drive(work):
    """Runs a controller that needs no engine: it yields only other controllers, and calls."""
    if isinstance(work, list):
        return [drive(each) for each in work]
    if not inspect.isgenerator(work):
        return work.function(*work.arguments)
    try:
        wanted = next(work)
        while True:
            wanted = work.send(drive(wanted))
    except StopIteration as end:
        return end.value


def choose(make_controller, prompt, samples):
    """The text that a controller picks when these are its samples, and the tokens of those that it drew."""
    drawn = []

    def replay(request, config):
        drawn.append(stored := samples[len(drawn)])
        tokens = [{"token": "", "token_id": None, "bytes": [], "logprob": each} for each in stored["logprobs"]]
        yield []
        return Output(
            message={"content": stored["text"]}, logprobs={"content": tokens}, finish_reason=stored.get("end")
        )

    controller = make_controller(n=len(samples), sampler=replay)
    winner = drive(controller(InferRequest([{"role": "user", "content": prompt}]), RequestConfig()))
    return winner.text, sum(len(each["logprobs"]) for each in drawn)


def measure(make_controller, n, problems, samples):
    """For each problem: the share of its groups of `n` that end right, and the mean of their tokens."""
    rows = []
    for prompt, right in problems.items():
        groups = [(samples[prompt] * 2)[first : first + n] for first in range(len(samples[prompt]))]
        chosen = [choose(make_controller, prompt, group) for group in groups]
        rows.append(np.mean([(answer_of(text) == right, tokens) for text, tokens in chosen], axis=0))
    return np.array(rows).T


def interval(values):
    """The mean in percent, and its 95% bootstrap interval over problems."""
    means = np.random.default_rng(0).choice(values, (10_000, len(values))).mean(axis=1)
    return 100 * np.array([values.mean(), *np.quantile(means, [0.025, 0.975])])


def report(problems, rows, args):
    methods = {
        "vote": MajorityVote,
        "vote, early stop": functools.partial(MajorityVote, early_stop=True),
        "best-of-N, likelihood": BestOfN,
    }
    if args.reward_model:
        reward = functools.cache(RewardModel(args.reward_model))
        methods["best-of-N, reward"] = functools.partial(
            BestOfN, score=lambda request, text: reward(request.messages[0]["content"], text)
        )
    samples = {prompt: rows[prompt][:-1] for prompt in problems}
    sizes = [2**power for power in range(args.samples.bit_length())]
    greedy = measure(MajorityVote, 1, problems, {prompt: rows[prompt][-1:] for prompt in problems})
    curves = {"greedy": {1: greedy}}
    curves |= {name: {n: measure(make, n, problems, samples) for n in sizes} for name, make in methods.items()}

    print("| Method | n | Tokens a problem | Accuracy, % | Gain on greedy, points |\n|---|---|---|---|---|")
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        for n, (right, tokens) in curve.items():
            accuracy = "{:.1f} ({:.1f} to {:.1f})".format(*interval(right))
            gain = "" if name == "greedy" else "{:+.1f} ({:+.1f} to {:+.1f})".format(*interval(right - greedy[0]))
            print(f"| {name} | {n} | {tokens.mean():.0f} | {accuracy} | {gain} |")
        mean, low, high = np.array([interval(right) for right, _ in curve.values()]).T
        spent = [tokens.mean() for _, tokens in curve.values()]
        axes.errorbar(spent, mean, [mean - low, high - mean], label=name, marker="o", capsize=3, elinewidth=0.8)
    axes.set_title(f"{args.model}, {len(problems)} problems", parse_math=False)
    axes.set(xlabel="Tokens written for a problem", ylabel="Accuracy, % (95% interval)", ylim=(0, None))
    axes.legend()
    figure.savefig(args.plot, dpi=100)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument(
        "problems", type=Path, help="JSON lines with a question and an answer, as in GSM8K's test.jsonl"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a hub id or a folder")
    parser.add_argument("--reward-model", help="a sequence classifier, for a second best-of-N curve")
    parser.add_argument("--dtype", default="bfloat16", help="float32 gives the same bits on every CPU")
    parser.add_argument("--temperature", type=float, default=0.7, help="of the samples")
    parser.add_argument("--cache", type=Path, default="gsm8k-samples.jsonl", help="where the samples are kept")
    parser.add_argument("--plot", type=Path, default="gsm8k.png", help="where the plot goes")
    for name, default in {"limit": 48, "samples": 8, "max-tokens": 320, "seed": 0, "threads": None}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=" ")
    args = parser.parse_args(arguments)
    if min(args.limit - 1, args.samples, args.max_tokens) < 1:
        parser.error("--limit must be at least 2, and --samples and --max-tokens at least 1")
    if args.cache.resolve() == args.problems.resolve():
        parser.error("--cache is written to, so it cannot be the file of problems")
    names = ("model", "dtype", "samples", "max_tokens", "temperature", "seed")
    settings = {"version": CACHE_VERSION} | {name: getattr(args, name) for name in names}
    try:
        problems, cached = read_problems(args.problems, args.limit), read_cache(args.cache, settings)
        if missing := [prompt for prompt in problems if prompt not in cached]:
            sample(missing, settings, args.cache, args.threads)
        report(problems, read_cache(args.cache, settings), args)
    except (InferError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
