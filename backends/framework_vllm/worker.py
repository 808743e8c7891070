"""Runs each choice as one of AsyncLLM's requests."""

import contextlib
import uuid
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any

from framework import EngineError, InvalidRequestError
from framework.backend import FinishReason, Generation, Token, Vocabulary, one_line
from framework_remote.relay import (
    ChildRequest,
    Constraint,
    OutputDelta,
    finish_reason,
    relay_choice,
    vllm_sampling_params,
    vllm_structured_outputs,
    vllm_tokens,
)
from framework_vllm.adapters import Adapters

_FINISHES: Mapping[str, FinishReason] = {"stop": "stop", "length": "length"}
# The native engine's spacing, as llguidance's options. Left free, a model can write blanks until its tokens run out.
_JSON_STYLE = {"x-guidance": {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}}


def _rows(positions: Sequence[Any]) -> list[dict[int, dict[str, Any]]]:
    return [
        {key: {"logprob": each.logprob, "rank": each.rank} for key, each in position.items()} for position in positions
    ]


class VLLMWorker:
    def __init__(self, llm: Any, vocabulary: Vocabulary) -> None:
        self._llm = llm
        self._vocabulary = vocabulary
        self.adapters = Adapters()
        self.running = 0
        self.weight_version = 0
        self._is_asleep = False
        self._has_weights = True  # on the device; a sleep moves them off it
        self._damage: str | None = None

    async def generate(self, generation: Generation, index: int) -> None:
        from vllm.exceptions import VLLMClientError
        from vllm.v1.engine.exceptions import EngineDeadError

        if self._damage or self._is_asleep:
            raise EngineError(self._damage or "the engine is asleep; call wake() first")
        generation.weight_version = self.weight_version
        self.running += 1
        try:
            await relay_choice(generation, index, self._generate, self._vocabulary)
        except VLLMClientError as error:
            raise InvalidRequestError(f"vLLM refused the request: {one_line(error)}") from None
        except EngineDeadError:
            raise EngineError("vLLM's engine has died; its log has the cause") from None
        finally:
            self.running -= 1

    async def flush_cache(self) -> None:
        if not await self._llm.reset_prefix_cache():
            raise EngineError("vLLM cannot flush its cache while requests are running")

    async def reload_weights(self, folder: str, repacks: bool) -> int:
        await self._wake_weights()
        try:
            await self._llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
            if repacks:
                await self._llm.collective_rpc("repack_output_head")
            await self.flush_cache()
        except Exception as error:  # vLLM writes in place, and cannot undo it
            self._damage = (
                f"an update of the weights failed midway, so none are served until one succeeds: {one_line(error)}"
            )
            raise EngineError(self._damage) from None
        self._damage = None
        self.weight_version += 1
        return self.weight_version

    async def load_adapter(self, name: str, adapter: Any) -> None:
        await self._wake_weights()
        await self.adapters.add(self._llm, name, adapter)

    async def unload_adapter(self, name: str) -> None:
        await self.adapters.remove(self._llm, name)

    async def sleep(self) -> None:
        if not self._is_asleep:
            await self._llm.sleep(level=1)
            self._is_asleep, self._has_weights = True, False

    async def wake(self) -> None:
        if self._is_asleep:
            await self._llm.wake_up()
            self._is_asleep, self._has_weights = False, True

    async def shut_down(self) -> None:
        llm, self._llm = self._llm, None
        llm.shutdown()
        llm.shutdown = lambda: None  # its finaliser would do it again as Python exits, and print a traceback
        self.adapters.forget_all()

    async def _wake_weights(self) -> None:
        if not self._has_weights:
            await self._llm.wake_up(tags=["weights"])
            self._has_weights = True

    async def _generate(self, child: ChildRequest) -> AsyncGenerator[OutputDelta]:
        from vllm.inputs import tokens_input

        prompt = tokens_input(child.request.prompt_token_ids, cache_salt=child.cache_salt)
        lora = self.adapters.request_for(child.adapter)
        # Closing the stream aborts the request, which is how a stop string ends it.
        results = self._llm.generate(prompt, _parameters(child), uuid.uuid4().hex, lora_request=lora)
        async with contextlib.aclosing(results):
            async for result in results:
                yield _delta(result, child)


def _parameters(child: ChildRequest) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

    constraint = child.constraint
    if constraint is not None and constraint.kind == "json_schema":
        constraint = Constraint(constraint.kind, _JSON_STYLE | constraint.value)
    structured = {name: StructuredOutputsParams(**value) for name, value in vllm_structured_outputs(constraint).items()}
    return SamplingParams(
        **vllm_sampling_params(child), **structured, detokenize=False, output_kind=RequestOutputKind.DELTA
    )


def _delta(result: Any, child: ChildRequest) -> OutputDelta:
    (output,), config = result.outputs, child.request.config
    delta = OutputDelta(
        tokens=[Token(token_id) for token_id in output.token_ids],
        finish=finish_reason(output.finish_reason, _FINISHES),
        cached_tokens=result.num_cached_tokens,
    )
    if config.logprobs and delta.tokens:
        delta.tokens = vllm_tokens(output.token_ids, _rows(output.logprobs), config.top_logprobs)
    if child.scores_prompt and result.prompt_logprobs:
        ids, rows = child.request.prompt_token_ids[child.first_scored :], result.prompt_logprobs[child.first_scored :]
        delta.scored_prompt = vllm_tokens(ids, _rows(rows), config.prompt_logprobs)
    return delta
