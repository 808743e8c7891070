"""transformers' `generate`, with all of a workload's prompts in one batch."""

import time
from typing import Any

import torch
import transformers

from benchmarks.workers.protocol import serve


class TransformersWorker:
    def __init__(self, folder: str, threads: int, dtype: str) -> None:
        torch.set_num_threads(threads)
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
        # With no EOS id nothing stops early, so no row is padded and the output's width is its true length.
        self._model.generation_config.eos_token_id = None

    def version(self) -> str:
        return f"{transformers.__version__} (torch {torch.__version__})"

    @torch.inference_mode()
    def generate(self, prompts: list[list[int]], output_tokens: int) -> tuple[float, list[int]]:
        start = time.perf_counter()
        ids = torch.tensor(prompts)
        mask = torch.ones_like(ids)  # Otherwise a random id that equals the padding id would be masked.
        rows = self._model.generate(ids, attention_mask=mask, max_new_tokens=output_tokens, do_sample=False).tolist()
        seconds = time.perf_counter() - start
        return seconds, [len(row) - len(prompt) for row, prompt in zip(rows, prompts, strict=True)]


if __name__ == "__main__":
    serve(TransformersWorker)
