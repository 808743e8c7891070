"""vLLM's offline engine. Its build decides the device."""

import itertools
import time
from typing import Any

import vllm
from vllm.platforms import current_platform

from benchmarks.workers.protocol import Job, Result, serve


class VllmWorker:
    def __init__(self, folder: str, arguments: dict[str, Any]) -> None:
        self._llm = vllm.LLM(folder, generation_config="vllm", enable_prefix_caching=True, **arguments)
        self._ids = itertools.count()

    def version(self) -> str:
        return f"{vllm.__version__}{', a community CPU build' if current_platform.is_cpu() else ''}"

    def run(self, job: Job) -> Result:
        """The loop of `LLM.generate`, which by itself does not tell when the first token came."""
        self._llm.reset_prefix_cache()
        engine, kinds = self._llm.llm_engine, vllm.sampling_params.RequestOutputKind
        start = time.perf_counter()
        for index, prompt in enumerate(job["prompts"]):
            settings = vllm.SamplingParams(
                n=job["samples"],
                max_tokens=job["lengths"][index] if job["lengths"] else job["max_tokens"],
                temperature=job["temperature"],
                top_p=job["top_p"],
                logprobs=0 if job["logprobs"] else None,
                ignore_eos=not job["stop_ids"],
                stop_token_ids=job["stop_ids"],
                output_kind=kinds.CUMULATIVE if job["times_first_token"] else kinds.FINAL_ONLY,
            )
            engine.add_request(str(next(self._ids)), {"prompt_token_ids": prompt}, settings)
        lengths: list[int] = []
        first = None
        while engine.has_unfinished_requests():
            for output in engine.step():
                first = first or time.perf_counter() - start
                if output.finished:
                    lengths += [len(sample.token_ids) for sample in output.outputs]
        return Result(seconds=time.perf_counter() - start, lengths=lengths, first_token_seconds=first)


if __name__ == "__main__":
    serve(VllmWorker)
