"""Runs each choice as one of AsyncLLM's requests."""

import contextlib
import uuid
from collections.abc import Sequence
from typing import Any

from framework import EngineError, InvalidRequestError
from framework.backend import Generation, Token, one_line
from framework_remote.dialect import Call
from framework_remote.dialects.vllm import sampling_fields, scored_tokens


def _rows(positions: Sequence[Any]) -> list[dict[int, float]]:
    return [{token_id: entry.logprob for token_id, entry in position.items()} for position in positions]


class VLLMWorker:
    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self.running = 0

    async def generate(self, generation: Generation, index: int) -> None:
        from vllm.exceptions import VLLMClientError

        scores = index == 0 and generation.request.config.prompt_logprobs is not None
        self.running += 1
        try:
            await self._write(generation, Call(request=generation.request, index=index, scores_prompt=scores))
        except VLLMClientError as error:
            raise InvalidRequestError(f"vLLM refused the request: {one_line(error)}") from None
        finally:
            self.running -= 1

    async def flush_cache(self) -> None:
        if not await self._llm.reset_prefix_cache():
            raise EngineError("vLLM cannot flush its cache while requests are running")

    async def shut_down(self) -> None:
        llm, self._llm = self._llm, None
        llm.shutdown()
        llm.shutdown = lambda: None  # its finaliser would do it again as Python exits, and print a traceback

    async def _write(self, generation: Generation, call: Call) -> None:
        from vllm import SamplingParams
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind

        prompt, config = call.request.prompt_token_ids, call.request.config
        parameters = SamplingParams(**sampling_fields(call), detokenize=False, output_kind=RequestOutputKind.DELTA)
        # Closing the stream aborts the request, which is how a stop string ends it.
        async with contextlib.aclosing(
            self._llm.generate(tokens_input(prompt), parameters, uuid.uuid4().hex)
        ) as stream:
            async for result in stream:
                (output,) = result.outputs
                if output.finish_reason not in (None, "stop", "length"):
                    raise EngineError(f"vLLM broke off the answer, with the reason {output.finish_reason!r}")
                if call.index == 0:
                    generation.cached_tokens = result.num_cached_tokens or generation.cached_tokens
                if call.scores_prompt and result.prompt_logprobs:
                    rows = _rows(result.prompt_logprobs[call.first_scored :])
                    generation.score_prompt(scored_tokens(prompt[call.first_scored :], rows, config.prompt_logprobs))
                tokens = [Token(token_id) for token_id in output.token_ids]
                if config.logprobs and tokens:
                    tokens = scored_tokens(output.token_ids, _rows(output.logprobs), config.top_logprobs)
                if not all(generation.emit(call.index, token) for token in tokens) and not result.finished:
                    return
