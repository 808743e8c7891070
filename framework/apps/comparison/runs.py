"""Two answers to one prompt, each scored by both engines."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from framework.apps.comparison.contender import Contender
from framework.apps.comparison.forcing import forced_logprobs, has_exact_logprobs
from framework.apps.comparison.results import distance
from framework.apps.reporting.traces import TracedToken, bytes_of, keys_of, shared_length, steps_of
from framework.contract.capabilities import NEUTRAL_VALUES
from framework.contract.requests import InferRequest
from framework.contract.responses import ChatCompletionResponse


@dataclass
class Run:
    side: Contender
    response: ChatCompletionResponse
    steps: list[TracedToken]
    adapter: str | None = None
    # For each side's name, the raw logprob that it gives each of these tokens.
    logprobs: dict[str, list[float | None]] = field(default_factory=dict)

    @property
    def token_ids(self) -> list[int]:
        return list(self.response.choices[0].token_ids or ())

    @property
    def prompt_ids(self) -> list[int]:
        return list(self.response.prompt_token_ids or ())

    def prefix(self, position: int) -> InferRequest:
        """The prompt and the answer so far, as a request."""
        return InferRequest(prompt_token_ids=self.prompt_ids + self.token_ids[:position], adapter=self.adapter)

    def option(self, name: str) -> Any:
        """As resolved. One that is left to a server is taken to be off."""
        value = getattr(self.response.config or self.side.config, name)
        return NEUTRAL_VALUES.get(name) if value is None else value

    def token_texts(self) -> list[str]:
        """A character that spans tokens counts for the one that completes it, so that the answer stays readable."""
        logprobs = self.response.choices[0].logprobs
        if not (self.steps and logprobs and logprobs.content):
            return [self.token_text(position) or "" for position in range(len(self.steps))]
        decoder, last = codecs.getincrementaldecoder("utf-8")("backslashreplace"), len(self.steps) - 1
        return [decoder.decode(bytes_of(entry), final=at == last) for at, entry in enumerate(logprobs.content)]

    def token_text(self, position: int) -> str | None:
        if position >= len(self.steps):
            return None
        if (logprobs := self.response.choices[0].logprobs) and logprobs.content:
            return bytes_of(logprobs.content[position]).decode(errors="backslashreplace")
        return self.side.decode(self.token_ids[position : position + 1]) or f"[{self.token_ids[position]}]"


class Pair:
    def __init__(
        self,
        request: str | InferRequest,
        a: tuple[Contender, ChatCompletionResponse],
        b: tuple[Contender, ChatCompletionResponse],
    ) -> None:
        self.templated = isinstance(request, str) or request.messages is not None
        only_text = isinstance(request, str) or not request.images  # or else its ids are not the whole prompt
        self.has_ids = all(response.choices[0].token_ids for _, response in (a, b))
        adapter = None if isinstance(request, str) else request.adapter
        self.a, self.b = (Run(*each, steps_of(each[1], by_bytes=not self.has_ids), adapter) for each in (a, b))
        for run in self.runs:
            # With no ids, logprobs are the only list of tokens, and an inexact one may merge or omit some.
            if not run.token_ids and not has_exact_logprobs(run.response):
                run.steps = []
        self.same_vocabulary = self._same_vocabulary()
        self.same_prompt = self._same_prompt()
        self.shared = shared_length(keys_of(self.a.steps), keys_of(self.b.steps))
        self.can_force = only_text and self.has_ids and self.same_vocabulary
        for run in self.runs:
            for scorer in self.runs:
                run.logprobs[scorer.side.name] = self._already_known(run, scorer)

    @property
    def runs(self) -> tuple[Run, Run]:
        return self.a, self.b

    def differences(self) -> list[float]:
        """One for each token that both engines scored. The tokens that the answers share count once."""
        skipped = self.shared if self.same_prompt else 0
        columns = ([*self.a.logprobs[side], *self.b.logprobs[side][skipped:]] for side in ("A", "B"))
        return [
            distance(one, other) for one, other in zip(*columns, strict=True) if one is not None and other is not None
        ]

    def _same_prompt(self) -> bool:
        if self.a.prompt_ids and self.b.prompt_ids:
            return self.a.prompt_ids == self.b.prompt_ids
        counts = [run.response.usage and run.response.usage.prompt_tokens for run in self.runs]
        return not all(counts) or counts[0] == counts[1]

    def _same_vocabulary(self) -> bool:
        """As far as these prompts and answers show."""
        if not all(run.prompt_ids and run.side.decode(run.prompt_ids) is not None for run in self.runs):
            return True
        sequences = [run.prompt_ids + run.token_ids for run in self.runs]
        return all(self.a.side.decode(ids) == self.b.side.decode(ids) for ids in sequences)

    def _already_known(self, run: Run, scorer: Run) -> list[float | None]:
        """While the answers agree, and where they first part, the scorer's own answer has forced these tokens."""
        if not has_exact_logprobs(scorer.response):
            return []
        if run is scorer:
            return [step.logprob for step in run.steps]
        if not (self.same_prompt and self.same_vocabulary):
            return []
        pairs = zip(run.steps[: self.shared + 1], scorer.steps, strict=False)
        known = [own.logprob_of(step.key) for step, own in pairs]
        return known[:-1] if known and known[-1] is None else known


def complete_logprobs(pairs: Sequence[Pair], side: Contender) -> None:
    """Has `side` score whatever tokens of either answer it has not yet."""
    runs = [run for pair in pairs for run in pair.runs if pair.can_force and run.prompt_ids]
    done = [len(run.logprobs[side.name]) for run in runs]
    wanted = [(run.prefix(at), run.token_ids[at:]) for run, at in zip(runs, done, strict=True)]
    for run, logprobs in zip(runs, forced_logprobs(side, wanted), strict=True):
        run.logprobs[side.name] += logprobs
    for run in (run for pair in pairs for run in pair.runs):
        run.logprobs[side.name] += [None] * (len(run.steps) - len(run.logprobs[side.name]))
