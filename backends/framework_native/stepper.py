"""One step of the native engine: schedule, run the model and sample, then hand the tokens over.

A runner that runs ahead is given each step before the last one's tokens are read, so it never waits for Python.
Meanwhile each sequence ends in a placeholder for its unread token, which the runner fills in on its own side. A steered
sequence, whose next step depends on that token, waits for it instead; and so does a batch that speculates.
"""

import secrets
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import torch

from framework import EngineError, EngineStats, InvalidRequestError
from framework.backend import Generation, Token
from framework.decoding import Writer, wait_for_any
from framework.sampling import Draw
from framework_native.hooks import plan_hooks, record_activations
from framework_native.intake import Intake, Sequence
from framework_native.kernels.runner import ReadTokens, Runner, StepError
from framework_native.models.weights import Weights
from framework_native.scheduling.plan import placeholder
from framework_native.scheduling.scheduler import ScheduledStep, Scheduler
from framework_native.speculation.speculator import Speculator
from framework_native.vision.encoder import ImageEncoder

# Who gets a draw's result: the sequence and position whose logits it used, the choice, and the sequence that goes on
# with the token. That is None where the token is the choice's last. The choice is None where the token was known
# already, and only its logprob is wanted. A plain tuple, since there is one for every token.
_Recipient: TypeAlias = tuple[Sequence, int, int | None, Sequence | None]


class _StepOutput(NamedTuple):
    earlier: list[Token | None]  # of the step before, if that was left unread
    tokens: list[Token | None] | None  # None while they are left unread
    failure: str | None


class NativeStepper:
    def __init__(
        self,
        scheduler: Scheduler[Writer],
        runner: Runner,
        intake: Intake,
        speculator: Speculator | None,
        weight_bytes: int,
        unit_bytes: int,
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.intake = intake
        self.speculator = speculator
        self._weight_bytes = weight_bytes
        self._has_weights = True
        self._unit_bytes = unit_bytes
        self._sequences: dict[Generation, list[Sequence]] = {}
        self._hooked: set[Generation] = set()  # those with activations or steering
        self._speculates = False  # in this step
        self._wanting_routes: set[Generation] = set()
        self._unread: ReadTokens = list
        self._recipients: list[_Recipient | None] = []  # None where the choice had ended before its draw
        self._read_through: list[Sequence] = []  # those that generate nothing, and end once their logprobs are in
        self._steering: dict[Sequence, None] = {}  # those whose writers are working out what follows

    def add(self, generation: Generation) -> None:
        try:
            sequence = self.intake.sequence(generation)
        except InvalidRequestError as error:  # its adapter was unloaded since it was checked
            generation.fail(error)
            return
        self._sequences[generation] = [sequence]
        if generation.request.config.return_routed_experts:
            self._wanting_routes.add(generation)
        if generation.request.hooks is not None:
            self._hooked.add(generation)
        if sequence not in self.intake.unseen:
            self.scheduler.add(sequence)

    def remove(self, generation: Generation) -> None:
        self.intake.adapters.release(generation)
        self._wanting_routes.discard(generation)
        self._hooked.discard(generation)
        for sequence in self._sequences.pop(generation, ()):
            if sequence in self.intake.unseen:
                del self.intake.unseen[sequence]
            else:
                self._retire(sequence)

    def schedule(self) -> ScheduledStep[Writer] | None:
        """An empty step only reads the tokens of the one before, or waits for an image or a slow grammar."""
        for digest in self.intake.adapters.take_unused():
            self.settle()
            self.runner.unload_adapter(digest)
        for sequence in self.intake.encoded(self.scheduler.waiting):
            self.scheduler.add(sequence)
        self._extend_steered()
        lookahead = None
        self._speculates = self.speculator is not None and self.speculator.is_active
        if self.speculator is not None and not self._has_unread:
            lookahead = self.speculator.lookahead()
        is_busy = self._has_unread or self._steering or self.intake.unseen
        return self.scheduler.schedule(lookahead) or (ScheduledStep() if is_busy else None)

    def run(self, step: ScheduledStep[Writer]) -> _StepOutput:
        if not (step.sequences or self._has_unread):
            wait_for_any((sequence.owner for sequence in self._steering), self.intake.under_way())
        read: ReadTokens = list
        failure = None
        try:
            if step.sequences:
                step.plan.logs_routes = bool(self._wanting_routes and step.read)
                if self.speculator is not None and self._speculates:
                    self.speculator.fill(step)
                if hooks := plan_hooks(step) if self._hooked else {}:
                    self.runner.set_hooks(hooks)
                read = self.runner.start(step.plan, _draws(step))
                if any(hook.reads for hook in hooks.values()):
                    record_activations(step, self.runner.read_activations())
        except StepError as error:
            failure = str(error)
        earlier, self._unread = self._unread(), list
        if self.runner.runs_ahead and not self._speculates:
            self._unread = read
            return _StepOutput(earlier, None, failure)
        return _StepOutput(earlier, read(), failure)

    def finish(self, step: ScheduledStep[Writer], output: _StepOutput) -> None:
        self._deliver(output.earlier)
        if output.failure is not None:
            for generation in dict.fromkeys(sequence.owner.generation for sequence in step.sequences):
                generation.fail(EngineError(output.failure))
                self.remove(generation)
            return
        tokens = output.tokens
        if tokens and self.speculator is not None and self._speculates:
            tokens = self.speculator.verify(step, tokens)
        self.scheduler.commit(step)
        self._await_draws(step)
        if tokens is not None:
            self._deliver(tokens)

    def stats(self) -> EngineStats:
        pool = self.scheduler.cache.pool
        return EngineStats(
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting) + len(self.intake.unseen),
            used_blocks=pool.used,
            cached_blocks=pool.cached,
            total_blocks=pool.total,
            preemptions=self.scheduler.preemptions,
            weight_bytes=self._weight_bytes if self._has_weights else 0,
            kv_bytes=pool.touched_units * self._unit_bytes,
            guessed_tokens=self.speculator.proposed if self.speculator else 0,
            accepted_tokens=self.speculator.accepted if self.speculator else 0,
        )

    def flush_cache(self) -> None:
        self.scheduler.cache.pool.forget_all()
        if self.intake.encoder is not None:
            self.intake.encoder.forget()
        if self.speculator is not None:
            self.speculator.proposer.flush_cache()

    def update_weights(self, decoder: Weights, vision: Mapping[str, torch.Tensor]) -> None:
        """Writes nothing unless both parts pass their checks."""
        encoder = self.intake.encoder if vision else None
        if encoder is not None:
            encoder.tower.check(vision)
        if decoder.unread or encoder is None:
            replaced = set(decoder.unread)
            self._weight_bytes += self.runner.update_weights(decoder)
            self.intake.adapters.update_own(replaced, decoder.low_ranks, self.runner)
            self._has_weights = True
        if encoder is not None:
            encoder.update(vision)
            self._encode_again(encoder)

    def carry_over(self, keeps_cache: Callable[[Generation], bool]) -> None:
        for sequence in self.scheduler.running[::-1]:
            if keeps_cache(sequence.owner.generation):
                # Its later blocks will rest on the old weights' too, so no other request may find them.
                sequence.root, sequence.hashes = secrets.token_bytes(len(sequence.root)), []
            else:
                self.scheduler.recompute(sequence)

    def sleep(self, level: int = 1) -> None:
        self.runner.sleep()
        if level == 2:
            self.runner.release_weights()
            self._has_weights = False
        if self.speculator is not None:
            self.speculator.proposer.sleep()

    def wake(self) -> None:
        if not self._has_weights:
            raise InvalidRequestError("sleep(level=2) gave up the weights; call update_weights before wake")
        self.runner.wake()
        if self.speculator is not None:
            try:
                self.speculator.proposer.wake()
            except StepError:
                self.runner.sleep()
                raise

    def settle(self) -> None:
        read, self._unread = self._unread, list
        self._deliver(read())

    def interrupt(self) -> None:
        self.runner.interrupt()

    def close(self) -> None:
        self._unread = list
        if self.intake.encoder is not None:
            self.intake.encoder.close()
        if self.speculator is not None:
            self.speculator.proposer.close()
        self.runner.close()

    @property
    def _has_unread(self) -> bool:
        return bool(self._recipients or self._read_through)

    def _encode_again(self, encoder: ImageEncoder) -> None:
        """The images of the requests under way, with the new tower."""
        self.intake.unseen = dict.fromkeys(self.intake.unseen)
        for generation, sequences in self._sequences.items():
            if pictured := [each for each in sequences if each.embedded]:
                embedded = encoder.start(generation).result().embedded
                for sequence in pictured:
                    sequence.embedded = embedded

    def _await_draws(self, step: ScheduledStep[Writer]) -> None:
        """Notes who gets each of the step's draws."""
        recipients, held = self._recipients, self.scheduler.cache.held
        for sequence, position in step.read:
            writer, tokens = sequence.owner, sequence.tokens
            is_known = position + 1 < len(tokens)
            if sequence not in held:  # the token just read ended it
                recipients += [None] * (1 if is_known else len(writer.indices))
            elif is_known:
                recipients.append((sequence, position, None, None))
            elif writer.rules.prompt_length <= position < writer.max_length - 2 and not writer.is_steered:
                tokens.append(placeholder(len(recipients)))
                recipients.append((sequence, position, writer.indices[0], sequence))
            else:
                self._await_choices(sequence, position)
        for sequence in step.sequences:
            if not sequence.generates and sequence.computed == len(sequence.tokens):
                sequence.owner.generation.cached_tokens = sequence.cached_tokens or 0
                self._read_through.append(sequence)
                self._drop(sequence)

    def _await_choices(self, sequence: Sequence, position: int) -> None:
        """Forks the sequence where it stands for several."""
        writer, generation = sequence.owner, sequence.owner.generation
        generation.cached_tokens = sequence.cached_tokens or 0
        heirs: list[Sequence | None] = [sequence]
        if len(sequence.tokens) + 1 == writer.max_length:
            heirs = [None] * len(writer.indices)
            self._drop(sequence)
        elif len(writer.indices) > 1:
            # Each goes right behind its parent.
            forks = [self.scheduler.fork(sequence, writer.fork(index)) for index in reversed(writer.indices)]
            self._sequences[generation] += forks
            heirs = [*reversed(forks)]
            self._drop(sequence)
        for index, heir in zip(writer.indices, heirs, strict=True):
            if heir is not None and not writer.is_steered:
                heir.tokens.append(placeholder(len(self._recipients)))
            self._recipients.append((sequence, position, index, heir))

    def _deliver(self, tokens: list[Token | None]) -> None:
        recipients, self._recipients = self._recipients, []
        restarted: set[Sequence] = set()
        for recipient, token in zip(recipients, tokens, strict=True):
            if recipient is None:
                continue
            sequence, position, index, heir = recipient
            writer = sequence.owner
            is_plain = position >= writer.rules.prompt_length and not (writer.is_steered or restarted)
            if is_plain and index is not None and token is not None:  # all that `take` would do, for most tokens
                if writer.generation.emit(index, token) and heir is not None:
                    heir.tokens[-1] = token.id
                else:
                    self._end(writer, heir)
                continue
            if token is None and sequence not in restarted and self._recover(sequence, position, index):
                restarted.add(sequence)
            writer = (heir or sequence).owner
            if sequence in restarted:
                self._drop(heir)
            elif index is None:
                if not writer.note(position, token):
                    self._end(writer, sequence)
            elif not writer.take(index, token) or token is None or heir is None:
                self._end(writer, heir)
            elif writer.is_steered:
                self._steering[heir] = None
            else:
                heir.tokens[-1] = token.id
        while self._read_through:
            if (sequence := self._read_through.pop()) not in restarted:
                sequence.owner.finish_reading()
                self.remove(sequence.owner.generation)

    def _recover(self, sequence: Sequence, position: int, index: int | None) -> bool:
        """After logits that gave no token: its blocks may hold NaN, so none stays cached. Says whether it runs again.

        It does if it took blocks from another request, since the fault may be that one's alone.
        """
        self.scheduler.cache.evict(sequence)
        writer = sequence.owner
        if not sequence.has_borrowed or writer.generation.done or index not in (None, writer.indices[0]):
            return False
        self._drop(sequence)
        again = replace(sequence, tokens=sequence.tokens[: sequence.known], hashes=[], wanted_from=position)
        again.reads_cache = again.has_borrowed = False
        again.cached_tokens = 0 if position < writer.rules.prompt_length else sequence.cached_tokens
        self._sequences[writer.generation].append(again)
        self.scheduler.add(again, first=True)
        return True

    def _extend_steered(self) -> None:
        for sequence in [sequence for sequence in self._steering if sequence.owner.is_ready]:
            self._steering.pop(sequence, None)
            if (sequel := sequence.owner.sequel()) is None:
                self._end(sequence.owner, sequence)
            else:
                sequence.tokens.extend(sequel.tokens)
                sequence.wanted_from = len(sequence.tokens) - sequel.unread

    def _end(self, writer: Writer, sequence: Sequence | None) -> None:
        if writer.generation.done:
            self.remove(writer.generation)
        else:
            self._drop(sequence)

    def _drop(self, sequence: Sequence | None) -> None:
        if sequence is not None and sequence in (siblings := self._sequences.get(sequence.owner.generation, [])):
            siblings.remove(sequence)
            self._retire(sequence)

    def _retire(self, sequence: Sequence) -> None:
        self._steering.pop(sequence, None)
        self.scheduler.remove(sequence)
        if self.speculator is not None:
            self.speculator.proposer.forget(sequence)


def _draws(step: ScheduledStep[Writer]) -> list[Draw]:
    draws: list[Draw] = []
    for row, (sequence, position) in enumerate(step.read):
        # What follows a position is not known while it is only a draft token.
        writer, tokens = sequence.owner, sequence.tokens[: position + 1] if sequence.draft_tokens else sequence.tokens
        if writer.rules.prompt_length <= position == len(tokens) - 1 and not writer.is_steered:
            draws.append(writer.rules.draw(row, writer.indices[0], tokens))
        else:
            draws += writer.draws(row, tokens, position)
    return draws
