"""Which tokens one choice may write next, under its grammar and its thinking budget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from framework.constraints.compiler import Compiled, explain
from framework.errors import EngineError
from framework.thinking import Thinking, ThoughtSplitter
from framework.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True)
class Guidance:
    """What a request's guides are made from."""

    vocabulary: Vocabulary
    eos_ids: Sequence[int]
    grammar: Callable[[], Compiled] | None = None
    thinking: Thinking | None = None  # set only with a budget
    budget: int = 0
    ending: Sequence[int] = ()  # the tokens that cut thinking short


class Guide:
    """`mask` is always right for the next token, so jumping over forced tokens changes the speed and nothing else."""

    def __init__(self, guidance: Guidance) -> None:
        self.mask: bytes | None = None
        self._guidance = guidance
        self._matcher = None
        if guidance.grammar is not None:
            compiled = guidance.grammar()
            self._matcher, self.mask = compiled.matcher.deep_copy(), compiled.mask
        self._thoughts = ThoughtSplitter(guidance.thinking) if guidance.thinking else None
        self._thought_tokens = 0
        self._due: Sequence[int] = ()  # what is left to write of the ending
        if self._ending_is_due():
            self.mask = self._only(self._due[:1])

    def advance(self, token: int, longest_jump: int) -> list[int]:
        """Takes `token`, then the tokens that must follow it, and returns those."""
        self._consume([token])
        jump: list[int] = []
        while len(jump) < longest_jump and (forced := self._forced()[: longest_jump - len(jump)]):
            self._consume(forced)
            jump += forced
        if self._ending_is_due():
            self.mask = self._only(self._due[:1])
        elif self._matcher is None:
            self.mask = None
        else:
            self.mask = self._only(self._guidance.eos_ids) if self.is_complete else self._matcher.compute_bitmask()
            self._require_sound()
        return jump

    @property
    def is_complete(self) -> bool:
        """Whether only an EOS token can follow."""
        return self._matcher is not None and self._matcher.is_stopped()

    def _forced(self) -> Sequence[int]:
        if self._ending_is_due():
            return self._due
        if self._matcher is None or self.is_complete:
            return ()
        forced = self._matcher.compute_ff_tokens()
        return forced if self._thoughts is None else forced[:1]  # the budget may run out at any of them

    def _consume(self, tokens: Sequence[int]) -> None:
        if self._matcher is not None:
            self._matcher.consume_tokens(list(tokens))
            self._require_sound()
        self._due = self._due[len(tokens) :]
        for token in tokens if self._thoughts is not None else ():
            self._think(token)

    def _think(self, token: int) -> None:
        if (thoughts := self._thoughts) is not None:
            self._thought_tokens += thoughts.state == "thought"
            thoughts.push(self._guidance.vocabulary.pieces[token])
            if thoughts.state in ("gap", "answer"):
                self._thoughts = None

    def _ending_is_due(self) -> bool:
        thinks = self._thoughts is not None and self._thoughts.state == "thought"
        if thinks and not self._due and self._thought_tokens >= self._guidance.budget:
            ending = list(self._guidance.ending)
            # A grammar lets no character be cut in half.
            if self._matcher is None or self._matcher.validate_tokens(ending) == len(ending):
                self._due = ending
        return bool(self._due)

    def _only(self, tokens: Sequence[int]) -> bytes:
        return sum(1 << token for token in tokens).to_bytes(-(-self._guidance.vocabulary.size // 8), "little")

    def _require_sound(self) -> None:
        if self._matcher is not None and self._matcher.is_error():
            raise EngineError(f"the constraint cannot go on: {explain(self._matcher)}")
