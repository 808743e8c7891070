"""Between a model's logits and a generation, for backends that sample by `framework.sampling`.

A position's logits predict the next token. Where that token is already known (in a prompt, in a continuation that is
scored, or forced by a grammar) they are only read; otherwise it is drawn.
"""

import functools
import time
from collections.abc import Iterable, Sequence
from concurrent import futures
from typing import Any, NamedTuple

from framework.contract.errors import InferError
from framework.pipeline.background import Background
from framework.pipeline.constraints.guide import Guide
from framework.pipeline.output.choice import Token
from framework.pipeline.output.generation import Generation
from framework.runtime.processors import process_logits
from framework.sampling import Draw, SamplingRules, no_token_error

__all__ = ["Sequel", "Writer", "wait_for_any"]

_QUICK_SECONDS = 0.003  # a guide that takes longer over a token works beside the engine for the next
_WAIT_SECONDS = 0.005
_NO_RULES = SamplingRules()
_aside = Background("framework-grammar", threads=4)


class Sequel(NamedTuple):
    """The tokens to append to a choice."""

    tokens: Sequence[int]
    unread: int  # how many of the last ones want their logits; at least 1


class Writer:
    """Stands for several of a request's choices until the prompt is done, and then forks into one for each."""

    __slots__ = (
        *("_guide", "_jumps", "_move", "_prompt_rules", "_scores", "_slow"),
        *("generates", "generation", "indices", "is_steered", "max_length", "rules"),
    )

    def __init__(self, generation: Generation, indices: Sequence[int], jump_forward: bool = True) -> None:
        request, config = generation.request, generation.request.config
        self.generation = generation
        generation.scoring_has_begun = False
        self.indices = indices
        self.rules = SamplingRules.of(request)
        self.max_length = self.rules.prompt_length + request.max_tokens
        self.generates = config.max_tokens != 0  # otherwise it only reads the prompt, and scores it if asked
        # Whether it must see each token before the next step is planned.
        self.is_steered = self.generates and bool(request.guidance or request.continuations or config.logits_processors)
        self._prompt_rules = None
        if (config.prompt_logprobs is not None or config.return_routed_experts) and 0 in indices:
            self._prompt_rules = SamplingRules(
                logprobs_mode=None if config.prompt_logprobs is None else "raw",
                top_logprobs=config.prompt_logprobs or 0,
                routed_experts=config.return_routed_experts,
            )
        self._scores: list[Token] = []
        # Processors and activations see every position, and processed logprobs and sampling masks need every mask.
        needs_masks = self.rules.logprobs_mode == "processed" or config.return_sampling_mask
        self._jumps = jump_forward and not (config.logits_processors or needs_masks or config.activations)
        self._guide: Guide | None = None  # made at the first draw, so that a queued request holds none
        self._move: futures.Future[list[int]] | list[int] = []
        self._slow: set[int] = set()  # choices whose last mask was slow; forks share it, as the next may be too

    @property
    def first_wanted(self) -> int:
        """The first position of the prompt whose logits it wants. It wants all the later ones too."""
        start = 0 if self.rules.routed_experts else self.generation.request.config.prompt_logprobs_start
        return self.rules.prompt_length - 1 if self._prompt_rules is None else max(start - 1, 0)

    def draws(self, row: int, tokens: Sequence[int], position: int) -> list[Draw]:
        """For a position's logits: one that goes to `note`, or at the last position one for each choice."""
        self.generation.scoring_has_begun = True
        if position + 1 < len(tokens):
            rules = self._prompt_rules if position + 1 < self.rules.prompt_length else None
            return [Draw(rules or self.rules, row, 0, (), (), given=tokens[position + 1])]
        if not self.generates:  # for a backend that computes these logits all the same: nothing is sampled
            return [Draw(_NO_RULES, row, 0, (), (), given=0)] * len(self.indices)
        if len(self.indices) == 1 and not self.is_steered:
            return [self.rules.draw(row, self.indices[0], tokens)]
        draws = [self.rules.draw(row, index, tokens) for index in self.indices]
        if self.is_steered:
            return [self._steer(draw, index, tokens) for index, draw in zip(self.indices, draws, strict=True)]
        return draws

    def note(self, position: int, token: Token | None) -> bool:
        """Takes the logprob of the known token after `position`, and says whether to go on."""
        if token is None:
            self.generation.fail(no_token_error())
        elif position + 1 >= self.rules.prompt_length:
            return self.generation.emit(self.indices[0], token)
        else:
            self._scores.append(token)
        return not self.generation.done

    def fork(self, index: int) -> "Writer":
        child = object.__new__(Writer)
        for name in self.__slots__:
            setattr(child, name, getattr(self, name))
        child.indices, child._guide = [index], None
        if index != 0:
            child._prompt_rules = None
        return child

    def take(self, index: int, token: Token | None) -> bool:
        """Takes a choice's drawn token, and says whether it goes on. If so, a steered one has a `sequel` to come."""
        if self._prompt_rules is not None:
            self._report_prompt()
            self._prompt_rules = None
        if token is None:
            self.generation.fail(no_token_error())
            return False
        if not self.generation.emit(index, token):
            return False
        if self.is_steered:
            work = functools.partial(self._follow, token.id)
            self._move = _aside.submit(work) if self._slow else work()
        return True

    def finish_reading(self) -> None:
        """Ends a request that does not generate, in place of `take`, so its last position needs no logits."""
        if self._prompt_rules is not None:
            self._report_prompt()
        for index in self.indices:
            self.generation.finish(index, "length")

    @property
    def is_ready(self) -> bool:
        return isinstance(self._move, list) or self._move.done()

    def sequel(self) -> Sequel | None:
        """Once it is ready. None where the choice has ended meanwhile."""
        tokens = self._move if isinstance(self._move, list) else self._move.result()
        if self.rules.logprobs_mode or self.rules.routed_experts or self.rules.hidden_states:
            return None if self.generation.done else Sequel(tokens, len(tokens))
        known = tokens[1:]
        if self._jumps and self._guide is not None and self._guide.is_complete and len(eos := self._eos_ids()) == 1:
            known += eos
        goes_on = all(self.generation.emit(self.indices[0], Token(token)) for token in known)
        return Sequel(tokens, 1) if goes_on and not self.generation.done else None

    def _report_prompt(self) -> None:
        config, scores = self.generation.request.config, self._scores
        if config.return_routed_experts:
            self.generation.prompt_experts = [token.experts for token in scores]
            scores = scores[max(config.prompt_logprobs_start - 1, 0) :]
        if config.prompt_logprobs is not None:
            self.generation.score_prompt(scores)

    def _eos_ids(self) -> Sequence[int]:
        guidance = self.generation.request.guidance
        return guidance.eos_ids if guidance else ()

    def _steer(self, draw: Draw, index: int, tokens: Sequence[int]) -> Draw:
        request = self.generation.request
        if request.continuations:
            return draw._replace(given=request.continuations[index][len(tokens) - self.rules.prompt_length])
        if request.config.logits_processors:
            draw = draw._replace(process=functools.partial(process_logits, self.generation, tokens))
        if request.guidance is not None:
            self._guide = self._guide or Guide(request.guidance)
            draw = draw._replace(allowed=self._guide.mask)
        return draw

    def _follow(self, token: int) -> list[int]:
        """The token, and those known to follow it. A choice's last is left to a draw, since it never runs."""
        request, (index,) = self.generation.request, self.indices
        if request.continuations:
            rest = request.continuations[index][self.generation.token_count(index) : -1]
            return [token, *rest]
        if request.guidance is None or self.generation.done:
            return [token]
        room = request.max_tokens - self.generation.token_count(index) - 1
        start = time.thread_time()
        try:
            self._guide = self._guide or Guide(request.guidance)
            return [token, *self._guide.advance(token, room if self._jumps else 0)]
        except InferError as error:
            self.generation.fail(error)
            return [token]
        finally:
            (self._slow.add if time.thread_time() - start > _QUICK_SECONDS else self._slow.discard)(index)


def wait_for_any(writers: Iterable[Writer], other_work: Iterable[futures.Future[Any]] = ()) -> None:
    """For an engine with nothing else to do. It waits only a moment, since other requests may arrive."""
    moves = [writer._move for writer in writers if not isinstance(writer._move, list)]
    futures.wait([*moves, *other_work], _WAIT_SECONDS, futures.FIRST_COMPLETED)
