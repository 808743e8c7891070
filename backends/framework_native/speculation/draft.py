"""Proposes with a smaller model. It draws with the request's own noise, so it often agrees when sampling too.

It has a scheduler and a cache of its own, since its layers need not be of the target model's kinds.
"""

import dataclasses
import secrets
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from framework.backend import Generation
from framework.sampling import SamplingRules
from framework_native.intake import Sequence
from framework_native.kernels.runner import Runner
from framework_native.scheduling.scheduler import Scheduler
from framework_native.scheduling.sequence import TokenSequence

_MOST_DRAFT_TOKENS = 6
_FIRST_CHANCE = 0.7
_LEARNING_RATE = 0.1
_RECOVERY_RATE = 0.01  # for each step without draft tokens, so that it tries again now and then
_PROMPT_TOKENS_PER_OUTPUT = 4  # with less left to write, reading the prompt would cost more than speculation saves


@dataclass(slots=True, eq=False)
class Draft:
    """What the draft model keeps for one of the target's sequences."""

    rules: SamplingRules
    choice: int
    proposed: list[int] = field(default_factory=list)  # not yet compared with the target's tokens
    wanted: int = 0  # how many to propose in this step
    chance: float = _FIRST_CHANCE


@dataclass(frozen=True, kw_only=True)
class DraftModelProposer:
    runner: Runner
    scheduler: Scheduler[Draft]
    vocab_size: int
    target_vocab_size: int
    context: int
    shares_prefixes: bool  # between requests; a request's own choices always share
    relative_cost: float  # of one of its steps, next to one of the target's
    _shadows: dict[Sequence, TokenSequence[Draft]] = field(default_factory=dict)
    _roots: WeakKeyDictionary[Generation, bytes] = field(default_factory=WeakKeyDictionary)

    def count(self, sequence: Sequence, most: int, least_chance: float) -> int:
        if (shadow := self._shadows.get(sequence) or self._adopt(sequence)) is None:
            return 0
        draft, length = shadow.owner, shadow.confirmed
        for proposed, token in zip(draft.proposed, sequence.tokens[length:], strict=False):
            draft.chance += _LEARNING_RATE * ((proposed == token) - draft.chance)
            if proposed != token:
                break
            length += 1
        draft.proposed = []
        self.scheduler.settle_drafts(shadow, min(length, len(shadow.tokens), len(sequence.tokens) - 1))

        least_chance += self.relative_cost * (1 - least_chance)
        counts = range(1, min(most, _MOST_DRAFT_TOKENS, self.context - len(sequence.tokens)) + 1)
        if not (count := sum(draft.chance**each >= least_chance for each in counts)):
            draft.chance += _RECOVERY_RATE * (1 - draft.chance)
        return count

    def propose(self, counts: Mapping[Sequence, int]) -> list[list[int]]:
        shadows = [self._shadows[sequence] for sequence in counts]
        for shadow, (sequence, count) in zip(shadows, counts.items(), strict=True):
            # The target may have tokens that this model lacks. A stand-in only makes the proposals worse.
            new = sequence.tokens[len(shadow.tokens) : -count]
            shadow.tokens.extend(each if each < self.vocab_size else 0 for each in new)
            shadow.wanted_from, shadow.owner.wanted = len(shadow.tokens) - 1, count
            if shadow not in self.scheduler:
                self.scheduler.add(shadow)
        while any(len(each.owner.proposed) < each.owner.wanted for each in shadows) and self._step():
            pass
        for shadow in [*self.scheduler.waiting]:  # or a later step would spend its time on one that proposes nothing
            self.scheduler.remove(shadow)
        # Blanks must be filled, also where the cache had no room.
        return [[*each.owner.proposed, *[0] * (each.owner.wanted - len(each.owner.proposed))] for each in shadows]

    def forget(self, sequence: Sequence) -> None:
        if (shadow := self._shadows.pop(sequence, None)) is not None and shadow in self.scheduler:
            self.scheduler.remove(shadow)

    def flush_cache(self) -> None:
        self.scheduler.cache.pool.forget_all()

    def sleep(self) -> None:
        self.runner.sleep()
        self.scheduler.cache.pool.empty()

    def wake(self) -> None:
        self.runner.wake()

    def close(self) -> None:
        self.runner.close()

    def _adopt(self, sequence: Sequence) -> TokenSequence[Draft] | None:
        writer, rules = sequence.owner, sequence.owner.rules
        left = writer.max_length - len(sequence.tokens)
        if left * _PROMPT_TOKENS_PER_OUTPUT < len(sequence.tokens) or writer.generation.request.images:
            return None
        # The two may pad their vocabularies apart.
        tokenless = [token for token in rules.ids_without_token if token < self.vocab_size]
        tokenless += range(self.target_vocab_size, self.vocab_size)
        own = dataclasses.replace(
            rules,
            bias=[(token, bias) for token, bias in rules.bias if token < self.vocab_size],
            stop_ids=[token for token in rules.stop_ids if token < self.vocab_size],
            ids_without_token=tokenless,
            logprobs_mode=None,
            hidden_states=False,
            sampling_mask=False,
            routed_experts=False,
        )
        root = sequence.root
        if not self.shares_prefixes:
            root = self._roots.setdefault(writer.generation, secrets.token_bytes(len(root)))
        shadow = self._shadows[sequence] = TokenSequence(Draft(own, writer.indices[0]), array("i"), root=root)
        return shadow

    def _step(self) -> bool:
        """Says whether it got any further."""
        if (step := self.scheduler.schedule()) is None:
            idle = [*self.scheduler.running]  # they have their proposals, and hold the blocks that others wait for
            for shadow in idle:
                self.scheduler.remove(shadow)
            return bool(idle)
        shadows = [shadow for shadow, _ in step.read]
        draws = [each.owner.rules.draw(row, each.owner.choice, each.tokens) for row, each in enumerate(shadows)]
        tokens = self.runner.start(step.plan, draws)()
        self.scheduler.commit(step)
        for shadow, token in zip(shadows, tokens, strict=True):
            draft = shadow.owner
            draft.proposed.append(0 if token is None else token.id)
            if token is None:
                self.scheduler.cache.evict(shadow)
            if len(draft.proposed) < draft.wanted:  # the last one never runs
                shadow.tokens.append(draft.proposed[-1])
                shadow.draft_tokens += 1
        return True
