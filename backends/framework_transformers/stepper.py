"""Batching for the transformers backend: requests join and leave between steps."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch

from framework import EngineError, EngineStats
from framework.backend import Generation, ImagePrompts, Token, engine_error
from framework.decoding import Writer, wait_for_any
from framework.sampling import sample
from framework_transformers.adapters import Adapters
from framework_transformers.causal_model import CausalModel, Wanted
from framework_transformers.hooks import ResidualStream, hooked
from framework_transformers.seq2seq_model import Seq2SeqModel

_LOGIT_ROWS = 256  # of known tokens in one pass, so that scoring takes the same memory at any length


class Runnable(NamedTuple):
    """The base model, or the model with one adapter."""

    model: CausalModel | Seq2SeqModel
    stream: ResidualStream | None
    vocab_size: int


@dataclass(slots=True, eq=False)
class Row:
    runnable: Runnable
    writer: Writer
    tokens: list[int]
    wanted_from: int  # the logits of this position and all later ones are still to be read
    computed: int = 0

    @property
    def generation(self) -> Generation:
        return self.writer.generation

    @property
    def prefill_length(self) -> int:
        """Up to its prompt's first wanted logits, but with every image, since those enter only in the first pass."""
        length = self.writer.rules.prompt_length
        wanted = length - 1 if self.runnable.model.is_one_pass(length) else min(self.wanted_from, length - 1)
        return 1 + max([wanted, *(image.positions[-1] for image in self.generation.request.images)])

    @property
    def gap(self) -> int:
        """0 while its writer works out what follows."""
        return len(self.tokens) - self.computed


@dataclass(slots=True, eq=False)
class Batch:
    """Rows that run in one forward pass, and so have one adapter."""

    rows: list[Row]
    state: Any = None  # None until the prompts have run
    sources: list[int] | None = None  # each row's place in `state`, if rows have left or forked since it was made

    @property
    def runnable(self) -> Runnable:
        return self.rows[0].runnable

    @property
    def stride(self) -> int:
        return min(row.gap for row in self.rows)

    def replace_rows(self, kept: list[tuple[int, Row]]) -> None:
        """`kept` pairs each new row with the index of the row that it comes from."""
        if [index for index, _ in kept] != list(range(len(self.rows))):
            self.sources = [index if self.sources is None else self.sources[index] for index, _ in kept]
        self.rows = [row for _, row in kept]


_Read: TypeAlias = tuple[int, int, list[Token | None]]  # a row's index, a position, and what was drawn there
_Result: TypeAlias = tuple[Batch, list[_Read] | EngineError]


class TransformersStepper:
    def __init__(
        self,
        adapters: Adapters[Runnable],
        images: ImagePrompts | None,
        max_seqs: int,
        max_prefill_tokens: int,
        jump_forward: bool,
    ) -> None:
        self._images = images
        self._jump_forward = jump_forward
        self._adapters = adapters
        self._max_seqs = max_seqs
        self._max_prefill_tokens = max_prefill_tokens
        self._waiting: OrderedDict[Generation, list[Row]] = OrderedDict()
        self._batches: list[Batch] = []

    def add(self, generation: Generation) -> None:
        if (runnable := self._adapters.pin(generation)) is None:
            return
        request, choices = generation.request, range(generation.request.config.n)
        groups = (choices[first : first + self._max_seqs] for first in range(0, len(choices), self._max_seqs))
        writers = (Writer(generation, group, self._jump_forward) for group in groups)
        self._waiting[generation] = [
            Row(runnable, writer, request.prompt_token_ids, writer.first_wanted) for writer in writers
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
        self._extend_steered()
        if rows := self._admit():
            self._batches.append(Batch(rows))
            return self._batches[-1:]
        return [batch for batch in self._batches if any(row.gap for row in batch.rows)] if self._batches else None

    def run(self, batches: list[Batch]) -> list[_Result]:
        if not batches:
            wait_for_any(row.writer for batch in self._batches for row in batch.rows)
        results: list[_Result] = []
        with torch.no_grad():
            try:
                groups = self._regroup(batches)
            except Exception as cause:  # their caches may be half merged, so none of these can go on
                return [(batch, engine_error("regrouping the model's caches failed", cause)) for batch in batches]
            for batch in groups:
                try:
                    results.append((batch, self._run_batch(batch)))
                except Exception as cause:  # out of memory, say: the other batches and the engine go on
                    results.append((batch, engine_error("the model failed", cause)))
        return results

    def finish(self, batches: list[Batch], results: list[_Result]) -> None:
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

    def carry_over(self, keeps_cache: Callable[[Generation], bool]) -> None:
        for batch in reversed(self._batches):
            for row in reversed(batch.rows):
                if not keeps_cache(row.generation):
                    row.computed = 0
                    self._waiting.setdefault(row.generation, []).insert(0, row)
                    self._waiting.move_to_end(row.generation, last=False)
            batch.replace_rows([(index, row) for index, row in enumerate(batch.rows) if row.computed])
        self._batches = [batch for batch in self._batches if batch.rows]

    def _admit(self) -> list[Row]:
        room = self._max_seqs - sum(len(batch.rows) for batch in self._batches)
        rows: list[Row] = []
        while self._waiting:
            generation, queued = next(iter(self._waiting.items()))
            runnable = queued[0].runnable
            lengths = [row.prefill_length for row in (*rows, queued[0])]
            fits = max(lengths) * len(lengths) <= self._max_prefill_tokens
            # Past this much padding, a pass of its own is cheaper.
            alike = max(lengths) * len(lengths) <= sum(lengths) * (1.5 if runnable.model.shortcuts.padding else 1)
            alike = alike and all(row.runnable is runnable for row in rows)
            has_images = any(row.generation.request.images for row in (*rows, queued[0]))
            if len(queued[0].writer.indices) > room or (rows and (has_images or not (fits and alike))):
                break
            room -= len(queued[0].writer.indices)
            rows.append(queued.pop(0))
            if not queued:
                del self._waiting[generation]
        return rows

    def _extend_steered(self) -> None:
        for batch in self._batches:
            batch.replace_rows([(index, row) for index, row in enumerate(batch.rows) if _extend(row)])
        self._batches = [batch for batch in self._batches if batch.rows]

    def _regroup(self, batches: list[Batch]) -> list[Batch]:
        """Brings each state up to date with its rows, and merges the batches whose caches allow it."""
        groups: list[Batch] = []
        for batch in [part for whole in batches for part in _ready_and_waiting(whole)]:
            if batch.state is not None and batch.sources is not None:
                batch.runnable.model.select(batch.state, batch.sources)
                batch.sources = None
            # A batch moves at its slowest row's pace, so rows with many known tokens keep to themselves.
            kin = (group for group in reversed(groups) if group.runnable is batch.runnable)
            last = next((group for group in kin if min(group.stride, 2) == min(batch.stride, 2)), None)
            model = batch.runnable.model
            if last and last.state and batch.state and batch.stride and model.merge(last.state, batch.state):
                groups[groups.index(last)] = Batch(last.rows + batch.rows, last.state)
            else:
                groups.append(batch)
        return groups

    def _run_batch(self, batch: Batch) -> list[_Read]:
        rows, (model, stream, _) = batch.rows, batch.runnable
        if not batch.stride:
            return []
        new = batch.state and min(batch.stride, max(1, _LOGIT_ROWS // len(rows)), model.longest_step(batch.state))
        ends = [row.computed + new if new else row.prefill_length for row in rows]
        tokens = [row.tokens[:end] for row, end in zip(rows, ends, strict=True)]
        images = () if new else rows[0].generation.request.images
        wanted = Wanted(
            keep=max(1, *(end - row.wanted_from for row, end in zip(rows, ends, strict=True))),
            hidden_states=any(row.writer.rules.hidden_states for row in rows),
            images=self._images.tensors(images) if self._images and images else {},
        )
        with hooked(stream, [row.writer for row in rows], ends):
            output = model.decode(tokens, batch.state, new, wanted) if new else model.prefill(tokens, wanted)
        batch.state = output.state

        reads = []
        for index, (row, end) in enumerate(zip(rows, ends, strict=True)):
            logits = output.logits[index].to("cpu", torch.float32)
            for position in range(row.wanted_from, end):
                place = wanted.keep - end + position
                drawn = sample(logits, row.writer.draws(place, row.tokens, position))
                if row.writer.rules.hidden_states and output.hidden is not None:
                    hidden = output.hidden[index, place].tolist()
                    drawn = [token and token._replace(hidden=hidden) for token in drawn]
                reads.append((index, position, drawn))
            row.computed, row.wanted_from = end, max(row.wanted_from, end)
        return reads


def _ready_and_waiting(batch: Batch) -> list[Batch]:
    """Rows that wait for a slow grammar go into a batch of their own, and hold up no other."""
    if batch.stride:
        return [batch]
    parts = [Batch(batch.rows, state, batch.sources) for state in (batch.state, copy.deepcopy(batch.state))]
    for part, is_ready in zip(parts, (True, False), strict=True):
        part.replace_rows([(index, row) for index, row in enumerate(batch.rows) if bool(row.gap) == is_ready])
    return parts


def _advance(batch: Batch, reads: list[_Read]) -> None:
    heirs = {index: [row] for index, row in enumerate(batch.rows)}
    for index, position, tokens in reads:
        row = batch.rows[index]
        if position + 1 < len(row.tokens):
            if not row.writer.note(position, tokens[0]):
                heirs[index] = []
            continue
        heirs[index] = []
        for choice, token in zip(row.writer.indices, tokens, strict=True):
            writer = row.writer if len(tokens) == 1 else row.writer.fork(choice)
            if writer.take(choice, token) and token is not None:
                grown = row.tokens if writer.is_steered else [*row.tokens, token.id]
                heirs[index].append(Row(row.runnable, writer, grown, row.computed, row.computed))
    batch.replace_rows([(index, heir) for index, rows in heirs.items() for heir in rows])


def _extend(row: Row) -> bool:
    """Adds what a steered row's writer has worked out, if it is ready. Says whether the row goes on."""
    if row.gap or not row.writer.is_ready:
        return True
    if (sequel := row.writer.sequel()) is not None:
        row.tokens = [*row.tokens, *sequel.tokens]
        row.wanted_from = len(row.tokens) - sequel.unread
    return sequel is not None
