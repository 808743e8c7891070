"""transformers: `generate` with all of a workload's prompts in one batch, or its continuous batching."""

import time
from typing import Any

import torch
import transformers

from benchmarks.workers.protocol import Job, Result, serve

_PAGE_TOKENS = 64
_LONG_PREFIX = 64


class _Clock:
    """As a streamer, it gets the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None: ...


class TransformersWorker:
    def __init__(self, folder: str, threads: int, dtype: str) -> None:
        torch.set_num_threads(threads)
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
        self._model.generation_config = transformers.GenerationConfig()  # or its EOS would fill in for none

    def version(self) -> str:
        return f"{transformers.__version__} (torch {torch.__version__})"

    def run(self, job: Job, continuous: bool = False, **settings: Any) -> Result:
        if job["temperature"]:
            settings |= {"do_sample": True, "temperature": job["temperature"], "top_p": job["top_p"], "top_k": 0}
        config = transformers.GenerationConfig(
            max_new_tokens=job["max_tokens"], eos_token_id=job["stop_ids"] or None, pad_token_id=0, **settings
        )
        return (self._batch_continuously if continuous else self._generate)(job, config)

    @torch.inference_mode()
    def _generate(self, job: Job, config: Any) -> Result:
        start, prompts = time.perf_counter(), job["prompts"]
        common = next((n for n, column in enumerate(zip(*prompts, strict=False)) if len(set(column)) > 1), 0)
        shared = common if len(prompts) > 1 and common >= _LONG_PREFIX else 0
        cache = None
        if shared:  # computed once, as transformers' guide to caches shows
            cache = self._model(torch.tensor([prompts[0][:shared]]), logits_to_keep=1).past_key_values
            cache.batch_repeat_interleave(len(prompts))
        width = max(map(len, prompts))
        ids = torch.tensor([[*row[:shared], *[-1] * (width - len(row)), *row[shared:]] for row in prompts])
        clock = _Clock() if job["times_first_token"] else None
        rows = self._model.generate(
            ids.clamp(min=0), config, attention_mask=(ids >= 0).long(), past_key_values=cache, streamer=clock
        )[:, width:].tolist()
        seconds = time.perf_counter() - start
        lengths = [next((n for n, token in enumerate(row, 1) if token in job["stop_ids"]), len(row)) for row in rows]
        return Result(seconds=seconds, lengths=lengths, first_token_seconds=clock.times[1] - start if clock else None)

    def _batch_continuously(self, job: Job, config: Any) -> Result:
        """Making the cache and ending the manager are not timed."""
        prompts = job["prompts"]
        config.eos_token_id = config.eos_token_id or -1
        pages = sum((len(prompt) + job["max_tokens"]) // _PAGE_TOKENS + 2 for prompt in prompts)
        batching = transformers.ContinuousBatchingConfig(
            page_size=_PAGE_TOKENS, num_blocks=2 * pages, max_batch_tokens=512
        )
        with self._model.continuous_batching_context_manager(
            generation_config=config, continuous_batching_config=batching
        ) as manager:
            start = time.perf_counter()
            manager.add_requests(inputs=prompts, max_new_tokens=job["max_tokens"])
            lengths: list[int] = []
            while len(lengths) < len(prompts) and manager.is_running():
                if (result := manager.get_result(timeout=1)) and result.is_finished():
                    lengths.append(len(result.generated_tokens))
            seconds = time.perf_counter() - start
        return Result(seconds=seconds, lengths=lengths, first_token_seconds=None)


if __name__ == "__main__":
    serve(TransformersWorker)
