"""transformers, through `generate` or its continuous batching. A run that outlasts `seconds` gives no lengths."""

import contextlib
import math
import time
from typing import Any

import torch
import transformers

from benchmarks.workers.protocol import serve

_CACHE_SHARE = 0.6  # of free memory; `generate` copies its cache as it grows, and a padded prefill is large
_CPU_CACHE_BYTES = 1 << 30


class TransformersWorker:
    def __init__(self, folder: str, device: str, continuous: bool) -> None:
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)
        self._model.generation_config.eos_token_id = None
        self._resources = contextlib.ExitStack()
        self._manager = None
        if continuous:
            config = transformers.GenerationConfig(
                do_sample=False, eos_token_id=-1, pad_token_id=0, max_new_tokens=1024
            )
            # Its default on a CPU is most of the machine's memory.
            settings = transformers.ContinuousBatchingConfig(max_memory_percent=0.05) if device == "cpu" else None
            managed = self._model.continuous_batching_context_manager(config, continuous_batching_config=settings)
            self._manager = self._resources.enter_context(managed)

    def version(self) -> str:
        return f"{transformers.__version__} ({self._model.config._attn_implementation}, torch {torch.__version__})"

    def generate(self, prompts: list[list[int]], lengths: list[int], seconds: float | None) -> tuple[float, Any]:
        start = time.perf_counter()
        run = self._in_batches if self._manager is None else self._continuously
        made = run(prompts, lengths, start + (seconds or math.inf))
        return time.perf_counter() - start, made

    def _continuously(self, prompts: list[list[int]], lengths: list[int], deadline: float) -> list[int] | None:
        manager: Any = self._manager
        names = [manager.add_request(ids, max_new_tokens=length) for ids, length in zip(prompts, lengths, strict=True)]
        made: dict[str, int] = {}
        while len(made) < len(names):
            if time.perf_counter() > deadline:
                return None
            result = manager.get_result(timeout=0.5)
            if not manager.is_running() or (result is not None and result.error):
                raise RuntimeError(f"continuous batching stopped: {result and result.error}")
            if result is not None and result.is_finished():
                made[result.request_id] = len(result.generated_tokens)
        return [made[name] for name in names]

    @torch.inference_mode()
    def _in_batches(self, prompts: list[list[int]], lengths: list[int], deadline: float) -> list[int] | None:
        """The largest batches that fit, each of requests with like outputs, since all run as long as the longest."""
        order = sorted(range(len(prompts)), key=lengths.__getitem__)
        count = math.ceil(len(order) / self._most_requests(max(map(len, prompts)) + max(lengths)))
        made = [0] * len(prompts)
        for batch in (part.tolist() for part in torch.tensor(order).chunk(count)):
            width, longest = max(len(prompts[index]) for index in batch), lengths[batch[-1]]
            ids = torch.tensor([[-1] * (width - len(prompts[index])) + prompts[index] for index in batch])
            ids, remaining = ids.to(self._model.device), deadline - time.perf_counter()
            rows = self._model.generate(
                ids.clamp(min=0),
                attention_mask=(ids >= 0).long(),
                max_new_tokens=longest,
                do_sample=False,
                max_time=None if math.isinf(remaining) else remaining,
            ).cpu()
            if rows.shape[1] - width < longest and time.perf_counter() > deadline:
                return None
            for index in batch:
                made[index] = min(lengths[index], rows.shape[1] - width)
        return made

    def _most_requests(self, tokens: int) -> int:
        config, room = self._model.config, float(_CPU_CACHE_BYTES)
        if self._model.device.type == "cuda":
            room = _CACHE_SHARE * (torch.cuda.mem_get_info()[1] - torch.cuda.memory_allocated())
        return max(
            1, int(room // (tokens * 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim))
        )


if __name__ == "__main__":
    serve(TransformersWorker)
