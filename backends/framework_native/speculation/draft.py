"""Guesses with a smaller model. It draws with the request's own noise, so it often agrees when sampling too.

It has a KV cache of its own, but the large model's block tables, and so needs no scheduler. Sequences that share a
block each write the same values to it.
"""

import dataclasses
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field

from framework.sampling import SamplingRules
from framework_native.intake import Sequence
from framework_native.kernels.interface import Runner
from framework_native.scheduling.plan import Chunk, Plan

_MOST_GUESSES = 6
_FIRST_CHANCE = 0.7
_LEARNING_RATE = 0.1
_RECOVERY_RATE = 0.01  # for each step without guesses, so that it tries again now and then
_PROMPT_TOKENS_PER_OUTPUT = 4  # with less left to write, reading the prompt would cost more than guessing saves


@dataclass(slots=True, eq=False)
class _Shadow:
    """The draft model's side of a sequence."""

    rules: SamplingRules
    choice: int
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    known: int = 0  # how many of its tokens are not guesses
    computed: int = 0
    blocks: list[int] = field(default_factory=list)
    chance: float = _FIRST_CHANCE


@dataclass(frozen=True, kw_only=True)
class DraftModel:
    runner: Runner
    vocab_size: int
    large_vocab_size: int
    context: int
    block_size: int
    max_tokens: int
    relative_cost: float  # of one of its steps, next to one of the large model's
    _shadows: dict[Sequence, _Shadow] = field(default_factory=dict)

    def count(self, sequence: Sequence, most: int, least_chance: float) -> int:
        if (shadow := self._shadows.get(sequence) or self._adopt(sequence)) is None:
            return 0
        for guess, token in zip(shadow.tokens[shadow.known :], sequence.tokens[shadow.known :], strict=False):
            shadow.chance += _LEARNING_RATE * ((guess == token) - shadow.chance)
            if guess != token:
                break
            shadow.known += 1
        del shadow.tokens[shadow.known :]

        least_chance += self.relative_cost * (1 - least_chance)
        counts = range(1, min(most, _MOST_GUESSES, self.context - len(sequence.tokens)) + 1)
        if not (count := sum(shadow.chance**each >= least_chance for each in counts)):
            shadow.chance += _RECOVERY_RATE * (1 - shadow.chance)
        return count

    def guess(self, counts: Mapping[Sequence, int]) -> list[list[int]]:
        goals = {}
        for sequence, count in counts.items():
            shadow = self._shadows[sequence]
            # After a preemption or a fork, it has other blocks.
            moved = (
                at for at, (old, new) in enumerate(zip(shadow.blocks, sequence.blocks, strict=False)) if old != new
            )
            valid = next(moved, len(shadow.blocks)) * self.block_size
            shadow.tokens.extend(sequence.tokens[shadow.known : -count])
            shadow.computed = min(shadow.computed, shadow.known, len(shadow.tokens) - 1, valid)
            shadow.known, shadow.blocks = len(shadow.tokens), [*sequence.blocks]
            goals[shadow] = len(sequence.tokens)
        while unfinished := [shadow for shadow, goal in goals.items() if len(shadow.tokens) < goal]:
            self._step(unfinished)
        return [shadow.tokens[shadow.known :].tolist() for shadow in goals]

    def forget(self, sequence: Sequence) -> None:
        self._shadows.pop(sequence, None)

    def sleep(self) -> None:
        self.runner.sleep()

    def _adopt(self, sequence: Sequence) -> _Shadow | None:
        rules, request = sequence.owner.rules, sequence.owner.generation.request
        left = rules.prompt_length + request.max_tokens - len(sequence.tokens)
        if left * _PROMPT_TOKENS_PER_OUTPUT < len(sequence.tokens) or request.images:
            return None
        if max([*sequence.tokens, *rules.stop_ids]) >= self.vocab_size:  # the two may pad their vocabularies apart
            return None
        tokenless = [token for token in rules.ids_without_token if token < self.vocab_size]
        tokenless += range(self.large_vocab_size, self.vocab_size)
        own = dataclasses.replace(rules, ids_without_token=tokenless, logprobs_mode=None, hidden_states=False)
        shadow = self._shadows[sequence] = _Shadow(own, sequence.owner.indices[0])
        return shadow

    def _step(self, shadows: list[_Shadow]) -> None:
        plan, rows, drawing = Plan(), 0, []
        for shadow in shadows:
            if tokens := shadow.tokens[shadow.computed : shadow.computed + self.max_tokens - rows]:
                plan.chunks.append(Chunk(shadow.computed, tokens, shadow.blocks))
                rows, shadow.computed = rows + len(tokens), shadow.computed + len(tokens)
                if shadow.computed == len(shadow.tokens):
                    plan.logit_rows.append(rows - 1)
                    drawing.append(shadow)
        draws = [shadow.rules.draw(row, shadow.choice, shadow.tokens) for row, shadow in enumerate(drawing)]
        for shadow, token in zip(drawing, self.runner.start(plan, draws)(), strict=True):
            shadow.tokens.append(0 if token is None else token.id)
