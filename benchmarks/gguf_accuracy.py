"""GGUF files on the native engine, beside llama.cpp and transformers: python -m benchmarks.gguf_accuracy FILE..."""

import argparse
import math
import re
import subprocess
import time
from pathlib import Path

from benchmarks.errors import BenchmarkError
from benchmarks.peers import DEFAULT_PEERS_DIR, Peers
from benchmarks.timing import print_header, print_row, run_command
from framework import InferRequest, load_engine
from framework.backend import LocalOptions, open_checkpoint

WINDOW = 512


def llama_cpp_perplexity(program: Path, file: Path, text: Path, windows: int) -> float:
    command = (program, "--model", file, "--file", text, "--ctx-size", WINDOW, "--chunks", windows, "--no-escape")
    output = subprocess.run([*map(str, command)], capture_output=True, text=True, check=False)
    if not (found := re.search(r"Final estimate: PPL = ([\d.]+)", output.stdout + output.stderr)):
        raise BenchmarkError(f"{program.name} gave no figure: {output.stderr[-300:]}")
    return float(found[1])


def windows_of(file: Path, text: Path, count: int) -> list[list[int]]:
    """As llama-perplexity cuts them."""
    tokenizer = open_checkpoint(file, LocalOptions()).tokenizer()
    ids, bos = tokenizer.encode(text.read_text(encoding="utf-8")), tokenizer.encode("")
    if len(ids) < count * WINDOW:
        raise BenchmarkError(f"{text} has {len(ids)} tokens, and {count} windows need {count * WINDOW}")
    return [bos + ids[start + len(bos) : start + WINDOW] for start in range(0, count * WINDOW, WINDOW)]


def native_logprobs(file: Path, windows: list[list[int]]) -> tuple[list[list[float]], float]:
    """Of each window's tokens but the first, and the seconds that loading took."""
    start = time.perf_counter()
    with load_engine(file, "native", dtype="float32") as engine:
        seconds, requests = time.perf_counter() - start, [InferRequest(prompt_token_ids=ids) for ids in windows]
        responses = engine.infer(requests, {"max_tokens": 0, "prompt_logprobs": 0}, use_tqdm=False)
    return [[each.logprob for each in response.prompt_logprobs or () if each] for response in responses], seconds


def transformers_logprobs(file: Path, ids: list[int]) -> list[float]:
    """Through transformers' own reader of GGUF files, which is right only for models without RoPE scaling."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32)
    with torch.no_grad():
        logprobs = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    return list(logprobs[range(len(ids) - 1), ids[1:]].tolist())


def run(arguments: argparse.Namespace) -> None:
    program = Peers(arguments.peers).llama_cpp_build / "bin" / "llama-perplexity"
    print_header("File", "Load (s)", "Perplexity", "llama.cpp's", "Difference", "Largest logprob error")
    for file in arguments.files:
        windows = windows_of(file, arguments.text, arguments.windows)
        logprobs, seconds = native_logprobs(file, windows)
        scored = [each for window in logprobs for each in window[WINDOW // 2 :]]
        own = math.exp(-sum(scored) / len(scored))
        theirs = llama_cpp_perplexity(program, file, arguments.text, arguments.windows)
        pairs = zip(logprobs[0], transformers_logprobs(file, windows[0]), strict=True)
        error = max(abs(one - other) for one, other in pairs)
        print_row(
            file.name, f"{seconds:.1f}", f"{own:.4f}", f"{theirs:.4f}", f"{own / theirs - 1:+.2%}", f"{error:.5f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--windows", type=int, default=4, help=f"of {WINDOW} tokens; the second half of each is scored")
    parser.add_argument("--peers", type=Path, default=DEFAULT_PEERS_DIR)
    run_command(parser, run, OSError)
