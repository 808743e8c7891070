"""Batching for the transformers backend: requests join and leave between steps."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from framework import EngineError, EngineStats
from framework.backend import Generation, Token, engine_error
from framework.sampling import SamplingRules, no_token_error, sample
from framework_transformers.causal_model import BatchState, CausalModel


@dataclass(slots=True, eq=False)
class Row:
    generation: Generation
    rules: SamplingRules
    choices: Sequence[int]  # several until the prompt has run, which they share
    tokens: list[int]


@dataclass(slots=True, eq=False)
class Batch:
    """Rows that run in one forward pass."""

    rows: list[Row]
    state: BatchState | None = None  # None until the prompts have run
    sources: list[int] | None = None  # each row's place in `state`, if rows have left or forked since it was made

    def replace_rows(self, kept: list[tuple[int, Row]]) -> None:
        """`kept` pairs each new row with the index of the row that it comes from."""
        if [index for index, _ in kept] != list(range(len(self.rows))):
            self.sources = [index if self.sources is None else self.sources[index] for index, _ in kept]
        self.rows = [row for _, row in kept]


class TransformersStepper:
    def __init__(self, model: CausalModel, max_seqs: int, max_prefill_tokens: int) -> None:
        self._model = model
        self._max_seqs = max_seqs
        self._max_prefill_tokens = max_prefill_tokens
        self._waiting: OrderedDict[Generation, list[Row]] = OrderedDict()
        self._batches: list[Batch] = []

    def add(self, generation: Generation) -> None:
        request, rules = generation.request, SamplingRules.of(generation.request)
        choices = range(request.config.n)
        self._waiting[generation] = [
            Row(generation, rules, choices[first : first + self._max_seqs], request.prompt_token_ids)
            for first in range(0, len(choices), self._max_seqs)
        ]

    def remove(self, generation: Generation) -> None:
        self._waiting.pop(generation, None)
        for batch in self._batches:
            batch.replace_rows(
                [(index, row) for index, row in enumerate(batch.rows) if row.generation is not generation]
            )
        self._batches = [batch for batch in self._batches if batch.rows]

    def schedule(self) -> list[Batch] | None:
        """New prompts go first, so that they can join the others' next pass."""
        if rows := self._admit():
            self._batches.append(Batch(rows))
            return self._batches[-1:]
        return list(self._batches) or None

    def run(self, batches: list[Batch]) -> list[tuple[Batch, list[Token | None] | EngineError]]:
        results: list[tuple[Batch, list[Token | None] | EngineError]] = []
        with torch.no_grad():
            for batch in self._regroup(batches):
                try:
                    results.append((batch, self._run_batch(batch)))
                except Exception as cause:  # out of memory, say: the other batches and the engine go on
                    results.append((batch, engine_error("the model failed", cause)))
        return results

    def finish(self, batches: list[Batch], results: list[tuple[Batch, list[Token | None] | EngineError]]) -> None:
        self._batches = [batch for batch in self._batches if batch not in batches] + [batch for batch, _ in results]
        generations = {row.generation for batch in batches for row in batch.rows}
        for batch, tokens in results:
            if isinstance(tokens, EngineError):
                for row in batch.rows:
                    row.generation.fail(tokens)
            else:
                _advance(batch, tokens)
        for generation in generations:
            if generation.done:
                self.remove(generation)
        self._batches = [batch for batch in self._batches if batch.rows]

    def stats(self) -> EngineStats:
        return EngineStats(running=sum(len(batch.rows) for batch in self._batches), waiting=len(self._waiting))

    def flush_cache(self) -> None:
        """Nothing is kept from one request to the next."""

    def _admit(self) -> list[Row]:
        room = self._max_seqs - sum(len(batch.rows) for batch in self._batches)
        rows: list[Row] = []
        while self._waiting:
            generation, queued = next(iter(self._waiting.items()))
            lengths = [len(row.tokens) for row in (*rows, queued[0])]
            fits = max(lengths) * len(lengths) <= self._max_prefill_tokens
            # Past this much padding, a pass of its own is cheaper.
            alike = max(lengths) * len(lengths) <= sum(lengths) * (1.5 if self._model.shortcuts.padding else 1)
            if len(queued[0].choices) > room or (rows and not (fits and alike)):
                break
            room -= len(queued[0].choices)
            rows.append(queued.pop(0))
            if not queued:
                del self._waiting[generation]
        return rows

    def _regroup(self, batches: list[Batch]) -> list[Batch]:
        """Brings each state up to date with its rows, and merges the batches whose caches allow it."""
        groups: list[Batch] = []
        for batch in batches:
            if batch.state is not None and batch.sources is not None:
                self._model.select(batch.state, batch.sources)
                batch.sources = None
            last = groups[-1] if groups else None
            if last and last.state and batch.state and self._model.merge(last.state, batch.state):
                groups[-1] = Batch(last.rows + batch.rows, last.state)
            else:
                groups.append(batch)
        return groups

    def _run_batch(self, batch: Batch) -> list[Token | None]:
        tokens = [row.tokens for row in batch.rows]
        logits, batch.state = self._model.decode(tokens, batch.state) if batch.state else self._model.prefill(tokens)
        rows = enumerate(batch.rows)
        return sample(
            logits, [row.rules.draw(index, choice, row.tokens) for index, row in rows for choice in row.choices]
        )


def _advance(batch: Batch, tokens: list[Token | None]) -> None:
    draws = [(index, row, choice) for index, row in enumerate(batch.rows) for choice in row.choices]
    kept = []
    for (index, row, choice), token in zip(draws, tokens, strict=True):
        if token is None:
            row.generation.fail(no_token_error())
        elif row.generation.emit(choice, token):
            kept.append((index, Row(row.generation, row.rules, [choice], [*row.tokens, token.id])))
    batch.replace_rows(kept)
