"""From a request to a sequence that is ready for the scheduler: its adapter pinned, and its images encoded."""

import itertools
from array import array
from collections.abc import Container, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, TypeAlias

from framework.backend import Generation
from framework.decoding import Writer
from framework_native.adapters import Adapters
from framework_native.scheduling.plan import Embedded
from framework_native.scheduling.sequence import TokenSequence, root_hash
from framework_native.vision.placing import ImageRows

if TYPE_CHECKING:
    from framework_native.vision.encoder import ImageEncoder

Sequence: TypeAlias = TokenSequence[Writer]

_ENCODED_AHEAD = 4  # requests; the rest of the queue holds no features


class Intake:
    def __init__(self, adapters: Adapters, encoder: "ImageEncoder | None", jump_forward: bool) -> None:
        self.adapters = adapters
        self.encoder = encoder
        self.unseen: dict[Sequence, Future[ImageRows] | None] = {}  # those whose images are not encoded yet
        self._seen: list[Sequence] = []  # encoded, and perhaps still queued
        self._jump_forward = jump_forward

    def sequence(self, generation: Generation) -> Sequence:
        """One that has images is `unseen` until `encoded` yields it."""
        request = generation.request
        writer = Writer(generation, range(request.config.n), self._jump_forward)
        # An array, so that a penalty's history reaches a GPU without a conversion for each token.
        sequence = TokenSequence(writer, array("i", request.prompt_token_ids), writer.first_wanted)
        sequence.generates, sequence.root = writer.generates, root_hash(request.cache_salt)
        sequence.extra_keys = [(image.positions[0], image.digest) for image in request.images]
        sequence.adapter = self.adapters.default
        if request.source.adapter is not None:
            sequence.adapter = self.adapters.pin(generation, request.source.adapter)
            sequence.extra_keys.append((0, sequence.adapter.encode()))
        if request.pooling is not None:  # it wants rows as logits are wanted, the last position's included
            sequence.generates, sequence.wanted_from = True, request.pooling.first
        if request.source.prompt_embeds is not None:
            sequence.embedded = [Embedded(0, request.source.prompt_embeds.copy())]
            sequence.extra_keys.append((0, request.embeds_digest))
        if request.hooks is not None:
            sequence.extra_keys += request.hooks.cache_keys()
            if read := request.hooks.read_positions.within(0, len(request.prompt_token_ids)):
                sequence.uncached_from = read[0]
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
                work.result().give_to(sequence)
                self._seen.append(sequence)
                yield sequence

    def under_way(self) -> list[Future[ImageRows]]:
        return [work for work in itertools.islice(self.unseen.values(), _ENCODED_AHEAD) if work is not None]
