"""transformers: `generate` in the largest batches that fit, or its continuous batching. It computes no logprobs."""

import math
import time
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
import transformers

from benchmarks.workers.protocol import Job, Result, serve

Request: TypeAlias = tuple[list[int], int]  # a prompt, and the most tokens to generate

_PAGE_TOKENS = 64
_LONG_PREFIX = 64
_CACHE_SHARE = 0.6  # of a GPU's free memory; `generate` copies its cache as it grows, and a padded prefill is large


class _Clock:
    """As a streamer, it gets the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None: ...


class TransformersWorker:
    def __init__(self, folder: str, threads: int, dtype: str, device: str = "cpu") -> None:
        torch.set_num_threads(threads)
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
        self._model.to(device)
        self._model.generation_config = transformers.GenerationConfig()  # or its EOS would fill in for none

    def version(self) -> str:
        return f"{transformers.__version__} ({self._model.config._attn_implementation}, torch {torch.__version__})"

    def run(self, job: Job, continuous: bool = False, seconds: float = math.inf, **settings: Any) -> Result:
        """It gives up after `seconds`."""
        if job["temperature"]:
            settings |= {"do_sample": True, "temperature": job["temperature"], "top_p": job["top_p"], "top_k": 0}
        config = transformers.GenerationConfig(
            max_new_tokens=job["max_tokens"], eos_token_id=job["stop_ids"] or None, pad_token_id=0, **settings
        )
        limits = job["lengths"] or [job["max_tokens"]] * len(job["prompts"])
        requests = [request for request in zip(job["prompts"], limits, strict=True) for _ in range(job["samples"])]
        return (self._batch_continuously if continuous else self._in_batches)(job, requests, config, seconds)

    def _in_batches(self, job: Job, requests: list[Request], config: Any, seconds: float) -> Result:
        """Each batch has requests of like lengths, since all of them run as long as the longest."""
        start, clock = time.perf_counter(), _Clock() if job["times_first_token"] else None
        requests = sorted(requests, key=lambda request: request[1])
        batches = math.ceil(len(requests) / self._most_requests(max(map(len, job["prompts"])) + job["max_tokens"]))
        size = math.ceil(len(requests) / max(1, batches))
        lengths = []
        for first in range(0, len(requests), size):
            prompts, limits = zip(*requests[first : first + size], strict=True)
            config.max_new_tokens = limits[-1]
            config.max_time = None if math.isinf(seconds) else start + seconds - time.perf_counter()
            for row, limit in zip(self._generate(prompts, config, clock), limits, strict=True):
                ends = (count for count, token in enumerate(row, 1) if token in job["stop_ids"])
                lengths.append(min(limit, next(ends, len(row))))
            if (taken := time.perf_counter() - start) > seconds:
                return Result(seconds=taken, lengths=lengths, first_token_seconds=None, stopped=True)
        return Result(seconds=taken, lengths=lengths, first_token_seconds=clock.times[1] - start if clock else None)

    def _most_requests(self, tokens: int) -> float:
        if self._model.device.type == "cpu":
            return math.inf
        config, room = self._model.config, _CACHE_SHARE * (torch.cuda.mem_get_info()[1] - torch.cuda.memory_allocated())
        token_bytes = 2 * self._model.dtype.itemsize * config.num_hidden_layers * config.num_key_value_heads
        return max(1, int(room // (tokens * token_bytes * config.head_dim)))

    @torch.inference_mode()
    def _generate(self, prompts: Sequence[list[int]], config: Any, clock: _Clock | None) -> list[list[int]]:
        common = next((n for n, column in enumerate(zip(*prompts, strict=False)) if len(set(column)) > 1), 0)
        shared = common if len(prompts) > 1 and common >= _LONG_PREFIX else 0
        cache, device = None, self._model.device
        if shared:  # computed once, as transformers' guide to caches shows
            cache = self._model(torch.tensor([prompts[0][:shared]], device=device), logits_to_keep=1).past_key_values
            cache.batch_repeat_interleave(len(prompts))
        width = max(map(len, prompts))
        ids = torch.tensor([[*row[:shared], *[-1] * (width - len(row)), *row[shared:]] for row in prompts]).to(device)
        rows: list[list[int]] = self._model.generate(
            ids.clamp(min=0), config, attention_mask=(ids >= 0).long(), past_key_values=cache, streamer=clock
        )[:, width:].tolist()
        return rows

    def _batch_continuously(self, job: Job, requests: list[Request], config: Any, seconds: float) -> Result:
        """Making the cache and ending the manager are not timed."""
        config.eos_token_id = config.eos_token_id or -1
        batching = None
        if self._model.device.type == "cpu":  # where the default cache would take most of the machine's memory
            pages = sum((len(prompt) + limit) // _PAGE_TOKENS + 2 for prompt, limit in requests)
            batching = transformers.ContinuousBatchingConfig(
                page_size=_PAGE_TOKENS, num_blocks=2 * pages, max_batch_tokens=512
            )
        with self._model.continuous_batching_context_manager(
            generation_config=config, continuous_batching_config=batching
        ) as manager:
            start = time.perf_counter()
            if job["lengths"]:
                names = [manager.add_request(prompt, max_new_tokens=limit) for prompt, limit in requests]
            else:  # this also orders them by their prefixes
                names = manager.add_requests([prompt for prompt, _ in requests], max_new_tokens=job["max_tokens"])
            lengths: list[int] = []
            while len(lengths) < len(requests) and manager.is_running():
                if (taken := time.perf_counter() - start) > seconds:
                    for name in names:
                        manager.cancel_request(name)
                    return Result(seconds=taken, lengths=lengths, first_token_seconds=None, stopped=True)
                if (result := manager.get_result(timeout=0.5)) and result.is_finished():
                    lengths.append(len(result.generated_tokens))
            return Result(seconds=time.perf_counter() - start, lengths=lengths, first_token_seconds=None)


if __name__ == "__main__":
    serve(TransformersWorker)
