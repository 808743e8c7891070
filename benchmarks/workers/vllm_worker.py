"""vLLM's offline engine on the CPU."""

import itertools
import time
from typing import Any

import vllm

from benchmarks.workers.protocol import Job, Result, serve


class VllmWorker:
    def __init__(self, folder: str, arguments: dict[str, Any]) -> None:
        self._llm = vllm.LLM(folder, generation_config="vllm", enable_prefix_caching=True, **arguments)
        self._ids = itertools.count()

    def version(self) -> str:
        return f"{vllm.__version__}, a community CPU build"

    def run(self, job: Job) -> Result:
        """The loop of `LLM.generate`, which by itself does not tell when the first token came."""
        self._llm.reset_prefix_cache()
        engine, kinds = self._llm.llm_engine, vllm.sampling_params.RequestOutputKind
        start = time.perf_counter()
        settings = vllm.SamplingParams(
            max_tokens=job["max_tokens"],
            temperature=job["temperature"],
            top_p=job["top_p"],
            ignore_eos=not job["stop_ids"],
            stop_token_ids=job["stop_ids"],
            output_kind=kinds.CUMULATIVE if job["times_first_token"] else kinds.FINAL_ONLY,
        )
        for prompt in job["prompts"]:
            engine.add_request(str(next(self._ids)), {"prompt_token_ids": prompt}, settings)
        lengths, first = [], None
        while engine.has_unfinished_requests():
            for output in engine.step():
                first = first or time.perf_counter() - start
                if output.finished:
                    lengths.append(len(output.outputs[0].token_ids))
        return Result(seconds=time.perf_counter() - start, lengths=lengths, first_token_seconds=first)


if __name__ == "__main__":
    serve(VllmWorker)
