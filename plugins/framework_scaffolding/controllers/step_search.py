"""Beam search over the steps of a solution, each prefix rated by a process reward."""

from typing import Any, NamedTuple

from pydantic import Field

from framework import InferRequest, RequestConfig, UnsupportedError
from framework_scaffolding.controller import Process
from framework_scaffolding.controllers.scoring import Scoring, reportable, warn_if_greedy
from framework_scaffolding.reward import conversation
from framework_scaffolding.tasks import GENERATION, Generate, Output

# Each step is a request of its own, for which these would start afresh.
_WHOLE_ANSWER_OPTIONS = (
    "min_tokens",
    "presence_penalty",
    "frequency_penalty",
    "json_schema",
    "regex",
    "choices",
    "grammar",
    "structured_outputs_regex",
    "logits_processors",
    "thinking_token_budget",
    "split_reasoning",
    "return_hidden_states",
    "return_sampling_mask",
    "return_routed_experts",
)


class _Path(NamedTuple):
    output: Output  # all its steps as one
    scores: list[float]  # after each step
    tokens: int
    finished: bool


class StepBeamSearch(Scoring):
    """Writes `n` next steps for each of `beams` partial solutions, and keeps the best, until those have all ended."""

    name = "step-beam-search"
    beams: int = Field(default=2, ge=1, le=32)
    n: int = Field(default=4, ge=1, le=32)
    separator: str = Field(default="\n\n", min_length=1)
    max_steps: int = Field(default=16, ge=1)  # the last runs on to the end

    def add_workers(self, workers: dict[str, Any]) -> None:
        if (text := workers[GENERATION].model_text) and text.encoder_decoder:
            raise UnsupportedError(f"{self.name} continues its prompt, so it needs a decoder-only model")
        super().add_workers(workers)

    def process(self, request: InferRequest, config: RequestConfig) -> Process[Output]:
        used = [name for name in _WHOLE_ANSWER_OPTIONS if getattr(config, name)]
        for name in used + [name for name in ("images", "tools") if getattr(request, name)]:
            raise UnsupportedError(f"{self.name} cannot be combined with {name}")
        warn_if_greedy(self.name, config)
        paths: list[_Path] = []
        parents: list[_Path | None] = [None] * self.beams
        while parents:
            grown = yield [self._grow(request, config, parent) for parent in parents for _ in range(self.n)]
            candidates = [*(path for path in paths if path.finished), *grown]
            distinct = {(path.output.text, path.finished): path for path in reversed(candidates)}
            ordered = [path for path in candidates if distinct[path.output.text, path.finished] is path]
            paths = sorted(ordered, key=lambda path: -path.scores[-1])[: self.beams]
            parents = [path for path in paths if not path.finished]
        return paths[0].output.with_details(scores=[reportable(score) for score in paths[0].scores])

    def _grow(self, request: InferRequest, config: RequestConfig, parent: _Path | None) -> Process[_Path]:
        scores, written = (parent.scores, parent.tokens) if parent else ([], 0)
        pauses = len(scores) + 1 < self.max_steps and self.separator not in config.stop
        step: Output = yield Generate(
            _continuation(request, parent.output) if parent else request,
            config,
            stop=[*config.stop, self.separator] if pauses else config.stop,
            max_tokens=config.max_tokens and config.max_tokens - written,
            logprobs=True,
            split_reasoning=False,
        )
        written += len(step.token_ids or (step.logprobs.content if step.logprobs else ()))
        paused = pauses and step.stop_reason == self.separator
        if paused:
            step = self._resumable(step, config)
        output = _joined(parent.output, step) if parent else step
        score = yield from self._rate(request, config, output)
        return _Path(output, [*scores, score], written, not paused or written >= (config.max_tokens or written + 1))

    def _resumable(self, step: Output, config: RequestConfig) -> Output:
        """Puts back the separator, and what its last token holds after it, so that the text is that of the ids."""
        text = step.text if config.include_stop_str_in_output else step.text + self.separator
        if step.token_ids is not None and step.logprobs is not None:
            whole = b"".join(bytes(token.bytes) for token in step.logprobs.content)
            text += whole.partition(self.separator.encode())[2].decode(errors="ignore")
        changes = {"message": step.message.model_copy(update={"content": text})}
        return step.model_copy(update=changes | {"finish_reason": "length", "stop_reason": None})


def _continuation(request: InferRequest, so_far: Output) -> InferRequest:
    """In ids where the engine gives them, since text may tokenise otherwise and a template may trim it."""
    if so_far.prompt_token_ids and so_far.token_ids is not None:
        return InferRequest(
            prompt_token_ids=so_far.prompt_token_ids + so_far.token_ids,
            adapter=request.adapter,
            cache_salt=request.cache_salt,
        )
    if request.prompt is not None:
        return request.model_copy(update={"prompt": request.prompt + so_far.text})
    if request.messages is None:
        raise UnsupportedError("this engine answers in text, so it cannot continue a prompt of ids")
    messages, text = conversation(request, so_far.text)
    return request.model_copy(
        update={"messages": [*messages, {"role": "assistant", "content": text}], "continue_final_message": True}
    )


def _joined(before: Output, step: Output) -> Output:
    changes: dict[str, Any] = {
        "message": before.message.model_copy(update={"content": before.text + step.text}),
        "prompt_token_ids": before.prompt_token_ids,
    }
    if before.token_ids is not None and step.token_ids is not None:
        changes["token_ids"] = before.token_ids + step.token_ids
    if before.logprobs is not None and step.logprobs is not None:
        changes["logprobs"] = step.logprobs.model_copy(
            update={"content": before.logprobs.content + step.logprobs.content}
        )
    return step.model_copy(update=changes)
