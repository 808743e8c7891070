"""From images' features to what the decoder needs at each position of a prompt."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from framework import InvalidRequestError
from framework_native.scheduling.plan import ROPE_AXES, Embedded
from framework_native.scheduling.sequence import TokenSequence


class Features(NamedTuple):
    """What a tower makes of one image."""

    vectors: Any  # as in `Embedded`
    grid: Sequence[int] | None = None  # for M-RoPE: its height and width in tokens


class ImageRows(NamedTuple):
    """The fields of a `TokenSequence` that come from its images."""

    embedded: Sequence[Embedded] = ()
    bidirectional: bool = False
    rope_offsets: Any = None

    def give_to(self, sequence: TokenSequence[Any]) -> None:
        sequence.embedded, sequence.bidirectional, sequence.rope_offsets = self
        # A run's first block then depends on all of the run: on where it ends, and on any steering of its later rows.
        for first, vectors in self.embedded if self.bidirectional else ():
            later = [b"%d:%b" % key for key in sequence.extra_keys if first < key[0] < first + len(vectors)]
            sequence.extra_keys += [(first, key) for key in (b"%d rows" % len(vectors), *later)]


def place(images: Sequence[tuple[Sequence[int], Features]], image_span: int) -> ImageRows:
    """Of each image's positions and features. `image_span` is 0 where attention stays causal."""
    embedded = [run for positions, features in images for run in _runs(positions, features.vectors)]
    if 0 < image_span < (longest := max((len(each.vectors) for each in embedded), default=0)):
        raise InvalidRequestError(f"an image has {longest} tokens in a row, and this model takes at most {image_span}")
    grids = [(positions, features.grid) for positions, features in images if features.grid is not None]
    return ImageRows(embedded, image_span > 0, _rope_offsets(grids) if grids else None)


def _runs(positions: Sequence[int], vectors: Any) -> list[Embedded]:
    """A tiled image has other tokens between its tiles."""
    starts = [row for row, position in enumerate(positions) if row == 0 or position != positions[row - 1] + 1]
    return [Embedded(positions[a], vectors[a:b]) for a, b in itertools.pairwise([*starts, len(positions)])]


def _rope_offsets(images: Sequence[tuple[Sequence[int], Sequence[int]]]) -> Any:
    """An image's tokens count from its start along its rows and columns, and text goes on after its longer side."""
    offsets = np.zeros((images[-1][0][-1] + 2, ROPE_AXES), np.int32)
    for positions, (height, width) in images:
        first, count = positions[0], height * width
        if positions[-1] != first + count - 1:
            raise InvalidRequestError("the prompt has other tokens among those of one image")
        offsets[first : first + count] += np.indices((1, height, width)).reshape(ROPE_AXES, -1).T
        offsets[first : first + count] -= np.arange(count)[:, None]
        offsets[first + count :] += max(height, width) - count
    return offsets
