"""Answers the first questions about a GPU: does the native engine run, how fast is one request, and do bits repeat?"""

import argparse
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.gpu.machine import describe_gpu
from benchmarks.gpu.shapes import SHAPES, write_checkpoint
from framework import InferRequest, RequestConfig, load_engine

PROMPT_LENGTHS = (700, 300, 33, 1)  # the first two are split among programs when they decode
CHECKED_TOKENS, TIMED_TOKENS = 8, 256
_LOGPROB_TOLERANCE = 0.15  # of bfloat16 against float32; the default shape has logits with a spread of 0.6


class FirstLook:
    def __init__(self, folder: Path, shape: str, device: str) -> None:
        self._start = time.perf_counter()
        self._folder, self._device = folder, device
        self._token_bytes = write_checkpoint(SHAPES[shape], folder)
        name, self._bandwidth = describe_gpu(device)
        rng, vocabulary = random.Random(0), range(SHAPES[shape]["vocab_size"])
        self._prompts = [rng.choices(vocabulary, k=length) for length in PROMPT_LENGTHS]
        self._say(f"The shape of {shape} with random weights, on {name}, with torch {torch.__version__}.")

    def run(self) -> bool:
        with self._load(batch_invariant=False) as engine:
            answers = self._generate(engine, self._prompts)
            self._time_one_request(engine)
        is_right = self._is_like_transformers(answers)
        with self._load(batch_invariant=True) as engine:
            together = self._generate(engine, self._prompts)
            is_repeatable = self._has_the_same_bits(engine, together)
            self._time_one_request(engine)
        return self._is_like_transformers(together) and is_right and is_repeatable

    def _say(self, text: str) -> None:
        print(f"[{time.perf_counter() - self._start:4.0f} s] {text}", flush=True)

    def _load(self, batch_invariant: bool) -> Any:
        """With small limits, so that there is little to tune and capture."""
        start, context = time.perf_counter(), max(PROMPT_LENGTHS) + TIMED_TOKENS
        options: dict[str, Any] = {"device": self._device, "batch_invariant": batch_invariant, "speculative": "off"}
        options |= {"max_num_seqs": len(self._prompts), "max_model_len": context, "max_num_batched_tokens": 256}
        engine = load_engine(self._folder, "native", **options)
        loaded = f"loaded in {time.perf_counter() - start:.0f} s, with {engine.info.kernels} attention"
        self._say(f"batch_invariant={batch_invariant}: {loaded}.")
        return engine

    def _generate(self, engine: Any, prompts: list[list[int]]) -> list[list[tuple[int, float]]]:
        engine.flush_cache()
        config = RequestConfig(max_tokens=CHECKED_TOKENS, temperature=1, seed=0, logprobs=True, ignore_eos=True)
        responses = engine.infer([InferRequest(prompt_token_ids=prompt) for prompt in prompts], config, use_tqdm=False)
        return [[(entry.token_id, entry.logprob) for entry in each.choices[0].logprobs.content] for each in responses]

    def _time_one_request(self, engine: Any) -> None:
        config = RequestConfig(max_tokens=TIMED_TOKENS, temperature=0, ignore_eos=True)
        start = time.perf_counter()
        engine.infer([InferRequest(prompt_token_ids=self._prompts[-1])], config, use_tqdm=False)
        rate = TIMED_TOKENS / (time.perf_counter() - start)
        share = f", {rate * self._token_bytes / self._bandwidth:.0%} of the rated bandwidth" if self._bandwidth else ""
        self._say(f"It runs. One request: {rate:,.0f} tokens/s{share}.")

    def _has_the_same_bits(self, engine: Any, together: list[list[tuple[int, float]]]) -> bool:
        alone = [self._generate(engine, [prompt])[0] for prompt in self._prompts]
        engine.flush_cache()
        scores = engine.score(
            [(prompt, [token for token, _ in answer]) for prompt, answer in zip(self._prompts, together, strict=True)]
        )
        prefilled = [[(entry.token_id, entry.logprob) for entry in score.tokens] for score in scores]
        checks = {"alone as in a batch": alone == together, "in prefill as in decode": prefilled == together}
        for what, holds in checks.items():
            self._say(f"The same bits {what}: {'yes' if holds else 'NO'}.")
        return all(checks.values())

    @torch.inference_mode()
    def _is_like_transformers(self, answers: list[list[tuple[int, float]]]) -> bool:
        model = transformers.AutoModelForCausalLM.from_pretrained(self._folder, dtype=torch.float32).to(self._device)
        errors = []
        for prompt, answer in zip(self._prompts, answers, strict=True):
            tokens, logprobs = zip(*answer, strict=True)
            ids = torch.tensor([[*prompt, *tokens[:-1]]], device=self._device)
            expected = model(ids, logits_to_keep=len(tokens)).logits[0].log_softmax(-1).cpu()
            errors.append(expected[range(len(tokens)), tokens] - torch.tensor(logprobs))
        worst = float(torch.cat(errors).abs().max())
        verdict = "yes" if worst <= _LOGPROB_TOLERANCE else "NO"
        self._say(f"Logprobs agree with transformers' in float32: {verdict}, to within {worst:.3f}.")
        return verdict == "yes"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.first_look", description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-0.6b")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries the check itself")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(prefix="framework-benchmark-") as folder:
        if not FirstLook(Path(folder), args.shape, args.device).run():
            sys.exit("error: the native engine's answers on this GPU are not what they should be")


if __name__ == "__main__":
    main()
