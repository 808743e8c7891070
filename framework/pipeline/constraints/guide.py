"""Which tokens one choice may write next, under its grammar and its thinking budget.

The grammar is only the answer's. Whether the model is thinking is told by the same splitter that reads its text, so the
two can never disagree.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from framework.contract.errors import InvalidRequestError
from framework.pipeline.constraints.compiler import Compiled, explain
from framework.pipeline.constraints.thought_tokens import ThoughtTokens, mask_of
from framework.pipeline.output.thinking import Thinking, ThoughtSplitter
from framework.pipeline.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher


@dataclass(frozen=True, kw_only=True)
class Guidance:
    """What a request's guides are made from."""

    vocabulary: Vocabulary
    eos_ids: Sequence[int]
    grammar: Callable[[], Compiled] | None
    thinking: Thinking | None
    thought_tokens: ThoughtTokens
    budget: int | None


class Guide:
    """`mask` is always right for the next token, so jumping over forced tokens changes the speed and nothing else."""

    def __init__(self, guidance: Guidance) -> None:
        self._guidance = guidance
        self._start = guidance.grammar() if guidance.grammar else None
        self._matcher = self._new_matcher()
        self._thoughts = ThoughtSplitter(guidance.thinking) if guidance.thinking else None
        self._thought_length = 0
        self._due: Sequence[int] = ()  # the rest of a tag that must be written
        self._settle()
        # The rest of the opening tag, while the output could be that tag as well as an answer.
        self._opening = guidance.thought_tokens.opening if self._thoughts and self._is_answering else []
        self.mask: bytes | None
        if self._start is None or not self._is_answering:
            self.mask = self._next_mask()
        else:
            self.mask = self._mask(self._opening[:1], int.from_bytes(self._start.mask, "little"))

    def advance(self, token: int, longest_jump: int) -> list[int]:
        """Takes `token`, then the tokens that must follow it, and returns those."""
        self._consume([token])
        jump: list[int] = []
        while len(jump) < longest_jump and (forced := self._forced()[: longest_jump - len(jump)]):
            self._consume(forced)
            jump += forced
        self.mask = self._next_mask()
        self._require_sound()
        return jump

    @property
    def is_complete(self) -> bool:
        """Whether only an EOS token can follow."""
        return self._matcher is not None and self._is_answering and not self._opening and self._matcher.is_stopped()

    @property
    def _is_answering(self) -> bool:
        """Or may be: a text that could still become the opening tag counts, for as long as the grammar takes it."""
        return not self._due and (self._thoughts is None or self._thoughts.state == "undecided")

    def _next_mask(self) -> bytes | None:
        if self._due:
            return self._mask(self._due[:1])
        if self._matcher is None:
            return None
        if self._thoughts is not None and not self._is_answering:
            return self._guidance.thought_tokens.masks[self._thoughts.closer_so_far]
        mask = self._mask(self._guidance.eos_ids) if self._matcher.is_stopped() else self._matcher.compute_bitmask()
        return self._mask(self._opening[:1], int.from_bytes(mask, "little")) if self._opening else mask

    def _forced(self) -> Sequence[int]:
        if self._due or self._opening or self._matcher is None or self.is_complete or not self._is_answering:
            return self._due[:1]
        return self._matcher.compute_ff_tokens()[: 1 if self._thoughts else None]

    def _consume(self, tokens: Sequence[int]) -> None:
        """Several only where the thinking is over."""
        self._opening = self._opening[1:] if self._opening[:1] == tokens[:1] else []
        if self._due:
            self._due = self._due[1:]
        elif self._matcher is not None and self._thoughts is None:
            self._matcher.consume_tokens(list(tokens))
        elif self._matcher is not None and self._is_answering and not self._matcher.try_consume_tokens(list(tokens)):
            self._due = self._opening
        self._require_sound()
        if (thoughts := self._thoughts) is not None:
            before = thoughts.state
            self._thought_length += before == "thought"
            thoughts.push(self._guidance.vocabulary.pieces[tokens[0]])
            if before == "undecided" and thoughts.state == "thought":
                self._matcher = self._new_matcher()
            self._settle()

    def _settle(self) -> None:
        thoughts, guidance = self._thoughts, self._guidance
        if thoughts is None or self._due or thoughts.state == "undecided":
            return
        if thoughts.state == "thought":
            if guidance.budget is not None and self._thought_length >= guidance.budget:
                self._due = guidance.thought_tokens.ending
            return
        if thoughts.state == "gap" and self._matcher is not None:  # all of it, or the answer would lose a first newline
            self._due = guidance.thought_tokens.spell(thoughts.gap_left)
        self._thoughts = None

    def _new_matcher(self) -> "LLMatcher | None":
        return self._start.matcher.deep_copy() if self._start else None

    def _mask(self, tokens: Iterable[int], more: int = 0) -> bytes:
        return mask_of(tokens, self._guidance.vocabulary.size, more)

    def _require_sound(self) -> None:
        if self._matcher is not None and self._matcher.is_error():
            raise InvalidRequestError(f"the constraint cannot go on: {explain(self._matcher)}")
