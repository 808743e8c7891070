"""From a request to a sequence that is ready for the scheduler: its adapter pinned, and its images encoded."""

import itertools
from array import array
from collections import Counter
from collections.abc import Container, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, TypeAlias

from framework import InvalidRequestError
from framework.backend import Generation, unknown_name
from framework.decoding import Writer
from framework_native.scheduling.plan import Embedded
from framework_native.scheduling.sequence import TokenSequence

if TYPE_CHECKING:
    from framework_native.vision.encoder import ImageEncoder

Sequence: TypeAlias = TokenSequence[Writer]

_ENCODED_AHEAD = 4  # requests; the rest of the queue holds no features


class Adapters:
    """Names lead to digests. An adapter stays loaded while it has a name or a request."""

    def __init__(self) -> None:
        self.named: dict[str, str] = {}
        self._loaded: set[str] = set()
        self._users: dict[Generation, str] = {}
        self._uses: Counter[str] = Counter()

    def name(self, name: str, digest: str) -> None:
        self.named[name] = digest
        self._loaded.add(digest)

    def digest(self, name: str) -> str:
        if (digest := self.named.get(name, name if name in self._loaded else None)) is None:
            raise InvalidRequestError(unknown_name("adapter", name, [*self.named]) + "; load_adapter adds one")
        return digest

    def pin(self, generation: Generation, name: str) -> str:
        self._users[generation] = digest = self.digest(name)
        self._uses[digest] += 1
        return digest

    def release(self, generation: Generation) -> None:
        if (digest := self._users.pop(generation, None)) is not None:
            self._uses -= Counter([digest])

    def take_unused(self) -> set[str]:
        unused = self._loaded - {*self.named.values(), *self._uses}
        self._loaded -= unused
        return unused


class Intake:
    def __init__(self, encoder: "ImageEncoder | None", jump_forward: bool) -> None:
        self.adapters = Adapters()
        self.encoder = encoder
        self.unseen: dict[Sequence, Future[list[Embedded]] | None] = {}  # those whose images are not encoded yet
        self._seen: list[Sequence] = []  # encoded, and perhaps still queued
        self._jump_forward = jump_forward

    def sequence(self, generation: Generation) -> Sequence:
        """One that has images is `unseen` until `encoded` yields it."""
        request = generation.request
        writer = Writer(generation, range(request.config.n), self._jump_forward)
        # An array, so that a penalty's history reaches a GPU without a conversion for each token.
        sequence = TokenSequence(writer, array("i", request.prompt_token_ids), writer.first_wanted)
        sequence.marks = [(image.positions[0], image.digest) for image in request.images]
        if request.source.adapter is not None:
            sequence.adapter = self.adapters.pin(generation, request.source.adapter)
            sequence.marks.append((0, sequence.adapter.encode()))
        if request.images:
            self.unseen[sequence] = None
        return sequence

    def encoded(self, queued: Container[Sequence]) -> Iterator[Sequence]:
        self._seen = [sequence for sequence in self._seen if sequence in queued]
        if self.encoder is None or not self.unseen:
            return
        for sequence, work in [*itertools.islice(self.unseen.items(), max(0, _ENCODED_AHEAD - len(self._seen)))]:
            if work is None:
                self.unseen[sequence] = self.encoder.start(sequence.owner.generation)
            elif work.done() and not sequence.owner.generation.done:
                del self.unseen[sequence]
                sequence.embedded = work.result()
                self._seen.append(sequence)
                yield sequence

    def under_way(self) -> list[Future[list[Embedded]]]:
        return [work for work in itertools.islice(self.unseen.values(), _ENCODED_AHEAD) if work is not None]
