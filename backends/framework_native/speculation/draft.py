"""Guesses with a smaller model. It draws with the request's own noise, so it often agrees when sampling too.

It has a KV cache of its own, but the large model's block tables, and so needs no scheduler. Sequences that share a
block share its values here too, whichever of them computed them.
"""

import dataclasses
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field

from framework.sampling import SamplingRules
from framework_native.intake import Sequence
from framework_native.kernels.runner import Runner
from framework_native.scheduling.plan import Chunk, Plan

_MOST_GUESSES = 6
_FIRST_CHANCE = 0.7
_LEARNING_RATE = 0.1
_RECOVERY_RATE = 0.01  # for each step without guesses, so that it tries again now and then
_PROMPT_TOKENS_PER_OUTPUT = 4  # with less left to write, reading the prompt would cost more than guessing saves


@dataclass(slots=True, eq=False)
class _Shadow:
    """The draft model's side of a sequence."""

    sequence: Sequence
    rules: SamplingRules
    choice: int
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    known: int = 0  # how many of its tokens are not guesses
    computed: int = 0
    blocks: list[int] = field(default_factory=list)  # the sequence's very list, which a preemption replaces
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
    _contents: dict[int, bytes] = field(default_factory=dict)  # the key of each block that is full in its own cache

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
            # The large model may have tokens that this one lacks. A stand-in only makes the guesses worse.
            shadow.tokens.extend(
                each if each < self.vocab_size else 0 for each in sequence.tokens[shadow.known : -count]
            )
            valid = shadow.computed if shadow.blocks is sequence.blocks else 0
            shadow.computed = min(valid, shadow.known, len(shadow.tokens) - 1)
            shadow.known, shadow.blocks = len(shadow.tokens), sequence.blocks
            goals[shadow] = len(sequence.tokens)
        while unfinished := [shadow for shadow, goal in goals.items() if len(shadow.tokens) < goal]:
            self._step(unfinished)
        return [shadow.tokens[shadow.known :].tolist() for shadow in goals]

    def forget(self, sequence: Sequence) -> None:
        self._shadows.pop(sequence, None)

    def sleep(self) -> None:
        self.runner.sleep()
        self._contents.clear()

    def _adopt(self, sequence: Sequence) -> _Shadow | None:
        rules, request = sequence.owner.rules, sequence.owner.generation.request
        left = rules.prompt_length + request.max_tokens - len(sequence.tokens)
        if left * _PROMPT_TOKENS_PER_OUTPUT < len(sequence.tokens) or request.images:
            return None
        # The two may pad their vocabularies apart.
        tokenless = [token for token in rules.ids_without_token if token < self.vocab_size]
        tokenless += range(self.large_vocab_size, self.vocab_size)
        own = dataclasses.replace(
            rules,
            bias=[(token, bias) for token, bias in rules.bias if token < self.vocab_size],
            stop_ids=[token for token in rules.stop_ids if token < self.vocab_size],
            ids_without_token=tokenless,
            logprobs_mode=None,
            hidden_states=False,
        )
        shadow = self._shadows[sequence] = _Shadow(sequence, own, sequence.owner.indices[0])
        return shadow

    def _step(self, shadows: list[_Shadow]) -> None:
        plan, rows, drawing = Plan(), 0, []
        for shadow in shadows:
            self._skip_computed_blocks(shadow)
            if tokens := shadow.tokens[shadow.computed : shadow.computed + self.max_tokens - rows]:
                plan.chunks.append(Chunk(shadow.computed, tokens, shadow.blocks))
                self._note_contents(shadow, shadow.computed + len(tokens))
                rows, shadow.computed = rows + len(tokens), shadow.computed + len(tokens)
                if shadow.computed == len(shadow.tokens):
                    plan.logit_rows.append(rows - 1)
                    drawing.append(shadow)
        draws = [shadow.rules.draw(row, shadow.choice, shadow.tokens) for row, shadow in enumerate(drawing)]
        for shadow, token in zip(drawing, self.runner.start(plan, draws)(), strict=True):
            shadow.tokens.append(0 if token is None else token.id)

    def _skip_computed_blocks(self, shadow: _Shadow) -> None:
        """As a fork or a request with the same prefix left them. The last token always runs, for its logits."""
        for index in range(shadow.computed // self.block_size, (shadow.known - 1) // self.block_size):
            if self._contents.get(shadow.blocks[index]) != shadow.sequence.block_key(index, self.block_size):
                return
            shadow.computed = (index + 1) * self.block_size

    def _note_contents(self, shadow: _Shadow, end: int) -> None:
        """Of the blocks that are written from `computed` up to `end`. One with a guess in it has no key."""
        for index in range(shadow.computed // self.block_size, -(-end // self.block_size)):
            if (index + 1) * self.block_size <= min(end, shadow.known):
                self._contents[shadow.blocks[index]] = shadow.sequence.block_key(index, self.block_size)
            else:
                self._contents.pop(shadow.blocks[index], None)
